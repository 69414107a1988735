//! Granite: Llama with fixed factors on the embedding, the scores, the branches and the logits.

use anyhow::Result;
use serde_json::json;
use tokmill_program::Value;

use super::family::Family;
use crate::config::Config;
use crate::layers::{Builder, GatedMlp, SelfAttention};

pub const FAMILY: Family = Family::new(
    "granite",
    || json!({"embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1}),
    build,
);

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let mlp = GatedMlp::with_optional_bias(config)?;
    with_mlp(config, b, |b, h| mlp.emit(b, h))
}

/// What the dense model and the mixture of experts share: all but the MLP.
pub fn with_mlp(config: &Config, b: &mut Builder, mlp: impl Fn(&mut Builder, Value) -> Result<Value>) -> Result<Value> {
    let factor = |key| config.json.optional_positive(key).map(|factor| factor.unwrap_or(1.0));
    let mut attention = SelfAttention::with_optional_bias(config)?;
    attention.shape.scale = factor("attention_multiplier")? as f32;
    let damping = factor("residual_multiplier")?;

    let x = b.embed()?;
    let x = b.scale(x, factor("embedding_multiplier")?);
    let x = b.layers(
        x,
        |b, h, _| attention.emit(b, h).map(|branch| b.scale(branch, damping)),
        |b, h, _| mlp(b, h).map(|branch| b.scale(branch, damping)),
    )?;
    let logits = b.logits(x)?;
    Ok(b.scale(logits, 1.0 / factor("logits_scaling")?))
}
