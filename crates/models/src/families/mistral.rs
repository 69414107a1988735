//! Mistral: Llama without biases, and with a sliding window in every layer, or in those that `layer_types` picks.

use anyhow::Result;
use serde_json::json;
use tokmill_program::Value;

use super::family::Family;
use crate::config::{Config, Windows};
use crate::layers::{Builder, GatedMlp, SelfAttention};

pub const FAMILY: Family = Family::new("mistral", || json!({"layer_types": null, "sliding_window": 4096}), build);

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let attention = SelfAttention::plain(config);
    let windows = Windows::new(config, config.json.optional_size("sliding_window")?, |_| true)?;
    let x = b.embed()?;
    let x = b.layers(x, |b, h, i| attention.window(windows.of(i)).emit(b, h), |b, h, _| GatedMlp::PLAIN.emit(b, h))?;
    b.logits(x)
}
