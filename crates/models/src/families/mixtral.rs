//! Mixtral: Mistral with a mixture of experts in every layer.

use anyhow::Result;
use tokmill_program::Value;

use crate::blocks::{Experts, FUSED, Layout, Mixture, SelfAttention};
use crate::builder::Builder;
use crate::config::Config;

const PUBLISHED: Layout = Layout {
    router: "block_sparse_moe.gate",
    experts: Experts::Separate { prefix: "block_sparse_moe.experts", names: ["w1", "w3", "w2"] },
};

pub fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let attention = SelfAttention::plain(config).window(config.json.optional_size("sliding_window")?);
    let mixture = Mixture::new(config, "intermediate_size", true)?;
    let x = b.embed()?;
    let x = b.layers(x, |b, h, _| attention.emit(b, h), |b, h, _| mixture.emit(b, h, &[PUBLISHED, FUSED]))?;
    b.logits(x)
}
