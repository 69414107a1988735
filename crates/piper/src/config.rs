//! The JSON file beside a voice.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

const START: &str = "^";
const PAD: &str = "_";
const END: &str = "$";

#[derive(Deserialize)]
pub struct Config {
    pub audio: Audio,
    pub espeak: Language,
    #[serde(default)]
    pub inference: Scales,
    #[serde(default)]
    pub num_speakers: usize,
    #[serde(default)]
    pub speaker_id_map: BTreeMap<String, usize>,
    /// An index among the speakers.
    #[serde(default)]
    pub default_speaker_id: usize,
    /// These two change the phonemes before they get their ids.
    #[serde(default)]
    vowel_clusters: Value,
    #[serde(default)]
    phoneme_map: Value,
    phoneme_type: Option<String>,
    phoneme_id_map: HashMap<String, Vec<i32>>,
}

#[derive(Deserialize)]
pub struct Audio {
    pub sample_rate: u32,
}

#[derive(Deserialize)]
pub struct Language {
    pub voice: String,
}

#[derive(Deserialize)]
#[serde(default)]
pub struct Scales {
    pub noise_scale: f32,
    pub length_scale: f32,
    /// The noise in the phonemes' lengths.
    pub noise_w: f32,
}

impl Default for Scales {
    fn default() -> Self {
        Self { noise_scale: 0.667, length_scale: 1.0, noise_w: 0.8 }
    }
}

impl Config {
    pub fn parse(json: &str) -> Result<Self> {
        let config: Self = serde_json::from_str(json)?;
        let kind = config.phoneme_type.as_deref().unwrap_or("espeak");
        // Some published voices have the name of Python's enum.
        ensure!(
            matches!(kind, "espeak" | "PhonemeType.ESPEAK"),
            "its phoneme_type is {kind}; use a voice whose phonemes come from espeak"
        );
        for (key, value) in [("vowel_clusters", &config.vowel_clusters), ("phoneme_map", &config.phoneme_map)] {
            let is_empty = value.is_null()
                || *value == Value::Array(Vec::new())
                || value.as_object().is_some_and(|it| it.is_empty());
            ensure!(is_empty, "it has {key}, which is not supported; use a voice without it");
        }
        let speaker = config.default_speaker_id;
        ensure!(speaker < config.num_speakers.max(1), "its default_speaker_id is {speaker}, which it does not have");
        let rate = config.audio.sample_rate;
        ensure!(tokmill_media::RATES.contains(&rate), "its sample_rate is {rate}, outside {:?}", tokmill_media::RATES);
        for symbol in [START, PAD, END] {
            ensure!(config.phoneme_id_map.contains_key(symbol), "its phoneme_id_map lacks {symbol}");
        }
        Ok(config)
    }

    /// The graph's input. As in Piper, a phoneme that the voice does not know is skipped.
    pub fn ids(&self, phonemes: &[char]) -> Vec<i32> {
        let map = &self.phoneme_id_map;
        let known = phonemes.iter().filter_map(|phoneme| map.get(&phoneme.to_string()));
        let padded = [&map[START]].into_iter().chain(known).flat_map(|ids| [ids, &map[PAD]]);
        padded.chain([&map[END]]).flatten().copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const JSON: &str = r#"{"audio": {"sample_rate": 22050}, "espeak": {"voice": "en"}, "phoneme_type": "espeak",
        "phoneme_id_map": {"_": [0], "^": [1], "$": [2], "a": [14], "ʃ": [96]}}"#;

    #[test]
    fn ids_are_padded_and_skip_unknown_phonemes() {
        assert_eq!(Config::parse(JSON).unwrap().ids(&['ʃ', '?', 'a']), [1, 0, 96, 0, 14, 0, 2]);
    }

    #[test]
    fn a_voice_that_cannot_be_run_is_refused_with_the_reason() {
        for (from, to, reason) in [
            (": \"espeak\"", ": \"pinyin\"", "pinyin"),
            ("22050", "0", "sample_rate is 0"),
            ("$", "b", "lacks $"),
            (r#""audio""#, r#""vowel_clusters": [["a", "b"]], "phoneme_map": {}, "audio""#, "vowel_clusters"),
            (r#""audio""#, r#""default_speaker_id": 1, "audio""#, "default_speaker_id"),
        ] {
            let error = Config::parse(&JSON.replace(from, to)).err().unwrap().to_string();
            assert!(error.contains(reason), "{error}");
        }
    }
}
