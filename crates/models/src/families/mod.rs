//! One file for each model family, and the table that finds it.

mod granite_moe;
pub mod idefics3;
mod llama;
mod mistral;
mod mixtral;
mod qwen2;
mod qwen3;
mod qwen3_moe;
mod vae;
pub mod whisper;
pub mod z_image;

use anyhow::{Context, Result, ensure};
use tokmill_program::Value;

use crate::builder::Builder;
use crate::config::Config;
use crate::json::Json;

pub struct Family {
    /// The `model_type` in `config.json`.
    name: &'static str,
    /// What transformers assumes in this family for fields that a config leaves out.
    pub defaults: &'static [(&'static str, u32)],
    /// Emits the whole forward pass, and returns the logits.
    pub build: fn(&Config, &mut Builder) -> Result<Value>,
}

const FAMILIES: &[Family] = &[
    Family { name: "granitemoe", defaults: granite_moe::DEFAULTS, build: granite_moe::build },
    Family { name: "llama", defaults: &[], build: llama::build },
    Family { name: "mistral", defaults: &[("sliding_window", 4096)], build: mistral::build },
    Family { name: "mixtral", defaults: &[("rope_theta", 1_000_000)], build: mixtral::build },
    Family { name: "qwen2", defaults: &[("sliding_window", 4096)], build: qwen2::build },
    Family { name: "qwen3", defaults: &[("head_dim", 128), ("sliding_window", 4096)], build: qwen3::build },
    Family { name: "qwen3_moe", defaults: &[("sliding_window", 4096)], build: qwen3_moe::build },
    Family { name: whisper::TYPE, defaults: &[], build: whisper::decoder },
];

pub fn find(config: &Json) -> Result<&'static Family> {
    let name: String = config.require("model_type")?;
    let family = FAMILIES.iter().find(|family| family.name == name).with_context(|| {
        let names: Vec<_> = FAMILIES.iter().map(|family| family.name).chain([idefics3::TYPE]).collect();
        format!("{} is `{name}`, but the supported families are {}", config.name("model_type"), names.join(", "))
    })?;
    // A classifier or an embedding model has the same `model_type`, and with a tied head it would load and babble.
    let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
    ensure!(
        classes.is_empty() || classes.iter().any(|class| class.ends_with("ForCausalLM")),
        "{} is `{}`, but only models that generate text (`...ForCausalLM`) are supported",
        config.name("architectures"),
        classes.join(", ")
    );
    // A repository's own code may compute anything, unless it is its copy of the family's class.
    let code = config.object("auto_map")?.unwrap_or_default();
    if let Some(class) = code.get::<String>("AutoModelForCausalLM")? {
        let own = format!(".{}forcausallm", name.replace('_', ""));
        ensure!(
            class.to_lowercase().ends_with(&own),
            "{} is `{class}`, but code in a repository is never run; remove auto_map if the model is a plain {name}",
            code.name("AutoModelForCausalLM")
        );
    }
    Ok(family)
}
