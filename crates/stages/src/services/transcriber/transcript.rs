//! One sound, transcribed a window at a time. The timestamps of a window say where the next one starts.

use std::sync::{Arc, Mutex};

use tokio::sync::OwnedSemaphorePermit;
use tokmill_engine::memory::Reservation;
use tokmill_engine::{Error, TokenId};
use tokmill_media::{MEL_HOP, MEL_RATE, SoundFile, Spectrogram};

use super::decoder::Window;
use super::fallback::{self, Decoded};
use super::model::Model;
use super::options::TranscriptionOptions;
use super::timestamps::{self, Piece};
use super::{silence, words};
use crate::threads::{lock, off_thread};

/// As in transformers, text that was drawn at this temperature or above is not shown to the next window.
const CONDITION_BELOW_TEMPERATURE: f32 = 0.5;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Segment {
    /// In seconds.
    pub start: f64,
    pub end: f64,
    /// With the space before it, if its language has spaces.
    pub text: String,
    pub tokens: Vec<TokenId>,
    /// Empty unless the options ask for them.
    pub words: Vec<Word>,
    /// Where its window starts, in hundredths of a second. This and the rest are the same for all segments of a window.
    pub seek: usize,
    pub temperature: f32,
    pub avg_logprob: f32,
    pub compression_ratio: f32,
    /// It is always there if the options ask for timestamps.
    pub no_speech_prob: Option<f32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Word {
    /// In seconds.
    pub start: f64,
    pub end: f64,
    /// With its punctuation, and without the space before it.
    pub text: String,
}

/// Nothing is computed until it is asked for.
pub struct Transcript {
    model: Arc<Model>,
    options: TranscriptionOptions,
    /// The options' prompt.
    prompt: Vec<TokenId>,
    /// The end of that and of the transcript so far, with its timestamps.
    history: Vec<TokenId>,
    /// Whether the next window sees `history`, or just `prompt`.
    shows_history: bool,
    /// The tokens that follow the start token. A gap in first place awaits the detected language.
    task: Vec<Option<TokenId>>,
    /// Only one window reads it at a time, on another thread.
    spectrogram: Arc<Mutex<Spectrogram>>,
    samples: usize,
    /// In frames: the sound, and the part that is done.
    len: usize,
    done: usize,
    _open_seconds: OwnedSemaphorePermit,
    _memory: Reservation,
}

impl Transcript {
    /// This decodes the whole file, and so takes a while.
    pub(super) fn new(
        model: Arc<Model>,
        file: &SoundFile,
        options: TranscriptionOptions,
        open_seconds: OwnedSemaphorePermit,
        memory: Reservation,
    ) -> Result<Self, Error> {
        let prompt = model.prompt_tokens(&options)?;
        let spectrogram = Spectrogram::new(file, model.mel.clone(), model.frames).map_err(bad_file)?;
        let samples = spectrogram.samples;
        let len = (samples / MEL_HOP).max(1);
        Ok(Self {
            spectrogram: Arc::new(Mutex::new(spectrogram)),
            samples,
            task: model.task_tokens(&options),
            history: prompt.clone(),
            shows_history: false,
            prompt,
            model,
            options,
            len,
            done: 0,
            _open_seconds: open_seconds,
            _memory: memory,
        })
    }

    /// The sound's length.
    pub fn seconds(&self) -> f64 {
        self.samples as f64 / f64::from(MEL_RATE)
    }

    /// The ISO code of the speech's language. If that is detected, it is known after the first window.
    pub fn language(&self) -> Option<&str> {
        let languages = &self.model.decoder.tokens.languages;
        if languages.is_empty() {
            return Some("en");
        }
        languages.iter().find(|(_, id)| self.task.contains(&Some(**id))).map(|(code, _)| code.as_str())
    }

    /// The options or the checkpoint may ask for that.
    pub fn is_translation(&self) -> bool {
        self.model.decoder.tokens.tasks.get("translate").is_some_and(|id| self.task.contains(&Some(*id)))
    }

    /// The segments of the next window. It is `None` after the last, or after an error.
    pub async fn next(&mut self) -> Option<Result<Vec<Segment>, Error>> {
        if self.done >= self.len {
            return None;
        }
        let start = std::mem::replace(&mut self.done, self.len);
        Some(self.transcribe_window(start).await)
    }

    async fn transcribe_window(&mut self, start: usize) -> Result<Vec<Segment>, Error> {
        let model = self.model.clone();
        let decoder = &model.decoder;
        let _permit = model.open_windows.acquire().await;
        let frames = model.frames.min(self.len - start);
        let whole = self.spectrogram.clone();
        let window_frames = model.frames;
        let spectrogram = off_thread(move || lock(&whole).window(start, window_frames)).await.map_err(bad_file)?;
        let activity = silence::activity(&spectrogram[..frames * model.bins], model.bins);
        let source = model.encode(spectrogram).await?;
        let window = Window { decoder, options: &self.options, source, previous: self.previous() };

        let mut task = self.task.clone();
        if let Some(language @ None) = task.first_mut().filter(|_| !decoder.tokens.languages.is_empty()) {
            *language = window.detect_language().await?;
        }
        let task_tokens: Vec<TokenId> = task.iter().copied().flatten().collect();
        let mut has_timestamps =
            self.options.timestamps || decoder.generation.return_timestamps || self.len > model.frames || start > 0;
        let mut decoded = fallback::decode(&window, activity, &task_tokens, has_timestamps).await?;
        if !has_timestamps && decoded.as_ref().is_some_and(|it| it.passed && it.attempt.filled_the_context) {
            // The rest of the speech would be lost. With timestamps, another window takes up where this one stops.
            has_timestamps = true;
            decoded = fallback::decode(&window, activity, &task_tokens, has_timestamps).await?;
        }

        // A window without speech says nothing of the language, so the next one is asked.
        if decoded.is_some() || start + frames == self.len {
            self.task = task;
        }
        let Some(decoded) = decoded else {
            self.done = start + frames;
            return Ok(Vec::new());
        };
        let mut token_ends = None;
        if self.options.word_timestamps {
            token_ends = Some(model.aligner.token_ends(&window.source, &decoded.attempt, frames).await?);
        }
        let first_timestamp = has_timestamps.then_some(decoder.tokens.no_timestamps + 1);
        let (pieces, covered) = timestamps::split(&decoded.attempt.tokens, first_timestamp, frames);
        // A timestamp may point past the window, if a checkpoint has more of them than positions.
        self.done = start + covered.min(model.frames);
        self.shows_history =
            decoder.generation.condition_on_prev_tokens && decoded.attempt.temperature < CONDITION_BELOW_TEMPERATURE;
        self.history.extend(pieces.iter().flat_map(|piece| piece.tokens));
        self.history.drain(..self.history.len().saturating_sub(decoder.max_previous_tokens()));

        let mut segments = Vec::new();
        let mut first_token = 0;
        for piece in &pieces {
            let words = token_ends.as_ref().map(|ends| self.words(start, piece, first_token, ends));
            segments.push(self.segment(start, piece, &decoded, words.unwrap_or_default()));
            first_token += piece.tokens.len();
        }
        segments.retain(|segment| !segment.tokens.is_empty());
        Ok(segments)
    }

    /// What goes before the next window's start token.
    fn previous(&self) -> Vec<TokenId> {
        let text = if self.shows_history { &self.history } else { &self.prompt };
        match self.model.decoder.tokens.previous {
            Some(marker) if !text.is_empty() => [&[marker], &text[..]].concat(),
            _ => Vec::new(),
        }
    }

    /// The time of a frame of the sound, or else of its end.
    fn time_of(&self, frame: usize) -> f64 {
        (frame.min(self.len) * MEL_HOP) as f64 / f64::from(MEL_RATE)
    }

    /// `ends` has a frame for each token of the window, of which the piece starts at `first_token`.
    fn words(&self, window_start: usize, piece: &Piece, first_token: usize, ends: &[usize]) -> Vec<Word> {
        let decoder = &self.model.decoder;
        let text = piece.tokens.iter().zip(first_token..).filter(|(token, _)| **token < decoder.tokens.end);
        let (bytes, indices): (Vec<&[u8]>, Vec<usize>) =
            text.map(|(&token, index)| (decoder.engine.tokenizer().token_bytes(token), index)).unzip();
        let language = self.language().filter(|_| !self.is_translation()).unwrap_or("en");
        let timed = |span: words::Span| {
            let start = indices[span.tokens.start].checked_sub(1).map_or(0, |before| ends[before]);
            let end = ends[indices[span.tokens.end - 1]];
            let [start, end] = [start, end].map(|frame| self.time_of(window_start + frame));
            Word { start, end, text: span.text.trim().into() }
        };
        words::split(&bytes, language).into_iter().map(timed).filter(|word| !word.text.is_empty()).collect()
    }

    fn segment(&self, window_start: usize, piece: &Piece, decoded: &Decoded, words: Vec<Word>) -> Segment {
        let decoder = &self.model.decoder;
        Segment {
            start: self.time_of(window_start + piece.frames.start),
            end: self.time_of(window_start + piece.frames.end),
            words,
            text: decoder.text(piece.tokens),
            tokens: piece.tokens.iter().copied().filter(|&token| token < decoder.tokens.end).collect(),
            seek: window_start,
            temperature: decoded.attempt.temperature,
            avg_logprob: decoded.attempt.avg_logprob,
            compression_ratio: decoded.compression_ratio,
            no_speech_prob: decoded.no_speech_prob,
        }
    }
}

fn bad_file(error: anyhow::Error) -> Error {
    Error::invalid("file", format!("{error:#}"))
}
