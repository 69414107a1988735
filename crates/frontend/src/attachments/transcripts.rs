//! Turns the speech in a conversation into text. Clients send earlier turns again, so recent transcripts are kept.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use tokmill_engine::{Engine, Error};
use tokmill_media::{MAX_SOUND_SECONDS, SoundFile};
use tokmill_stages::{Transcriber, TranscriptionOptions};

use super::parts::blame;
use crate::error::{Result, require};
use crate::query::Fields;
use crate::workers;

/// The longest is about 100 KB, and a spoken turn's a few hundred bytes.
const KEPT: usize = 4096;

pub struct Transcripts {
    transcriber: Arc<Transcriber>,
    /// By the hash of a file and its request's salt. The least recently used is first.
    recent: Mutex<VecDeque<(blake3::Hash, String)>>,
}

impl Transcripts {
    pub fn new(transcriber: Arc<Transcriber>) -> Self {
        Self { transcriber, recent: Mutex::default() }
    }

    fn get(&self, digest: blake3::Hash) -> Option<String> {
        let text = self.recent.lock().expect("no lookup panics").iter().rfind(|kept| kept.0 == digest)?.1.clone();
        self.keep(digest, &text);
        Some(text)
    }

    fn keep(&self, digest: blake3::Hash, text: &str) {
        let mut all = self.recent.lock().expect("no lookup panics");
        all.retain(|kept| kept.0 != digest);
        if all.len() == KEPT {
            all.pop_front();
        }
        all.push_back((digest, text.into()));
    }

    /// The text of each file, for `engine`'s model to read. What can be refused without a transcript is refused first.
    pub async fn transcribe(&self, files: Vec<Vec<u8>>, fields: &Fields, engine: &Engine) -> Result<Vec<String>> {
        let key = *blake3::hash(fields.media_salt().as_bytes()).as_bytes();
        let open = move |(index, file): (usize, Vec<u8>)| {
            Ok((blake3::keyed_hash(&key, &file), SoundFile::open(file).map_err(blame("sound", index))?))
        };
        let files: Vec<_> =
            workers::decode(move || files.into_iter().enumerate().map(open).collect::<Result<_>>()).await?;
        let seconds = files.iter().map(|(_, file)| file.seconds).sum::<f64>();
        require!(
            seconds <= MAX_SOUND_SECONDS.into(),
            "messages",
            "the sounds last {seconds:.0} seconds together; the limit is {MAX_SOUND_SECONDS}"
        );

        let (mut texts, mut tokens) = (Vec::new(), 0);
        let mut count = |text: &str| {
            let context = engine.info().max_model_len;
            tokens += engine.tokenizer().encode(text, false).map_or(0, |tokens| tokens.len());
            require!(
                tokens < context || fields.truncate_prompt_tokens.is_some(),
                "messages",
                "This model's maximum context length is {context} tokens. The speech alone takes more; send less"
            );
            Result::Ok(())
        };
        for (index, (digest, file)) in files.into_iter().enumerate() {
            if let Some(text) = self.get(digest) {
                texts.push(text);
                continue;
            }
            let options =
                TranscriptionOptions { cache_salt: Some(fields.media_salt()), ..TranscriptionOptions::default() };
            let mut transcript = match self.transcriber.transcribe(file, options).await {
                Err(Error::Invalid { message, .. }) => return Err(blame("sound", index)(anyhow::Error::msg(message))),
                transcript => transcript?,
            };
            let mut text = String::new();
            while let Some(segments) = transcript.next().await {
                let window: String = segments?.into_iter().map(|segment| segment.text).collect();
                count(&window)?;
                text += &window;
            }
            self.keep(digest, text.trim());
            texts.push(text.trim().into());
        }
        Ok(texts)
    }
}
