//! DeepSeek V3 and R1: latent attention, a few dense layers, and then experts that sigmoids choose beside a shared one.

use anyhow::Result;
use serde_json::json;
use tokmill_program::{Op, Value};

use super::family::Family;
use super::qwen3_moe;
use crate::config::Config;
use crate::files::Json;
use crate::layers::moe::Moe;
use crate::layers::{Builder, GatedMlp, LatentAttention, MtpNames};

pub const FAMILY: Family = Family { respell, mtp: Some(MTP), ..Family::new("deepseek_v3", defaults, build) };

const MTP: MtpNames = MtpNames {
    scope: |root, layers| format!("{root}layers.{layers}."),
    embedding_norm: "enorm",
    state_norm: "hnorm",
    join: "eh_proj",
    layer: "",
    norm: "shared_head.norm",
};

fn defaults() -> serde_json::Value {
    json!({
        "q_lora_rank": 1536, "rope_interleave": true, "first_k_dense_replace": 3, "n_shared_experts": 1, "n_group": 8,
        "topk_group": 4, "norm_topk_prob": true, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid",
    })
}

fn respell(json: &mut Json) -> Result<()> {
    json.set("head_dim", json.size("qk_rope_head_dim")?);
    Ok(())
}

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let attention = LatentAttention::new(config)?;
    let dense_layers: usize = config.json.require("first_k_dense_replace")?;
    with_attention(config, b, |b, h| attention.emit(b, h), |layer| layer < dense_layers)
}

/// What it shares with GLM: all but the attention, and the choice of dense layers.
pub fn with_attention(
    config: &Config,
    b: &mut Builder,
    attention: impl Fn(&mut Builder, Value) -> Result<Value>,
    is_dense: impl Fn(usize) -> bool,
) -> Result<Value> {
    config.json.expect("moe_layer_freq", 1)?;
    let moe = Moe::with_sigmoid(config)?;
    let shared_width = config.json.size("n_shared_experts")? * moe.width;
    let mlp = |b: &mut Builder, h, layer| {
        if is_dense(layer) {
            return GatedMlp::PLAIN.emit(b, h);
        }
        let routed = moe.emit(b, h, &qwen3_moe::LAYOUTS)?;
        let shared =
            GatedMlp { prefix: "mlp.shared_experts", ..GatedMlp::PLAIN }.emit_with_width(b, h, shared_width)?;
        Ok(b.push(Op::Add { a: routed, b: shared }))
    };
    if let Some(shares) = b.mtp_shares.take() {
        return MTP.emit(b, shares, attention, |b, h| mlp(b, h, config.layers - 1));
    }
    let x = b.embed()?;
    let x = b.layers(x, |b, h, _| attention(b, h), mlp)?;

    // A draft head is stored as further layers, which have a norm that others lack.
    let later = (config.layers..).map(|layer| format!("{}layers.{layer}", b.root));
    later.take_while(|layer| b.has(&format!("{layer}.enorm.weight"))).for_each(|layer| b.pass_over(&layer));
    b.logits(x)
}
