//! Llama 2 and 3, and the many models that reuse their layout, such as SmolLM2.

use anyhow::Result;
use tokmill_program::Value;

use crate::blocks::{SelfAttention, gated_mlp};
use crate::builder::Builder;
use crate::config::Config;

pub fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let attention = SelfAttention::with_optional_bias(config)?;
    let mlp_bias = config.json.flag("mlp_bias")?;
    let x = b.embed()?;
    let x = b.layers(x, |b, h, _| attention.emit(b, h), |b, h, _| gated_mlp(b, h, mlp_bias))?;
    b.logits(x)
}
