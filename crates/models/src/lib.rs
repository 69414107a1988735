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
mod finite;
mod folder;
mod fp8;
mod generation;
mod gguf;
mod harmless;
mod https;
mod hub;
mod json;
mod mapped;
pub mod parts;
mod processor;
mod rope;
mod schedule;
mod tensors;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod whisper_generation;
mod windows;

use std::path::Path;

use anyhow::Result;
use tokmill_program::{Program, TokenId};

use crate::config::Config;
use crate::tensors::Tensors;

pub use checkpoint::Checkpoint;
pub use generation::Generation;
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

/// Reads the settings in a folder or a GGUF file, and checks and maps its weights. The maps last as long as the
/// program, or any of its weights: drop those once a platform has compiled them.
pub fn load(path: &Path) -> Result<Model> {
    parts::loading(path, read(path))
}

fn read(path: &Path) -> Result<Model> {
    let (config, tensors, mut eos, generation) = if path.is_file() {
        let (config, tensors, header) = gguf::open(path)?;
        (config, tensors, gguf::eos(&header)?, Generation::of_gguf(&header)?)
    } else {
        let config = Config::read(path)?;
        let settings = generation::settings(path)?;
        let eos = [config.json.ids("eos_token_id")?, settings.ids("eos_token_id")?].concat();
        let tensors = Tensors::open(path, config.fp8_block)?;
        (config, tensors, eos, Generation::new(&settings)?)
    };
    eos.sort_unstable();
    eos.dedup();
    let Config { context, vocab, .. } = config;
    let takes_embeddings = !config.encoder.is_empty();
    let (checkpoint, program) = Checkpoint::new(path, config.into(), tensors, None)?;
    Ok(Model { program, context, vocab, checkpoint, eos, generation, takes_embeddings })
}
