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
    with_branches(config, b, |b, h, _, attention| attention.emit(b, h), |b, h| mlp.emit(b, h))
}

/// What all of Granite's families share. `mixer` gets the layer's index, and the attention that it would usually have.
pub fn with_branches(
    config: &Config,
    b: &mut Builder,
    mixer: impl Fn(&mut Builder, Value, usize, SelfAttention) -> Result<Value>,
    mlp: impl Fn(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let factor = |key| config.json.optional_positive(key).map(|factor| factor.unwrap_or(1.0));
    let mut attention = SelfAttention::with_optional_bias(config)?;
    attention.shape.scale = factor("attention_multiplier")? as f32;
    let damping = factor("residual_multiplier")?;

    let x = b.embed()?;
    let x = b.scale(x, factor("embedding_multiplier")?);
    let x = b.layers(
        x,
        |b, h, layer| mixer(b, h, layer, attention).map(|branch| b.scale(branch, damping)),
        |b, h, _| mlp(b, h).map(|branch| b.scale(branch, damping)),
    )?;
    let logits = b.logits(x)?;
    Ok(b.scale(logits, 1.0 / factor("logits_scaling")?))
}
