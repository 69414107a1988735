//! Granite 4: Granite with Mamba-2 in most layers, and an MLP beside any experts.

use anyhow::Result;
use serde_json::json;
use tokmill_program::{Op, Value};

use super::family::Family;
use super::{granite, granite_moe};
use crate::config::{Config, layer_kinds};
use crate::files::Json;
use crate::layers::moe::Moe;
use crate::layers::{Builder, GatedMlp, Mamba, SelfAttention};

pub const FAMILY: Family = Family { respell, ..Family::new("granitemoehybrid", defaults, build) };

const MAMBA: Mamba = Mamba {
    prefix: "mamba",
    heads: "mamba_n_heads",
    head_dim: "mamba_d_head",
    groups: "mamba_n_groups",
    state_size: "mamba_d_state",
    taps: "mamba_d_conv",
    conv_bias: "mamba_conv_bias",
    bias: "mamba_proj_bias",
};

fn defaults() -> serde_json::Value {
    json!({
        "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1,
        "layer_types": null, "num_local_experts": 8, "mamba_n_heads": 128, "mamba_d_head": "auto", "mamba_expand": 2,
        "mamba_n_groups": 1, "mamba_d_conv": 4, "mamba_conv_bias": true,
    })
}

fn respell(json: &mut Json) -> Result<()> {
    json.alias("layers_block_type", "layer_types");
    if json.require::<serde_json::Value>(MAMBA.head_dim)? == "auto" {
        json.set(MAMBA.head_dim, json.size("mamba_expand")? * json.size("hidden_size")? / json.size(MAMBA.heads)?);
    }
    Ok(())
}

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let json = &config.json;
    json.expect("hidden_act", "silu")?;
    let kinds = [("linear_attention", false), ("mamba", false), ("full_attention", true), ("attention", true)];
    let attends = layer_kinds(config, "layer_types", &kinds, |_| false)?;
    let has_rope = json.get::<String>("position_embedding_type")?.is_some_and(|kind| kind == "rope");
    let mixer = |b: &mut Builder, h, layer, attention| {
        if attends(layer) { SelfAttention { has_rope, ..attention }.emit(b, h) } else { MAMBA.emit(b, h) }
    };

    let has_experts = json.get::<usize>("num_local_experts")?.unwrap_or(0) > 0;
    let moe = has_experts.then(|| Moe::new(config, "intermediate_size", true)).transpose()?;
    let plain = GatedMlp { width: "shared_intermediate_size", ..GatedMlp::PLAIN };
    // llama.cpp's converter parts its gate and up, and calls it a shared expert only where there are others.
    let shared = match (b.is_gguf(), has_experts) {
        (false, _) => {
            GatedMlp { prefix: "shared_mlp", fused: Some("input_linear"), names: ["", "", "output_linear"], ..plain }
        }
        (true, true) => GatedMlp { prefix: "mlp.shared_expert", ..plain },
        (true, false) => plain,
    };
    granite::with_branches(config, b, mixer, |b, h| {
        let Some(moe) = &moe else { return shared.emit(b, h) };
        let (routed, shared) = (moe.emit(b, h, &granite_moe::LAYOUTS)?, shared.emit(b, h)?);
        Ok(b.push(Op::Add { a: routed, b: shared }))
    })
}
