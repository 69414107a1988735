//! Qwen3-Next: Qwen3.5-MoE with its DeltaNet's projections grouped by key head, and Qwen3-MoE's choice of dense layers.

use anyhow::Result;
use tokmill_program::Value;

use super::family::Family;
use super::{qwen3_5, qwen3_moe};
use crate::config::Config;
use crate::layers::moe::{Moe, add_shared_expert};
use crate::layers::{Builder, GatedMlp, Projections};

pub const FAMILY: Family = Family { name: "qwen3_next", build, ..qwen3_5::FAMILY };

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let moe = Moe::new(config, "moe_intermediate_size", config.json.get("norm_topk_prob")?.unwrap_or(true))?;
    let has_experts = qwen3_moe::layers_with_experts(config)?;
    qwen3_5::hybrid(config, b, Projections::ByKeyHead, |b, h, layer| {
        if !has_experts(layer) {
            return GatedMlp::PLAIN.emit(b, h);
        }
        let routed = moe.emit(b, h, &qwen3_moe::LAYOUTS)?;
        add_shared_expert(b, h, routed)
    })
}
