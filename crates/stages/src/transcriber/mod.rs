//! Speech in: Whisper's encoder takes a window of 30 s, and an engine decodes from it. The timestamps of one window say
//! where the next one starts.

mod timestamps;

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokmill_engine::{Config, Delta, Engine, Error, Request, SpeculativeConfig, TokenId};
use tokmill_media::{MEL_HOP, MEL_RATE, Mel, Sound};
use tokmill_models::parts::{Whisper, WhisperTokens};
use tokmill_program::{Extent, Grid, PAGE_TOKENS};
use tokmill_runtime::{Embedding, Tensor};

use self::timestamps::{Rules, pieces};
use crate::plan::{Planner, Site};
use crate::stage::{Once, Stage};
use crate::turns::Seat;
use crate::{Member, off_thread};

/// The windows in a pass of the encoder on a CPU, where more is no faster, and on a GPU.
const BATCH: [usize; 2] = [1, 16];
/// The most sound that open requests have together.
const OPEN_SECONDS: usize = 8 * 3600;

pub struct Transcriber {
    encoder: Stage<Once>,
    engine: Engine,
    seat: Seat,
    mel: Mel,
    frames: usize,
    bins: usize,
    tokens: Arc<WhisperTokens>,
    open_seconds: Arc<Semaphore>,
    /// Keeps the encoder from running far ahead of the engine.
    windows: Semaphore,
}

#[derive(Clone, Debug, Default)]
pub struct Listening {
    /// An ISO 639 code. Without it, the first window decides.
    pub language: Option<String>,
    /// Into English.
    pub translate: bool,
    /// Text that the speech is taken to follow.
    pub prompt: Option<String>,
    pub temperature: f32,
    pub seed: Option<u64>,
    /// Sound that is longer than a window has them anyway.
    pub timestamps: bool,
    /// For each window.
    pub max_tokens: Option<usize>,
    pub cache_salt: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    /// In seconds.
    pub start: f64,
    pub end: f64,
    /// With the space before it, if its language has spaces.
    pub text: String,
    pub tokens: Vec<TokenId>,
    /// The mean over those, by the model's own distribution.
    pub logprob: f32,
}

/// Nothing is computed until it is asked for.
pub struct Transcript {
    transcriber: Arc<Transcriber>,
    listening: Listening,
    previous: Vec<TokenId>,
    spectrogram: Vec<f32>,
    /// In frames: the sound, and the part that is done.
    len: usize,
    done: usize,
    _open: OwnedSemaphorePermit,
}

fn seconds(frames: usize) -> f64 {
    (frames * MEL_HOP) as f64 / f64::from(MEL_RATE)
}

