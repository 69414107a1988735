//! Images and audio in a conversation. An image is fetched and decoded, and audio is replaced by its transcript.

mod fetch;
mod parts;
mod transcripts;

use std::sync::Arc;

use serde_json::json;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokmill_engine::Error;
use tokmill_stages::{Chat, MAX_PICTURES, Transcriber};

pub use self::fetch::Fetcher;
pub use self::parts::are_in;
use self::parts::{Files, Limits, Source, blame};
use self::transcripts::Transcripts;
use crate::error::{Result, require};
use crate::query::{Images, Input, Query};
use crate::{ModelConfig, limits, workers};

pub struct Attachments {
    chat: Arc<Chat>,
    fetcher: Arc<Fetcher>,
    transcripts: Option<Transcripts>,
    limits: Limits,
    /// These two bound memory and threads over all requests. [`limits`] explains each.
    attached_bytes: Semaphore,
    fetches: Arc<Semaphore>,
}

impl Attachments {
    pub fn new(chat: Arc<Chat>, transcriber: Option<Arc<Transcriber>>, fetcher: Fetcher, config: &ModelConfig) -> Self {
        let lowered = |limit: usize, configured: Option<usize>| configured.unwrap_or(limit).min(limit);
        let limits = Limits {
            images: chat.vision.as_ref().map(|_| lowered(MAX_PICTURES, config.max_images)),
            sounds: transcriber.as_ref().map(|_| lowered(limits::SOUNDS, config.max_sounds)),
        };
        Self {
            chat,
            fetcher: Arc::new(fetcher),
            transcripts: transcriber.map(Transcripts::new),
            limits,
            attached_bytes: Semaphore::new(limits::ATTACHED_BYTES),
            fetches: Semaphore::new(limits::FETCHES_AT_ONCE).into(),
        }
    }

    /// Whether a conversation may have any.
    pub fn are_taken(&self) -> bool {
        self.limits.images.or(self.limits.sounds).is_some()
    }

    /// It blocks while it decodes their base64.
    pub fn take_files(&self, query: &mut Query) -> Result<Files> {
        match &mut query.input {
            Input::Conversation(conversation) => parts::take(conversation, self.limits),
            Input::Prompts(_) => Ok(Files::default()),
        }
    }

    /// Puts what the model reads of the files back into the query, which had `bytes` with them in it.
    pub async fn open(&self, Files { images, sounds }: Files, bytes: usize, query: &mut Query) -> Result<()> {
        let Input::Conversation(conversation) = &mut query.input else { return Ok(()) };
        let mut reserved = self.reserve(bytes)?;
        if let Some(transcripts) = self.transcripts.as_ref().filter(|_| !sounds.is_empty()) {
            let (places, files): (Vec<_>, _) = sounds.into_iter().unzip();
            let texts = transcripts.transcribe(files, &query.fields, &self.chat.engine).await?;
            for ([message, part], text) in places.into_iter().zip(texts) {
                conversation.messages[message]["content"][part] = json!({"type": "text", "text": text});
            }
        }
        if !images.is_empty() {
            let files = self.fetch_images(images, &mut reserved).await?;
            conversation.images = Some(self.decode_images(files, &query.fields.media_salt()).await?);
        }
        Ok(())
    }

    fn reserve(&self, bytes: usize) -> Result<SemaphorePermit<'_>> {
        self.attached_bytes.try_acquire_many(bytes as u32).map_err(|_| Error::Overloaded)
    }

    /// A slow host holds up only the requests that fetch.
    async fn fetch_images<'a>(
        &'a self,
        sources: Vec<Source>,
        reserved: &mut SemaphorePermit<'a>,
    ) -> Result<Vec<Vec<u8>>> {
        let mut files = Vec::new();
        for (index, source) in sources.into_iter().enumerate() {
            files.push(match source {
                Source::File(file) => file,
                Source::Address(url) => {
                    let (fetcher, permit) = (self.fetcher.clone(), self.fetches.clone().acquire_owned().await);
                    let fetch = move || {
                        // A fetch goes on after a hang-up, so it keeps the permit itself.
                        let _permit = permit;
                        fetcher.get(&url).map_err(blame("picture", index))
                    };
                    let file = workers::off_thread(fetch).await?;
                    reserved.merge(self.reserve(file.len())?);
                    file
                }
            });
        }
        Ok(files)
    }

    /// One at a time, so as to stop at the first that does not fit in the context.
    async fn decode_images(&self, files: Vec<Vec<u8>>, salt: &str) -> Result<Images> {
        let mut images = Images::new(self.chat.clone(), files.iter().map(Vec::len).sum());
        let weigh = move || -> Result<_> {
            for (index, file) in files.iter().enumerate() {
                images.plan(file).map_err(blame("picture", index))?;
            }
            Ok((images, files))
        };
        let (mut images, files) = workers::decode(weigh).await?;
        images.reserve().await;
        let context = self.chat.engine.info().max_model_len;
        for (index, file) in files.into_iter().enumerate() {
            let salt = salt.to_owned();
            let decode = move || images.push(&file, &salt).map(|()| images).map_err(blame("picture", index));
            images = workers::decode(decode).await?;
            let tokens = images.tokens();
            require!(
                tokens < context,
                "messages",
                "This model's maximum context length is {context} tokens. The first {} pictures take {tokens}; send fewer",
                index + 1
            );
        }
        images.keep_only_pixels();
        Ok(images)
    }
}
