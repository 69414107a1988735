//! Finds and reads checkpoints, and turns each model family into a program.
//!
//! [`resolve`] turns a hub name into a folder or a GGUF file, and [`load`] turns that into a [`Model`]: its decoder.
//! [`parts`] has the rest, for the models that have more than text.

mod blocks;
mod builder;
mod checkpoint;
mod config;
mod emitter;
mod families;
mod fp8;
mod gguf;
mod https;
mod hub;
mod json;
mod mapped;
pub mod parts;
mod rope;
mod schedule;
mod tensors;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod windows;

use std::path::Path;

use anyhow::Result;
use tokmill_program::{Program, TokenId};

use crate::config::Config;
use crate::json::Json;
use crate::tensors::Tensors;

pub use checkpoint::Checkpoint;
pub use https::https_config;
pub use hub::{HubOptions, resolve};

#[derive(Clone)]
pub struct Model {
    pub program: Program,
    pub checkpoint: Checkpoint,
    /// The most tokens that the model can attend over.
    pub context: usize,
    /// The width of the logits, which may be padded past the tokenizer's size.
    pub vocab: usize,
    /// The end-of-sequence ids of `config.json` and `generation_config.json`, or of a GGUF file, sorted.
    pub eos: Vec<TokenId>,
    pub generation: Generation,
    pub takes_embeddings: bool,
}

/// The sampling defaults in `generation_config.json`, or in a GGUF file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Generation {
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub max_new_tokens: Option<usize>,
}

/// Reads the settings in a folder or a GGUF file, and maps its weights, whose bytes stay on disk until a platform
/// compiles them.
pub fn load(path: &Path) -> Result<Model> {
    parts::loading(path, read(path))
}

fn read(path: &Path) -> Result<Model> {
    let (config, tensors, mut eos, generation) = if path.is_file() {
        let (config, tensors, header) = gguf::open(path)?;
        (config, tensors, gguf::eos(&header)?, gguf::generation(&header)?)
    } else {
        let config = Config::read(path)?;
        let file = path.join("generation_config.json");
        let settings = if file.exists() { Json::read(&file)? } else { Json::default() };
        let eos = [config.json.ids("eos_token_id")?, settings.ids("eos_token_id")?].concat();
        let tensors = Tensors::open(path, config.fp8_block)?;
        (config, tensors, eos, generation(&settings)?)
    };
    eos.sort_unstable();
    eos.dedup();
    let Config { context, vocab, takes_embeddings, .. } = config;
    let (checkpoint, program) = Checkpoint::new(path, config.into(), tensors)?;
    Ok(Model { program, context, vocab, checkpoint, eos, generation, takes_embeddings })
}

fn generation(settings: &Json) -> Result<Generation> {
    Ok(Generation {
        temperature: settings.get("temperature")?,
        // vLLM's users write -1 for "keep all".
        top_k: settings.get::<isize>("top_k")?.map(|top_k| top_k.max(0).unsigned_abs()),
        top_p: settings.get("top_p")?,
        min_p: settings.get("min_p")?,
        repetition_penalty: settings.get("repetition_penalty")?,
        max_new_tokens: settings.get("max_new_tokens")?,
    })
}
