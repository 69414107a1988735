//! Mixtral: Mistral with a mixture of experts in every layer.

use anyhow::Result;
use serde_json::json;
use tokmill_program::Value;

use super::family::Family;
use crate::config::Config;
use crate::layers::moe::{Experts, FUSED, Layout, Moe};
use crate::layers::{Builder, SelfAttention};

pub const FAMILY: Family = Family::new("mixtral", || json!({"sliding_window": null, "rope_theta": 1e6}), build);

const PUBLISHED: Layout = Layout {
    router: "block_sparse_moe.gate",
    experts: Experts::Separate { prefix: "block_sparse_moe.experts", names: ["w1", "w3", "w2"] },
};

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let attention = SelfAttention::plain(config).window(config.json.optional_size("sliding_window")?);
    let moe = Moe::new(config, "intermediate_size", true)?;
    let x = b.embed()?;
    let x = b.layers(x, |b, h, _| attention.emit(b, h), |b, h, _| moe.emit(b, h, &[PUBLISHED, FUSED]))?;
    b.logits(x)
}
