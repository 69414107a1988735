//! Qwen3: Qwen2 with a norm on each head of q and k in place of the biases.

use anyhow::Result;
use serde_json::json;
use tokmill_program::Value;

use super::family::Family;
use super::qwen2;
use crate::config::Config;
use crate::layers::{Builder, SelfAttention};

pub const FAMILY: Family =
    Family::new("qwen3", || json!({"layer_types": null, "head_dim": 128, "sliding_window": 4096}), build);

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    qwen2::dense(config, b, attention(config)?)
}

pub fn attention(config: &Config) -> Result<SelfAttention> {
    Ok(SelfAttention { qk_norm: true, ..SelfAttention::with_optional_bias(config)? })
}
