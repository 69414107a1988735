//! A loaded voice.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use tokmill_media::Sound;

use crate::config::{Config, Scales};
use crate::graph::{Graph, Noise};
use crate::text::Phonemizer;

/// For one sentence. Prose has about one to a character, and digits have up to 15.
const MAX_PHONEMES: usize = 5000;
/// The phonemes of one run of the graph at normal speed. More would take more memory, and fewer would cut up prose.
const PHONEMES_PER_RUN: f32 = 450.0;

/// The one error of [`Voice::synthesize`] that is the text's fault.
#[derive(Debug, thiserror::Error)]
#[error("a sentence has {0} phonemes, the limit is {MAX_PHONEMES}; break it up")]
pub struct TooManyPhonemes(usize);

pub struct Voice {
    config: Config,
    phonemizer: Phonemizer,
    graph: Graph,
}

#[derive(Clone, Copy, Debug)]
pub struct SynthesisOptions {
    /// 1 is the voice's own pace.
    pub speed: f32,
    /// An index into [`Voice::speakers`]. Unset, it is the voice's `default_speaker_id`.
    pub speaker: Option<usize>,
    pub seed: u64,
}

impl Voice {
    /// Its settings are in the file of the same name with `.json` added.
    pub fn load(onnx: &Path) -> Result<Self> {
        let json = onnx.with_added_extension("json");
        let config = Config::parse(&tokmill_text::read_text(&json)?);
        let config = config.with_context(|| format!("cannot read {}", json.display()))?;
        let phonemizer = Phonemizer::new(&config.espeak.voice)?;
        let graph = Graph::load(onnx).with_context(|| format!("cannot read {}", onnx.display()))?;
        Ok(Self { config, phonemizer, graph })
    }

    pub fn rate(&self) -> u32 {
        self.config.audio.sample_rate
    }

    /// As espeak-ng names it, such as `en-us`.
    pub fn language(&self) -> &str {
        &self.config.espeak.voice
    }

    /// Their names, in the order of their ids. A voice with one speaker has none.
    pub fn speakers(&self) -> Vec<String> {
        let name = |id| self.config.speaker_id_map.iter().find(|named| *named.1 == id).map(|named| named.0.clone());
        let count = if self.config.num_speakers > 1 { self.config.num_speakers } else { 0 };
        (0..count).map(|id| name(id).unwrap_or_else(|| id.to_string())).collect()
    }

    /// Speaks one of [`Sentences`](crate::Sentences)' results. The sound is empty if there is nothing to say.
    pub fn synthesize(&self, sentence: &str, options: &SynthesisOptions) -> Result<Sound> {
        let speed = options.speed;
        let speaker = options.speaker.unwrap_or(self.config.default_speaker_id);
        let parts: Vec<Vec<char>> =
            self.phonemizer.phonemes(sentence)?.iter().map(|part| part.chars().collect()).collect();
        let count: usize = parts.iter().map(Vec::len).sum();
        ensure!(count <= MAX_PHONEMES, TooManyPhonemes(count));

        let Scales { noise_scale, length_scale, noise_w } = self.config.inference;
        let scales = [noise_scale, length_scale / speed, noise_w];
        let mut noise = Noise::new(options.seed);
        // Slow speech has more samples to a phoneme.
        let run_limit = (PHONEMES_PER_RUN * speed.min(1.0)) as usize;
        let mut samples = Vec::new();
        for phonemes in parts.iter().flat_map(|part| runs(part, run_limit)) {
            let audio = self.graph.run(self.config.ids(phonemes), scales, speaker, &mut noise)?;
            // Piper brings each sentence to full scale.
            let peak = audio.iter().fold(1e-8f32, |peak, sample| peak.max(sample.abs()));
            samples.extend(audio.iter().map(|sample| sample / peak));
        }
        Ok(Sound { rate: self.rate(), samples })
    }
}

/// Cuts phonemes into runs of at most `limit`, between words where it can.
fn runs(mut phonemes: &[char], limit: usize) -> Vec<&[char]> {
    let mut all = Vec::new();
    while phonemes.len() > limit {
        let len = phonemes[..limit].iter().rposition(|&phoneme| phoneme == ' ').map_or(limit, |space| space + 1);
        all.extend(phonemes.split_off(..len));
    }
    all.push(phonemes);
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_runs_of_phonemes_are_cut_between_words_where_possible() {
        let phonemes: Vec<char> = "ab cd efghijkl m".chars().collect();
        let cut: Vec<String> = runs(&phonemes, 6).into_iter().map(String::from_iter).collect();
        assert_eq!(cut, ["ab cd ", "efghij", "kl m"]);
    }

    #[test]
    fn a_missing_config_is_named() {
        let loaded: Result<Box<dyn Send + Sync>> = Voice::load(Path::new("no/voice.onnx")).map(|v| Box::new(v) as _);
        assert_eq!(loaded.err().unwrap().to_string(), "cannot read no/voice.onnx.json");
    }
}
