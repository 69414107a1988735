//! Qwen3: Qwen2 with a norm on each head of q and k in place of the biases.

use anyhow::Result;
use tokmill_program::Value;

use super::qwen2;
use crate::blocks::SelfAttention;
use crate::builder::Builder;
use crate::config::Config;

pub fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    qwen2::dense(config, b, attention(config)?)
}

pub fn attention(config: &Config) -> Result<SelfAttention> {
    Ok(SelfAttention { qk_norm: true, ..SelfAttention::with_optional_bias(config)? })
}
