//! Text that is spoken as it comes, a sentence at a time. It runs one sentence ahead of its reader at most.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::task::{Context, Poll};

use serde::Deserialize;
use serde_json::Number;
use tokio::task::JoinSet;
use tokmill_media::wav_header;
use tokmill_piper::SynthesisOptions;
use tokmill_stages::Synthesizer;
use utoipa::ToSchema;

use crate::error::{Result, internal, invalid, require, shorten};
use crate::query;
use crate::workers::off_thread;

/// OpenAI's clients take bare samples to have this rate.
const PCM_RATE: u32 = 24_000;
const SPEEDS: RangeInclusive<f32> = 0.25..=4.0;
/// Each stands for a voice's first speaker.
const OPENAI_VOICES: [&str; 13] =
    ["alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx", "sage", "shimmer", "verse"];
/// The most speakers that an error lists.
const LISTED: usize = 20;

/// One of the voice's speakers, or one of OpenAI's names.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "give a name, or an object with the name in id")]
pub enum VoiceName {
    Plain(String),
    Object { id: String },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    /// At the voice's own rate.
    Wav,
    Pcm,
}

pub struct SpeechOptions<'a> {
    pub voice: Option<&'a VoiceName>,
    pub format: Format,
    pub speed: f32,
}

pub struct SpeechStream {
    synthesizer: Arc<Synthesizer>,
    options: SynthesisOptions,
    format: Format,
    waiting: VecDeque<String>,
    /// At most one. As a task, it does not hold its place in the voice's queue while its reader stalls.
    speaking: JoinSet<Result<Vec<u8>>>,
}

impl SpeechStream {
    pub fn new(synthesizer: &Arc<Synthesizer>, options: SpeechOptions, seed: Option<&Number>) -> Result<Self> {
        let SpeechOptions { voice, format, speed } = options;
        let (slowest, fastest) = SPEEDS.into_inner();
        require!(SPEEDS.contains(&speed), "speed", "speed is {speed}; it must be from {slowest} to {fastest}");
        let index = voice.map(|name| find(name, &synthesizer.voice.speakers())).transpose()?;
        Ok(Self {
            synthesizer: synthesizer.clone(),
            options: SynthesisOptions { speed, speaker: index, seed: query::seed_or_fresh(seed)? },
            format,
            waiting: VecDeque::new(),
            speaking: JoinSet::new(),
        })
    }

    /// What goes before the samples, whose number a stream does not know.
    pub fn header(&self, samples: Option<usize>) -> Vec<u8> {
        if self.format == Format::Wav { wav_header(self.rate(), samples) } else { Vec::new() }
    }

    fn rate(&self) -> u32 {
        if self.format == Format::Wav { self.synthesizer.voice.rate() } else { PCM_RATE }
    }

    pub fn add(&mut self, sentences: impl IntoIterator<Item = String>) {
        self.waiting.extend(sentences);
    }

    /// The 16-bit samples of the next sentence. `None` if all so far have been spoken.
    pub fn poll_next(&mut self, context: &mut Context) -> Poll<Option<Result<Vec<u8>>>> {
        if let Some(sentence) = self.waiting.pop_front_if(|_| self.speaking.is_empty()) {
            self.speak(sentence);
        }
        self.speaking.poll_join_next(context).map(|joined| Some(joined?.map_err(internal).flatten()))
    }

    fn speak(&mut self, sentence: String) {
        let (synthesizer, options, rate) = (self.synthesizer.clone(), self.options, self.rate());
        self.options.seed = options.seed.wrapping_add(1);
        self.speaking.spawn(async move {
            let sound = synthesizer.synthesize(sentence, options).await?;
            off_thread(move || {
                let mut samples = sound.resampled(rate).map_err(internal)?.pcm16();
                // Clients join the base64 of a stream's pieces, which works only if none of them is padded.
                samples.resize(samples.len().next_multiple_of(6), 0);
                Ok(samples)
            })
            .await
        });
    }
}

fn find(name: &VoiceName, speakers: &[String]) -> Result<usize> {
    let (VoiceName::Plain(name) | VoiceName::Object { id: name }) = name;
    let known = speakers.iter().position(|speaker| speaker == name);
    known.or(OPENAI_VOICES.contains(&name.as_str()).then_some(0)).ok_or_else(|| {
        let own: String = speakers.iter().take(LISTED).map(|speaker| format!("{speaker}, ")).collect();
        let more = if speakers.len() > LISTED { "another of the voice's speakers, " } else { "" };
        let message =
            format!("voice is {:?}; it must be one of {own}{more}{}", shorten(name), OPENAI_VOICES.join(", "));
        invalid("voice", message)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_speakers_own_name_comes_before_openais() {
        let speakers = ["ada", "nova"].map(String::from);
        let index =
            |name: &str, speakers| find(&VoiceName::Plain(name.into()), speakers).map_err(|error| error.to_string());
        assert_eq!([index("nova", &speakers), index("alloy", &speakers), index("nova", &[])], [Ok(1), Ok(0), Ok(0)]);
        assert!(index("bob", &speakers).unwrap_err().contains("one of ada, nova, alloy"));
    }
}
