//! A model's own defaults for sampling.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokmill_gguf::Header;

use crate::files::Json;

/// The sampling defaults in `generation_config.json`, or in a GGUF file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Generation {
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub max_new_tokens: Option<usize>,
    /// The settings that would change replies, and that cannot be defaults here.
    pub unsupported: Vec<String>,
}

/// transformers' other settings that change a reply, with the values at which they do not.
pub(crate) fn neutral_settings() -> Value {
    json!({
        "bad_words_ids": [],
        "begin_suppress_tokens": [],
        "constraints": [],
        "dola_layers": null,
        "encoder_no_repeat_ngram_size": 0,
        "encoder_repetition_penalty": 1,
        "epsilon_cutoff": 0,
        "eta_cutoff": 0,
        "exponential_decay_length_penalty": null,
        "force_words_ids": [],
        "forced_bos_token_id": null,
        "forced_eos_token_id": null,
        "guidance_scale": 1,
        "min_length": 0,
        "min_new_tokens": 0,
        "no_repeat_ngram_size": 0,
        "num_beams": 1,
        "penalty_alpha": 0,
        "sequence_bias": [],
        "stop_strings": [],
        "suppress_tokens": [],
        "token_healing": false,
        "top_h": null,
        "typical_p": 1,
        "watermarking_config": null,
    })
}

/// A folder's `generation_config.json`. Without one, transformers takes the same keys from `config.json`.
pub fn settings(folder: &Path) -> Result<Json> {
    let file = folder.join("generation_config.json");
    Json::read(&if file.exists() { file } else { folder.join("config.json") })
}

impl Generation {
    pub(crate) fn new(settings: &Json) -> Result<Self> {
        let is_greedy = settings.get("do_sample")? == Some(false);
        Ok(Self {
            temperature: if is_greedy { Some(0.0) } else { settings.get("temperature")? },
            top_k: top_k(settings)?,
            top_p: settings.get("top_p")?,
            min_p: settings.get("min_p")?,
            repetition_penalty: settings.get("repetition_penalty")?,
            max_new_tokens: settings.get("max_new_tokens")?,
            unsupported: settings.departures(&neutral_settings()),
        })
    }

    pub(crate) fn of_gguf(header: &Header) -> Result<Self> {
        let settings = Json::within(&header.settings, "general.sampling.");
        let repetition_penalty = settings.get("penalty_repeat")?;
        let mut neutral = json!({"mirostat": 0, "xtc_probability": 0});
        if repetition_penalty.is_some_and(|penalty| penalty != 1.0) {
            // Our penalty looks back over the whole sequence.
            neutral["penalty_last_n"] = json!(-1);
        }
        Ok(Self {
            temperature: settings.get("temp")?,
            top_k: top_k(&settings)?,
            top_p: settings.get("top_p")?,
            min_p: settings.get("min_p")?,
            repetition_penalty,
            max_new_tokens: None,
            unsupported: settings.departures(&neutral),
        })
    }

    /// For whoever is about to use these as the defaults of requests.
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.unsupported.is_empty(),
            "the model has sampling defaults that are not supported ({}); remove them, or leave all of its defaults \
             aside with --generation-config neutral",
            self.unsupported.join("; ")
        );
        Ok(())
    }
}

/// vLLM's users write -1 for "keep all".
fn top_k(settings: &Json) -> Result<Option<usize>> {
    Ok(settings.get::<isize>("top_k")?.map(|top_k| top_k.max(0).unsigned_abs()))
}
