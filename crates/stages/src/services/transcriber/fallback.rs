//! OpenAI's defences against invented and repeated text: a test for silence, and further attempts at rising
//! temperatures for a window whose text compresses too well or is too unlikely.

use std::io::Write;

use flate2::Compression;
use flate2::write::ZlibEncoder;
use tokmill_engine::{Error, TokenId};

use super::decoder::{Attempt, Decoder, Window};
use super::silence::Activity;

const TEMPERATURES: [f32; 6] = [0.0, 0.2, 0.4, 0.6, 0.8, 1.0];

// OpenAI's thresholds, for a checkpoint that sets none.
const NO_SPEECH_THRESHOLD: f32 = 0.6;
const LOGPROB_THRESHOLD: f32 = -1.0;
const COMPRESSION_RATIO_THRESHOLD: f32 = 2.4;

/// OpenAI's test lets through what Whisper invents with confidence, such as "you" for a faint hiss. Where the sound is
/// steady as well, this much doubt is enough.
const STEADY_NO_SPEECH_THRESHOLD: f32 = 0.3;

/// The attempt that stands for a window.
pub struct Decoded {
    pub attempt: Attempt,
    pub compression_ratio: f32,
    /// `None` if nothing depended on it and nobody asked for it.
    pub no_speech_prob: Option<f32>,
    /// False if every attempt failed the tests, and this is the last.
    pub passed: bool,
}

/// `None` if the window holds no speech.
pub async fn decode(
    window: &Window<'_>,
    activity: Activity,
    task: &[TokenId],
    timestamps: bool,
) -> Result<Option<Decoded>, Error> {
    let Window { decoder, options, .. } = *window;
    let no_speech_threshold = decoder.generation.no_speech_threshold.unwrap_or(NO_SPEECH_THRESHOLD);
    let logprob_threshold = decoder.generation.logprob_threshold.unwrap_or(LOGPROB_THRESHOLD);

    // It takes a request of its own, so it is computed only once it is needed.
    let mut no_speech_prob = None;
    if activity == Activity::Silent {
        return Ok(None);
    }
    if activity == Activity::Steady || options.timestamps {
        let probability = *no_speech_prob.insert(window.no_speech_prob().await?);
        if activity == Activity::Steady && probability > STEADY_NO_SPEECH_THRESHOLD {
            return Ok(None);
        }
    }

    // With one token to choose from, every temperature would give the same text.
    let has_fallback = options.temperature == 0.0 && decoder.request(options).top_k != 1;
    let temperatures = if has_fallback { &TEMPERATURES[..] } else { &[options.temperature] };
    let sound_seed = u64::from_le_bytes(*window.source.digest.first_chunk().expect("a digest has 32 bytes"));
    let seed = if has_fallback { options.seed.or(Some(sound_seed)) } else { options.seed };

    let mut decoded = None;
    for (index, &temperature) in (0..).zip(temperatures) {
        let attempt = window.decode(task, timestamps, temperature, seed.map(|seed| seed.wrapping_add(index))).await?;
        let is_unlikely = attempt.avg_logprob < logprob_threshold;
        if is_unlikely && no_speech_prob.is_none() {
            no_speech_prob = Some(window.no_speech_prob().await?);
        }
        if is_unlikely && no_speech_prob.is_some_and(|probability| probability > no_speech_threshold) {
            return Ok(None);
        }
        let compression_ratio = compression_ratio(decoder.text(&attempt.tokens).trim().as_bytes());
        let is_repetitive = match decoder.generation.compression_ratio_threshold {
            Some(threshold) => compression_ratio_of_ids(decoder, &attempt.tokens) > threshold,
            None => compression_ratio > COMPRESSION_RATIO_THRESHOLD,
        };
        let passed = !is_unlikely && !is_repetitive;
        decoded = Some(Decoded { attempt, compression_ratio, no_speech_prob, passed });
        if passed {
            break;
        }
    }
    Ok(decoded)
}

fn compression_ratio(bytes: &[u8]) -> f32 {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
    let compressed = encoder.write_all(bytes).and_then(|()| encoder.finish()).expect("a vector takes any bytes");
    bytes.len() as f32 / compressed.len() as f32
}

/// transformers' measure: over the ids and the end token, each in as few bytes as hold the vocabulary's size.
fn compression_ratio_of_ids(decoder: &Decoder, tokens: &[TokenId]) -> f32 {
    let width = decoder.engine.info().vocab.ilog2() as usize / 8 + 1;
    let ids = tokens.iter().chain([&decoder.tokens.end]);
    compression_ratio(&ids.flat_map(|id| id.to_le_bytes().into_iter().take(width)).collect::<Vec<_>>())
}
