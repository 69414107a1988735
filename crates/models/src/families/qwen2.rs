//! Qwen2 and Qwen2.5: biases on q, k and v, and an optional sliding window in the later layers.

use anyhow::Result;
use serde_json::json;
use tokmill_program::Value;

use super::family::Family;
use crate::config::{Config, Windows};
use crate::layers::{Builder, GatedMlp, SelfAttention};

pub const FAMILY: Family = Family::new("qwen2", || json!({"layer_types": null, "sliding_window": 4096}), build);

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let attention = SelfAttention { qkv_bias: true, ..SelfAttention::plain(config) };
    dense(config, b, attention)
}

/// What Qwen2 and Qwen3 share: all but their attention.
pub fn dense(config: &Config, b: &mut Builder, attention: SelfAttention) -> Result<Value> {
    let first = config.json.get("max_window_layers")?.unwrap_or(28);
    let windows = Windows::new(config, window(config)?, |layer| layer >= first)?;
    let x = b.embed()?;
    let x = b.layers(x, |b, h, i| attention.window(windows.of(i)).emit(b, h), |b, h, _| GatedMlp::PLAIN.emit(b, h))?;
    b.logits(x)
}

/// Qwen's configs often state a window and leave it switched off.
pub fn window(config: &Config) -> Result<Option<usize>> {
    if config.json.flag("use_sliding_window")? { config.json.optional_size("sliding_window") } else { Ok(None) }
}
