//! GLM-4.5 and its successors: DeepSeek's experts, with ordinary attention whose rope covers half of each head.

use anyhow::Result;
use serde_json::json;
use tokmill_program::Value;

use super::deepseek_v3;
use super::family::Family;
use crate::config::Config;
use crate::layers::{Builder, SelfAttention};

pub const FAMILY: Family = Family { mtp: deepseek_v3::FAMILY.mtp, ..Family::new("glm4_moe", defaults, build) };

fn defaults() -> serde_json::Value {
    json!({
        "partial_rotary_factor": 0.5, "first_k_dense_replace": 1, "n_shared_experts": 1, "n_group": 1, "topk_group": 1,
        "norm_topk_prob": true, "routed_scaling_factor": 1, "scoring_func": "sigmoid",
    })
}

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let (qkv_bias, qk_norm) = (config.json.flag("attention_bias")?, config.json.flag("use_qk_norm")?);
    let attention = SelfAttention { qkv_bias, qk_norm, ..SelfAttention::plain(config) };
    let dense_layers: usize = config.json.require("first_k_dense_replace")?;
    deepseek_v3::with_attention(config, b, |b, h| attention.emit(b, h), |layer| layer < dense_layers)
}