impl Transcriber {
    pub(crate) fn plan<'a>(
        member: &Member<'a>,
        planner: &mut Planner<'a>,
    ) -> Result<impl FnOnce(&Site) -> Result<Self> + use<'a>> {
        let Whisper { encoder, frames, bins, tokens } = tokmill_models::parts::whisper(&member.path)?;
        let batch = BATCH[usize::from(!member.platform.uses_host_memory())];
        let largest = Extent::new(&encoder, vec![vec![Grid::line(frames)]; batch]);
        let encoder = planner.encoder("speech encoder", member.platform, encoder, largest)?;
        let Config { max_num_seqs, max_num_batched_tokens, pages, seed, weights, kv, .. } = member.engine;
        let speculative = SpeculativeConfig { num_speculative_tokens: Some(0), ..SpeculativeConfig::default() };
        let config =
            Config { max_num_seqs, max_num_batched_tokens, pages, seed, weights, kv, speculative, ..Config::default() };
        let engine = planner.engine("speech decoder", member.platform, &member.path, &config)?;
        Ok(move |site: &Site| {
            let needed = engine.prepared.context();
            let (encoder, (engine, seat)) = (encoder.start(site)?, engine.start(site)?);
            anyhow::ensure!(
                engine.info().max_model_len == needed,
                "the KV pool cannot hold one window and its text; raise --num-gpu-blocks-override to {}",
                needed.div_ceil(PAGE_TOKENS)
            );
            let (open_seconds, windows) =
                (Semaphore::new(OPEN_SECONDS).into(), Semaphore::new(engine.info().max_num_seqs + 2 * batch));
            Ok(Self {
                encoder,
                engine,
                seat,
                mel: Mel::new(bins),
                frames,
                bins,
                tokens: tokens.into(),
                open_seconds,
                windows,
            })
        })
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// What [`Self::transcribe`] would refuse, for whoever has costly work to do first.
    pub fn check(&self, listening: &Listening) -> Result<(), Error> {
        let languages = &self.tokens.languages;
        if listening.translate && !self.tokens.tasks.contains_key("translate") {
            return Err(Error::invalid("model", "this model cannot translate; serve a multilingual one"));
        }
        let is_known = |code: &String| if languages.is_empty() { code == "en" } else { languages.contains_key(code) };
        if let Some(code) = listening.language().filter(|code| !is_known(code)) {
            let known = if languages.is_empty() {
                "en".into()
            } else {
                languages.keys().cloned().collect::<Vec<_>>().join(", ")
            };
            return Err(Error::invalid("language", format!("language is {code:.20}; it must be one of {known}")));
        }
        if listening.max_tokens == Some(0) {
            return Err(Error::invalid("max_completion_tokens", "max_completion_tokens is 0; it must be at least 1"));
        }
        Request { prompt: vec![self.tokens.start], temperature: listening.temperature, ..Request::default() }
            .check(self.engine.info())
    }

    /// The sound's rate is [`MEL_RATE`].
    pub async fn transcribe(self: &Arc<Self>, sound: Sound, mut listening: Listening) -> Result<Transcript, Error> {
        assert_eq!(sound.rate, MEL_RATE);
        self.check(&listening)?;
        let open = self
            .open_seconds
            .clone()
            .try_acquire_many_owned(sound.seconds().ceil() as u32)
            .map_err(|_| Error::Overloaded)?;
        let (mut samples, this) = (sound.samples, self.clone());
        let len = (samples.len() / MEL_HOP).max(1);
        listening.timestamps |= len > self.frames;
        listening.language = listening.language().or_else(|| self.tokens.languages.is_empty().then(|| "en".into()));
        off_thread(move || {
            samples.resize(samples.len().max(this.frames * MEL_HOP), 0.0);
            let (previous, spectrogram) = (this.previous(listening.prompt.as_deref())?, this.mel.spectrogram(&samples));
            Ok(Transcript { transcriber: this, listening, previous, spectrogram, len, done: 0, _open: open })
        })
        .await
    }

    /// The end of a prompt, in at most half of the decoder's context.
    fn previous(&self, prompt: Option<&str>) -> Result<Vec<TokenId>, Error> {
        let Some(prompt) = prompt.map(str::trim).filter(|prompt| !prompt.is_empty()) else { return Ok(Vec::new()) };
        let marker = self.tokens.previous.ok_or_else(|| Error::invalid("prompt", "this model takes no prompt"))?;
        let most = (self.engine.info().max_model_len - self.text_start()) / 2 - 1;
        // No token is nearly this long.
        let end = &prompt[prompt.ceil_char_boundary(prompt.len().saturating_sub(64 * most))..];
        let tokens = self.engine.tokenizer().encode(&format!(" {end}"), false);
        let mut tokens = tokens.map_err(|error| Error::invalid("prompt", format!("{error:#}")))?;
        tokens.retain(|&token| token < self.tokens.end);
        Ok([&[marker], &tokens[tokens.len().saturating_sub(most)..]].concat())
    }

    fn text_start(&self) -> usize {
        (self.frames / 2).next_multiple_of(PAGE_TOKENS)
    }

    /// What the decoder draws after `prompt`, up to its end token, with the logprobs.
    async fn decode(
        &self,
        source: &Embedding,
        prompt: &[TokenId],
        request: Request,
    ) -> Result<(Vec<TokenId>, Vec<f32>), Error> {
        let mut generation = self.engine.submit(Request {
            prompt: [&vec![0; self.text_start()], prompt].concat(),
            embeddings: vec![source.clone()],
            hold: Some(Arc::new(self.seat.turn().await?)),
            logprobs: Some(0),
            ..request
        })?;
        let mut drawn = (Vec::new(), Vec::new());
        while let Some(Delta { token, logprobs, .. }) = generation.next().await.transpose()? {
            drawn.extend(token.filter(|&token| token != self.tokens.end).zip(logprobs.map(|it| it.logprob)));
        }
        Ok(drawn)
    }
}

