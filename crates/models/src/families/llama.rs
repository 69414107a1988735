//! Llama 2 and 3, and the many models that reuse their layout, such as SmolLM2.

use anyhow::Result;
use serde_json::json;
use tokmill_program::Value;

use super::family::Family;
use crate::config::Config;
use crate::layers::{Builder, GatedMlp, SelfAttention};

pub const FAMILY: Family = Family::new("llama", || json!({}), build);

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let attention = SelfAttention::with_optional_bias(config)?;
    let mlp = GatedMlp::with_optional_bias(config)?;
    let x = b.embed()?;
    let x = b.layers(x, |b, h, _| attention.emit(b, h), |b, h, _| mlp.emit(b, h))?;
    b.logits(x)
}
