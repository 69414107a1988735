//! GLM-4.7-Flash: DeepSeek V3 with other defaults, and a list of the layers that are dense.

use anyhow::Result;
use serde_json::json;
use tokmill_program::Value;

use super::deepseek_v3;
use super::family::Family;
use crate::config::{Config, layer_kinds};
use crate::layers::{Builder, LatentAttention};

pub const FAMILY: Family = Family { name: "glm4_moe_lite", defaults, build, ..deepseek_v3::FAMILY };

fn defaults() -> serde_json::Value {
    json!({
        "q_lora_rank": 768, "rope_interleave": true, "n_shared_experts": 1, "n_group": 1, "topk_group": 1,
        "norm_topk_prob": true, "routed_scaling_factor": 1.8, "scoring_func": "sigmoid",
    })
}

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let attention = LatentAttention::new(config)?;
    let is_dense = layer_kinds(config, "mlp_layer_types", &[("dense", true), ("sparse", false)], |layer| layer == 0)?;
    deepseek_v3::with_attention(config, b, |b, h| attention.emit(b, h), is_dense)
}