impl Listening {
    /// Without a region, as in `en-US`.
    fn language(&self) -> Option<String> {
        let code = self.language.as_deref()?.trim().split(['-', '_']).next()?;
        (!code.is_empty()).then(|| code.to_ascii_lowercase())
    }
}

impl Transcript {
    /// It is known after the first window.
    pub fn language(&self) -> Option<&str> {
        self.listening.language.as_deref()
    }

    /// The segments of the next window. It is `None` after the last, or after an error.
    pub async fn next(&mut self) -> Option<Result<Vec<Segment>, Error>> {
        if self.done >= self.len {
            return None;
        }
        let start = std::mem::replace(&mut self.done, self.len);
        Some(self.window(start).await)
    }

    async fn window(&mut self, start: usize) -> Result<Vec<Segment>, Error> {
        let (this, listening) = (&*self.transcriber, &mut self.listening);
        let (_permit, ids) = (this.windows.acquire().await, &this.tokens);
        let mut frames: Vec<f32> =
            self.spectrogram[start * this.bins..].iter().take(this.frames * this.bins).copied().collect();
        frames.resize(this.frames * this.bins, 0.0);
        let digest = blake3::hash(bytemuck::cast_slice(&frames)).into();
        let values = this.encoder.encode(vec![Tensor::new(Grid::line(this.frames), frames)]).await?.into();
        let source = Embedding { positions: 0..this.frames / 2, values, digest };

        let request = || Request { cache_salt: listening.cache_salt.clone(), temperature: 0.0, ..Request::default() };
        let mut language = listening.language.clone();
        if language.is_none() {
            // The second request finds the source's pages in the cache.
            let (max_tokens, allowed_token_ids) = (Some(1), Some(ids.languages.values().copied().collect()));
            let (drawn, _) =
                this.decode(&source, &[ids.start], Request { max_tokens, allowed_token_ids, ..request() }).await?;
            language = ids.languages.iter().find(|(_, id)| drawn.contains(id)).map(|(code, _)| code.clone());
        }
        let mut prompt = [&self.previous[..], &[ids.start]].concat();
        prompt.extend(language.as_ref().and_then(|code| ids.languages.get(code)));
        prompt.extend(ids.tasks.get(if listening.translate { "translate" } else { "transcribe" }));
        prompt.extend((!listening.timestamps).then_some(ids.no_timestamps));
        let Listening { temperature, seed, timestamps, max_tokens, .. } = *listening;
        let rule = Arc::new(Rules { tokens: ids.clone(), timestamps });
        let (drawn, logprobs) = this
            .decode(&source, &prompt, Request { temperature, seed, max_tokens, rule: Some(rule), ..request() })
            .await?;
        listening.language = language;

        let in_window = this.frames.min(self.len - start);
        let (pieces, covered) = pieces(&drawn, timestamps.then_some(ids.no_timestamps + 1), in_window);
        self.done = start + covered;
        let mut logprobs = logprobs.into_iter();
        let segments = pieces.into_iter().map(|(frames, tokens)| {
            let (tokens, logprobs): (Vec<_>, Vec<_>) =
                tokens.iter().copied().zip(&mut logprobs).filter(|it| it.0 < ids.end).unzip();
            let logprob = logprobs.iter().sum::<f32>() / logprobs.len() as f32;
            let [start, end] = [frames.start, frames.end].map(|frame| seconds((start + frame).min(self.len)));
            Segment { start, end, text: this.engine.tokenizer().decode(&tokens, true), tokens, logprob }
        });
        Ok(segments.filter(|segment| !segment.tokens.is_empty()).collect())
    }
}
