//! The flags for LoRA adapters.

use anyhow::{Context, Result, ensure};
use clap::{ArgAction, Args};
use serde::Deserialize;
use tokmill_engine::LoraConfig;

use crate::adapters::{LoraModule, LoraSetup};

#[derive(Args)]
#[command(next_help_heading = "LoRA")]
pub struct LoraFlags {
    /// Serve LoRA adapters beside the model; a request chooses one by its name
    #[arg(long)]
    enable_lora: bool,
    /// The adapters to start with, each a folder or a hub name. It implies --enable-lora
    #[arg(long, value_name = "NAME=PATH", num_args = 1.., action = ArgAction::Append, value_parser = module)]
    lora_modules: Vec<LoraModule>,
    /// The most adapters in one step [default: 4]
    #[arg(long, value_name = "N")]
    max_loras: Option<usize>,
    /// The largest rank of an adapter [default: 16, or the largest of those to start with]
    #[arg(long, value_name = "N")]
    max_lora_rank: Option<usize>,
    /// The most idle adapters in host memory; others are read again when they are asked for [default: all]
    #[arg(long, value_name = "N")]
    max_cpu_loras: Option<usize>,
}

impl LoraFlags {
    pub fn setup(self) -> LoraSetup {
        let Self { enable_lora, lora_modules: modules, max_loras, max_lora_rank, max_cpu_loras } = self;
        let config = LoraConfig { max_loras, max_lora_rank, max_cpu_loras, ..LoraConfig::default() };
        LoraSetup { is_enabled: enable_lora || !modules.is_empty(), modules, config }
    }
}

/// vLLM also takes an object, whose `base_model_name` only labels the adapter.
fn module(text: &str) -> Result<LoraModule> {
    #[derive(Deserialize)]
    struct Object {
        name: String,
        path: String,
    }
    const FORMS: &str = r#"give NAME=PATH, or {"name": NAME, "path": PATH}"#;
    let (name, root) = if text.trim_start().starts_with('{') {
        serde_json::from_str(text).map(|Object { name, path }| (name, path)).context(FORMS)?
    } else {
        text.split_once('=').map(|(name, path)| (name.into(), path.into())).context(FORMS)?
    };
    ensure!(!name.is_empty() && !root.is_empty(), FORMS);
    Ok(LoraModule { name, root })
}
