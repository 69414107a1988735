//! Granite MoE: a mixture of experts in every layer, and fixed factors on the embedding, scores, branches and logits.

use anyhow::Result;
use tokmill_program::Value;

use crate::blocks::{Experts, Layout, Mixture, SelfAttention};
use crate::builder::Builder;
use crate::config::Config;

pub const DEFAULTS: &[(&str, u32)] =
    &[("attention_multiplier", 1), ("embedding_multiplier", 1), ("residual_multiplier", 1), ("logits_scaling", 1)];

const PUBLISHED: Layout = Layout {
    router: "block_sparse_moe.router.layer",
    experts: Experts::Fused {
        gate_up: "block_sparse_moe.input_linear.weight",
        down: "block_sparse_moe.output_linear.weight",
    },
};

/// The same tensors, under the names that transformers gives them in memory.
const RENAMED: Layout = Layout {
    router: "block_sparse_moe.router",
    experts: Experts::Fused {
        gate_up: "block_sparse_moe.experts.gate_up_proj",
        down: "block_sparse_moe.experts.down_proj",
    },
};

pub fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let factor = |key| config.json.optional_positive(key).map(|factor| factor.unwrap_or(1.0));
    let mut attention = SelfAttention::with_optional_bias(config)?;
    attention.shape.scale = factor("attention_multiplier")? as f32;
    let mixture = Mixture::new(config, "intermediate_size", true)?;
    let damping = factor("residual_multiplier")?;

    let x = b.embed()?;
    let x = b.scale(x, factor("embedding_multiplier")?);
    let x = b.layers(
        x,
        |b, h, _| attention.emit(b, h).map(|branch| b.scale(branch, damping)),
        |b, h, _| mixture.emit(b, h, &[PUBLISHED, RENAMED]).map(|branch| b.scale(branch, damping)),
    )?;
    let logits = b.logits(x)?;
    Ok(b.scale(logits, 1.0 / factor("logits_scaling")?))
}
