//! The decoded images of one conversation.

use std::sync::Arc;

use tokio::sync::OwnedSemaphorePermit;
use tokmill_engine::Request;
use tokmill_stages::{Chat, PreparedPicture, VisionEncoder};

use crate::error::Result;

pub struct Images {
    chat: Arc<Chat>,
    decoded: Vec<PreparedPicture>,
    /// Bounds the requests that hold pixels.
    _permit: OwnedSemaphorePermit,
}

impl Images {
    /// The model must have a vision encoder.
    pub(crate) fn new(chat: Arc<Chat>, permit: OwnedSemaphorePermit) -> Self {
        Self { chat, decoded: Vec::new(), _permit: permit }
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
