//! What `adapter_config.json` means.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use serde_json::{Value, json};

use super::selection::{Selection, has_ending};
use crate::files::Json;
use crate::files::folder::ADAPTER_CONFIG;

/// The keys that make PEFT compute anything but `W + scale * B A`, with the values at which they do not.
fn neutral_keys() -> Value {
    json!({
        "alora_invocation_tokens": [],
        "arrow_config": null,
        "kasa_config": null,
        "layer_replication": [],
        "lora_bias": false,
        "monteclora_config": null,
        "trainable_token_indices": [],
        "use_bdlora": false,
        "use_dora": false,
        "use_qalora": false,
    })
}

/// The values of `init_lora_weights` that leave the base model's weights as they are. PiSSA and its kin change them.
const PLAIN_INITS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

pub struct AdapterConfig {
    /// A hub name or a folder, and its revision.
    pub base_model: Option<String>,
    pub base_revision: Option<String>,
    pub(super) selection: Selection,
    rank: Patterns<usize>,
    alpha: Patterns<f64>,
    is_rank_stabilized: bool,
    target_parameters: Vec<String>,
}

/// A setting that some layers have in another value. The first pattern that matches counts.
struct Patterns<T> {
    usual: T,
    others: Vec<(Regex, T)>,
}

impl<T: Copy> Patterns<T> {
    fn read(json: &Json, [usual, others]: [&str; 2], value: impl Fn(&Json, &str) -> Result<T>) -> Result<Self> {
        let listed = json.object(others)?.unwrap_or_default();
        let pattern = |key: &str| {
            let regex = Regex::new(&format!(r"^(.*\.)?({key})$"));
            let regex = regex.with_context(|| format!("{} is not a supported regular expression", listed.name(key)))?;
            Ok((regex, value(&listed, key)?))
        };
        Ok(Self { usual: value(json, usual)?, others: listed.keys().map(pattern).collect::<Result<_>>()? })
    }

    fn of(&self, name: &str) -> T {
        self.others.iter().find(|(pattern, _)| pattern.is_match(name)).map_or(self.usual, |(_, value)| *value)
    }
}

impl AdapterConfig {
    /// Refuses whatever tokmill cannot apply. It needs no weights, so it can precede their download.
    pub fn read(folder: &Path) -> Result<Self> {
        let json = Json::read(&folder.join(ADAPTER_CONFIG))?;
        json.require::<String>("peft_type").context("it is not in PEFT's format")?;
        json.expect("peft_type", "LORA")?;
        json.expect("task_type", "CAUSAL_LM")?;
        let departures = json.departures(&neutral_keys());
        ensure!(
            departures.is_empty(),
            "{}, but only plain LoRA is supported; merge this adapter into the checkpoint",
            departures.join(", and ")
        );
        if let Some(Value::String(init)) = json.get("init_lora_weights")?
            && !PLAIN_INITS.contains(&init.to_lowercase().as_str())
        {
            bail!(
                "{} is {init:?}, which changes the base model's weights; save the adapter with \
                 path_initial_model_for_weight_conversion, or merge it into the checkpoint",
                json.name("init_lora_weights")
            );
        }
        let json = json.with_defaults(&json!({"r": 8, "lora_alpha": 8}));
        Ok(Self {
            base_model: json.get("base_model_name_or_path")?.filter(|name: &String| !name.is_empty()),
            base_revision: json.get("revision")?,
            selection: Selection::read(&json)?,
            rank: Patterns::read(&json, ["r", "rank_pattern"], Json::size)?,
            alpha: Patterns::read(&json, ["lora_alpha", "alpha_pattern"], Json::require)?,
            is_rank_stabilized: json.flag("use_rslora")?,
            target_parameters: json.get("target_parameters")?.unwrap_or_default(),
        })
    }

    /// Of a module, or of a parameter that is targeted as such.
    pub fn rank_and_scale(&self, name: &str) -> (usize, f32) {
        let rank = self.rank.of(name);
        let divisor = if self.is_rank_stabilized { (rank as f64).sqrt() } else { rank as f64 };
        (rank, (self.alpha.of(name) / divisor) as f32)
    }

    pub fn targets_parameter(&self, name: &str) -> bool {
        self.target_parameters.iter().any(|ending| has_ending(name, ending))
    }
}
