//! The decoded images of one conversation.

use std::sync::Arc;

use tokmill_engine::Request;
use tokmill_engine::memory::{Reservation, SHARED};
use tokmill_media::Picture;
use tokmill_stages::{Chat, PreparedPicture, VisionEncoder};

use crate::error::Result;

/// Scaling and cutting a picture goes through this many more copies of what the encoder gets.
const SCALED_COPIES: usize = 2;

pub struct Images {
    chat: Arc<Chat>,
    decoded: Vec<PreparedPicture>,
    /// What the pictures hold until they are encoded, and the most that one takes beside that while it is decoded.
    pixel_bytes: usize,
    decoding_bytes: usize,
    memory: Reservation,
}

impl Images {
    /// The model must have a vision encoder.
    pub(crate) fn new(chat: Arc<Chat>, file_bytes: usize) -> Self {
        Self { chat, decoded: Vec::new(), pixel_bytes: 0, decoding_bytes: 0, memory: SHARED.for_request(file_bytes) }
    }

    /// Counts the memory that a file will take, from its header.
    pub(crate) fn plan(&mut self, file: &[u8]) -> anyhow::Result<()> {
        let size = Picture::size_of(file)?;
        let pixel_bytes = self.vision().pixel_bytes(size.stored)?;
        self.pixel_bytes += pixel_bytes;
        self.decoding_bytes = self.decoding_bytes.max(size.memory + SCALED_COPIES * pixel_bytes);
        Ok(())
    }

    /// Waits for the memory of all the files that were planned.
    pub(crate) async fn reserve(&self) {
        self.memory.grow_to(self.pixel_bytes + self.decoding_bytes).await;
    }

    /// For when the last file has been decoded.
    pub(crate) fn keep_only_pixels(&self) {
        self.memory.shrink_to(self.pixel_bytes);
    }

    fn vision(&self) -> &VisionEncoder {
        self.chat.vision.as_ref().expect("images are taken only for a model with a vision encoder")
    }

    /// Decodes a file and adds it. It blocks.
    pub(crate) fn push(&mut self, file: &[u8], salt: &str) -> anyhow::Result<()> {
        self.decoded.push(self.vision().open(file, Some(salt))?);
        Ok(())
    }

    /// What they add to the prompt.
    pub(crate) fn tokens(&self) -> usize {
        self.decoded.iter().map(|image| self.vision().tokens(image)).sum()
    }

    /// Puts each image's placeholder tokens where the template left its marker.
    pub(crate) fn expand(&self, prompt: &str) -> Result<String> {
        self.vision().expand(prompt, &self.decoded)
    }

    /// Runs the vision encoder, and gives the request its embeddings.
    pub(crate) async fn embed(self, request: &mut Request) -> Result<()> {
        self.vision().embed(request, &self.decoded).await
    }
}
