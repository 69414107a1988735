//! Qwen3-MoE: Qwen3's attention, and a mixture of experts in all layers but those that the config keeps dense.

use anyhow::Result;
use serde_json::json;
use tokmill_program::Value;

use super::family::Family;
use super::{qwen2, qwen3};
use crate::config::Config;
use crate::layers::moe::{Experts, FUSED, Layout, Moe};
use crate::layers::{Builder, GatedMlp};

pub const FAMILY: Family = Family::new("qwen3_moe", || json!({"sliding_window": 4096}), build);

const PUBLISHED: Layout = Layout {
    router: "mlp.gate",
    experts: Experts::Separate { prefix: "mlp.experts", names: ["gate_proj", "up_proj", "down_proj"] },
};

pub const LAYOUTS: [Layout; 2] = [PUBLISHED, FUSED];

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let attention = qwen3::attention(config)?.window(qwen2::window(config)?);
    let moe = Moe::new(config, "moe_intermediate_size", config.json.flag("norm_topk_prob")?)?;
    let has_experts = layers_with_experts(config)?;
    let mlp = |b: &mut Builder, h, layer| {
        if has_experts(layer) { moe.emit(b, h, &LAYOUTS) } else { GatedMlp::PLAIN.emit(b, h) }
    };
    let x = b.embed()?;
    let x = b.layers(x, |b, h, _| attention.emit(b, h), mlp)?;
    b.logits(x)
}

pub fn layers_with_experts(config: &Config) -> Result<impl Fn(usize) -> bool> {
    let dense: Vec<usize> = config.json.get("mlp_only_layers")?.unwrap_or_default();
    let period = config.json.optional_size("decoder_sparse_step")?.unwrap_or(1);
    Ok(move |layer: usize| (layer + 1).is_multiple_of(period) && !dense.contains(&layer))
}
