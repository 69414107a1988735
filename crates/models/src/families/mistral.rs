//! Mistral: Llama without biases, and with a sliding window in every layer, or in those that `layer_types` picks.

use anyhow::Result;
use tokmill_program::Value;

use crate::blocks::{SelfAttention, gated_mlp};
use crate::builder::Builder;
use crate::config::Config;
use crate::windows::Windows;

pub fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let attention = SelfAttention::plain(config);
    let windows = Windows::new(config, config.json.optional_size("sliding_window")?, 0)?;
    let x = b.embed()?;
    let x = b.layers(x, |b, h, i| attention.window(windows.of(i)).emit(b, h), |b, h, _| gated_mlp(b, h, false))?;
    b.logits(x)
}
