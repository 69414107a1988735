//! A GGUF file, seen as the checkpoint that it was converted from.

pub mod choice;
mod config;
pub mod layout;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use tokmill_gguf::Header;
use tokmill_program::TokenId;

use crate::config::Config;
use crate::tensors::Tensors;

pub use config::config;

/// What Llama 3's rope divides each frequency by.
const ROPE_FACTORS: &str = "rope_freqs.weight";

pub fn open(path: &Path) -> Result<(Config, Tensors, Header)> {
    let mut parts = tokmill_gguf::open(path)?;
    let has = |name: &str| parts.iter().flat_map(|part| &part.header.tensors).any(|tensor| tensor.name == name);
    let (mut config, layout) = config(&parts[0].header, has)?;
    let tensors = Tensors::of_gguf(path, &parts, layout)?;
    if has(ROPE_FACTORS) {
        let frequencies = &mut Arc::make_mut(&mut config.rope).frequencies;
        let factors = tensors.weight(ROPE_FACTORS, &[frequencies.len()])?.row(0);
        ensure!(factors.iter().all(|&factor| factor > 0.0), "the tensor {ROPE_FACTORS} is not all positive");
        frequencies.iter_mut().zip(factors).for_each(|(frequency, factor)| *frequency /= factor);
    }
    Ok((config, tensors, parts.swap_remove(0).header))
}

pub fn eos(header: &Header) -> Result<Vec<TokenId>> {
    let mut ids = Vec::new();
    for end in ["eos", "eot", "eom"] {
        ids.extend(header.get::<TokenId>(&format!("tokenizer.ggml.{end}_token_id"))?);
    }
    Ok(ids)
}
