//! Phi-3 and Phi-4: Mistral with fused projections, and a rope that may cover only part of each head.

use anyhow::Result;
use serde_json::json;
use tokmill_program::Value;

use super::family::Family;
use crate::config::Config;
use crate::layers::{Builder, GatedMlp, SelfAttention};

pub const FAMILY: Family = Family::new(
    "phi3",
    || json!({"sliding_window": null, "partial_rotary_factor": 1, "original_max_position_embeddings": 4096}),
    build,
);

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let window = config.json.optional_size("sliding_window")?;
    let attention = SelfAttention { is_fused: true, ..SelfAttention::plain(config) }.window(window);
    let mlp = GatedMlp { fused: Some("gate_up_proj"), ..GatedMlp::PLAIN };
    let x = b.embed()?;
    let x = b.layers(x, |b, h, _| attention.emit(b, h), |b, h, _| mlp.emit(b, h))?;
    b.logits(x)
}
