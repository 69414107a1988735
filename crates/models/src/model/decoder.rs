//! Loads a model's decoder.

use std::path::Path;

use anyhow::{Result, ensure};
use tokmill_program::{Program, TokenId};

use super::checkpoint::Checkpoint;
use super::parts;
use crate::config::generation::{self, Generation};
use crate::config::{Config, ConfigOverrides};
use crate::families::Architecture;
use crate::gguf;
use crate::tensors::Tensors;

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
    /// The token whose row a second table gives where a vector stands in for a token.
    pub placeholder: TokenId,
    /// The program yields a [pooling model](super::parts::Pooling)'s vector in place of logits.
    pub is_pooled: bool,
}

/// Reads the settings in a folder or a GGUF file, and checks and maps its weights. The maps last as long as the
/// program, or any of its weights: drop those once a platform has compiled them.
pub fn load(path: &Path) -> Result<Model> {
    load_with(path, &ConfigOverrides::default())
}

pub fn load_with(path: &Path, overrides: &ConfigOverrides) -> Result<Model> {
    parts::loading(path, read(path, overrides))
}

fn read(path: &Path, overrides: &ConfigOverrides) -> Result<Model> {
    let (architecture, tensors, mut eos, generation) = if path.is_file() {
        ensure!(overrides.0.is_empty(), "--hf-overrides changes config.json, and a GGUF file has none");
        let (architecture, tensors, header) = gguf::open(path)?;
        (architecture, tensors, gguf::eos(&header)?, Generation::of_gguf(&header)?)
    } else {
        let architecture = Architecture::read(path, overrides)?;
        let config = &architecture.config;
        let settings = generation::settings(path)?;
        let eos = [config.json.ids("eos_token_id")?, settings.ids("eos_token_id")?].concat();
        let tensors = Tensors::open(path, config.quantization.as_ref())?;
        (architecture, tensors, eos, Generation::new(&settings)?)
    };
    eos.sort_unstable();
    eos.dedup();
    let Config { context, vocab, .. } = architecture.config;
    let takes_embeddings = !architecture.config.tensors.encoder.is_empty();
    let placeholder = (architecture.family.placeholder)(&architecture.config)?;
    let (checkpoint, program) = Checkpoint::new(path, architecture.into(), tensors, None)?;
    Ok(Model { program, context, vocab, checkpoint, eos, generation, takes_embeddings, placeholder, is_pooled: false })
}
