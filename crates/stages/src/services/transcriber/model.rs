//! Whisper's stages, and how a request's options become the tokens that steer the decoder.

use std::sync::Arc;

use tokio::sync::Semaphore;
use tokmill_engine::{Error, TokenId};
use tokmill_media::Mel;
use tokmill_models::parts::language_code;
use tokmill_program::Grid;
use tokmill_runtime::{Embedding, Tensor};

use super::aligner::Aligner;
use super::decoder::Decoder;
use super::options::TranscriptionOptions;
use crate::execution::{SinglePass, Stage};

pub struct Model {
    pub encoder: Stage<SinglePass>,
    pub decoder: Decoder,
    pub aligner: Aligner,
    pub mel: Arc<Mel>,
    /// A window has this many frames, of `bins` values each.
    pub frames: usize,
    pub bins: usize,
    /// Keeps the encoder from running far ahead of the decoder.
    pub open_windows: Semaphore,
}

impl Model {
    /// `window` is a spectrogram of up to [`Self::frames`].
    pub async fn encode(&self, mut window: Vec<f32>) -> Result<Embedding, Error> {
        window.resize(self.frames * self.bins, 0.0);
        let digest = blake3::hash(bytemuck::cast_slice(&window)).into();
        let values = self.encoder.encode(vec![Tensor::new(Grid::line(self.frames), window)]).await?;
        Ok(Embedding::new(0..self.decoder.source_len, values.into(), digest))
    }

    pub fn check(&self, options: &TranscriptionOptions) -> Result<(), Error> {
        let tokens = &self.decoder.tokens;
        if options.translate && !tokens.tasks.contains_key("translate") {
            return Err(Error::invalid("model", "this model cannot translate; serve a multilingual one"));
        }
        if let Some(code) = requested_language(options).filter(|code| !tokens.has_language(code)) {
            let codes: Vec<&str> = tokens.languages.keys().map(String::as_str).collect();
            let known = if codes.is_empty() { "en".into() } else { codes.join(", ") };
            return Err(Error::invalid("language", format!("language is {code:.20}; it must be one of {known}")));
        }
        if options.max_tokens == Some(0) {
            return Err(Error::invalid("max_completion_tokens", "max_completion_tokens is 0; it must be at least 1"));
        }
        self.decoder.request(options).check(self.decoder.engine.info())
    }

    pub fn prompt_tokens(&self, options: &TranscriptionOptions) -> Result<Vec<TokenId>, Error> {
        let Decoder { engine, tokens: ids, .. } = &self.decoder;
        let refuse = |message: String| Error::invalid("prompt", message);
        let prompt = options.prompt.as_deref().unwrap_or_default().trim();
        if prompt.is_empty() {
            return Ok(Vec::new());
        }
        if ids.previous.is_none() {
            return Err(refuse("this model takes no prompt".into()));
        }
        let tokenizer = engine.tokenizer();
        let tokens = tokenizer.encode(&format!(" {prompt}"), false).map_err(|error| refuse(format!("{error:#}")))?;
        if let Some(&marker) = tokens.iter().find(|&&token| token >= ids.end) {
            let marker = tokenizer.decode(&[marker], false);
            return Err(refuse(format!("prompt holds {marker}, which is one of the model's own markers; remove it")));
        }
        let limit = self.decoder.max_previous_tokens();
        match options.truncate_prompt_tokens {
            Some(kept) => Ok(tokens[tokens.len().saturating_sub(kept.min(limit))..].into()),
            None if tokens.len() <= limit => Ok(tokens),
            None => Err(refuse(format!(
                "prompt has {} tokens, and the limit is {limit}; shorten it, or set truncate_prompt_tokens to -1 to \
                 keep its end",
                tokens.len()
            ))),
        }
    }

    /// The tokens between the start token and the choice of timestamps, as transformers picks them. A gap in first
    /// place is for the language, which has yet to be detected.
    pub fn task_tokens(&self, options: &TranscriptionOptions) -> Vec<Option<TokenId>> {
        let Decoder { tokens: ids, generation, .. } = &self.decoder;
        let language = requested_language(options).or_else(|| generation.language.clone());
        let request_chooses = !ids.languages.is_empty() && (language.is_some() || options.translate);
        if !request_chooses && !generation.forced.is_empty() {
            let mut forced = generation.forced.clone();
            forced.pop_if(|last| *last == Some(ids.no_timestamps));
            return forced;
        }
        let task = if options.translate { "translate" } else { generation.task.as_deref().unwrap_or("transcribe") };
        vec![language.and_then(|code| ids.languages.get(&code).copied()), ids.tasks.get(task).copied()]
    }
}

fn requested_language(options: &TranscriptionOptions) -> Option<String> {
    options.language.as_deref().map(language_code).filter(|code| !code.is_empty())
}
