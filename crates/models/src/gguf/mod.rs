//! A GGUF file, seen as the checkpoint that it was converted from.

mod architectures;
mod config;
mod fields;
mod hybrids;
mod keys;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokmill_gguf::Header;
use tokmill_program::TokenId;

pub use self::config::config;
use self::keys::Keys;
use crate::config::{Config, divide_frequencies};
use crate::families::Architecture;
use crate::tensors::Tensors;

/// The tensors that divide the rope's frequencies: Llama 3's, and LongRoPE's for a short context and a long one.
const ROPE_FACTORS: [&str; 3] = ["rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"];

pub fn open(path: &Path) -> Result<(Architecture, Tensors, Header)> {
    let mut parts = tokmill_gguf::open(path)?;
    let has = |end: &str| parts.iter().flat_map(|part| &part.header.tensors).any(|tensor| tensor.name.ends_with(end));
    let (mut architecture, layout) = config(&parts[0].header, has)?;
    let tensors = Tensors::of_gguf(path, &parts, layout)?;
    let header = parts.swap_remove(0).header;
    let has = |end: &str| tensors.has_any(|name| name.ends_with(end));
    scale_ropes(&mut architecture.config, &Keys::new(&header, config::architecture(&header)?.name, &has), &tensors)?;
    Ok((architecture, tensors, header))
}

/// The converter stores the results of some kinds of rope scaling, in place of their settings.
fn scale_ropes(config: &mut Config, keys: &Keys, tensors: &Tensors) -> Result<()> {
    let is_long = keys.nonzero_size("rope.scaling.original_context_length")?.is_some_and(|it| config.context > it);
    let scale = keys.nonzero("rope.scaling.attn_factor")?.unwrap_or(1.0) as f32;
    // A rope that sliding layers have of their own is not scaled.
    let sliding = (config.sliding_rope == config.rope).then_some(&mut config.sliding_rope);
    for rope in sliding.into_iter().chain([&mut config.rope]).map(Arc::make_mut) {
        rope.scale *= scale;
        for (name, applies) in ROPE_FACTORS.into_iter().zip([true, !is_long, is_long]) {
            let factors = tensors.has(name).then(|| tensors.weight(name, &[rope.frequencies.len()])).transpose()?;
            if let Some(factors) = factors.filter(|_| applies) {
                divide_frequencies(rope, &factors.row(0)).with_context(|| format!("cannot use the tensor {name}"))?;
            }
        }
    }
    Ok(())
}

/// The ids that the file's keys name. The `text` crate finds the other tokens that end a turn.
pub fn eos(header: &Header) -> Result<Vec<TokenId>> {
    let mut ids = Vec::new();
    for end in ["eos", "eot", "eom"] {
        ids.extend(header.get::<TokenId>(&format!("tokenizer.ggml.{end}_token_id"))?);
    }
    Ok(ids)
}
