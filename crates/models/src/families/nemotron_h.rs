//! Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without a rope, an MLP or experts. No MLP has a gate.

use anyhow::{Result, bail};
use serde_json::json;
use tokmill_program::{Activation, ExpertActivation, Op, Value};

use super::family::Family;
use crate::config::{Config, TensorNames, layer_kinds};
use crate::files::Json;
use crate::layers::moe::{Experts, Layout, Moe};
use crate::layers::{Builder, Mamba, SelfAttention};

pub const FAMILY: Family = Family {
    respell,
    tensors: TensorNames { roots: &["backbone.", "model."], table: "embeddings", norm: "norm_f", ..TensorNames::USUAL },
    ..Family::new("nemotron_h", defaults, build)
};

const MAMBA: Mamba = Mamba {
    prefix: "mixer",
    heads: "mamba_num_heads",
    head_dim: "mamba_head_dim",
    groups: "n_groups",
    state_size: "ssm_state_size",
    taps: "conv_kernel",
    conv_bias: "use_conv_bias",
    bias: "use_bias",
};

/// As published, and as transformers holds them in memory.
const LAYOUTS: [Layout; 2] = [
    Layout {
        router: "mixer.gate",
        experts: Experts::Separate { prefix: "mixer.experts", names: ["", "up_proj", "down_proj"] },
    },
    Layout {
        router: "mixer.gate",
        experts: Experts::Stacked(["", "mixer.experts.up_proj", "mixer.experts.down_proj"]),
    },
];

type Mixer = fn(&mut Builder, Value) -> Result<Value>;

fn defaults() -> serde_json::Value {
    json!({
        "head_dim": 128, "layer_norm_epsilon": 1e-5, "n_groups": 8, "conv_kernel": 4, "use_conv_bias": true,
        "n_group": 1, "topk_group": 1, "norm_topk_prob": true, "routed_scaling_factor": 1, "scoring_func": "sigmoid",
    })
}

fn respell(json: &mut Json) -> Result<()> {
    json.alias("layer_types", "layers_block_type");
    json.alias("mamba_n_groups", MAMBA.groups);
    json.alias("mamba_d_conv", MAMBA.taps);
    json.alias("mamba_conv_bias", MAMBA.conv_bias);
    json.alias("mamba_dt_limit", "time_step_limit");
    json.set("rms_norm_eps", json.positive("layer_norm_epsilon")?);
    let kind = |letter| match letter {
        'M' => Ok("linear_attention".into()),
        '*' => Ok("full_attention".into()),
        '-' => Ok("mlp".into()),
        'E' => Ok("moe".into()),
        _ => {
            bail!("{} has `{letter}`, but the supported kinds are M, *, - and E", json.name("hybrid_override_pattern"))
        }
    };
    let kinds: Vec<String> = match json.get("layers_block_type")? {
        Some(kinds) => kinds,
        None => json.require::<String>("hybrid_override_pattern")?.chars().map(kind).collect::<Result<_>>()?,
    };
    json.set("num_hidden_layers", kinds.len());
    json.set("layers_block_type", kinds);
    Ok(())
}

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    config.json.expect("mlp_hidden_act", "relu2")?;
    config.json.expect("mamba_hidden_act", "silu")?;
    let mamba: Mixer = |b, x| MAMBA.emit(b, x);
    let attention: Mixer =
        |b, x| SelfAttention { prefix: "mixer", has_rope: false, ..SelfAttention::plain(b.config) }.emit(b, x);
    let kinds = [
        ("linear_attention", mamba),
        ("mamba", mamba),
        ("full_attention", attention),
        ("attention", attention),
        ("mlp", |b, x| mlp(b, x, "mixer", "intermediate_size")),
        ("moe", experts),
    ];
    let mixer = layer_kinds(config, "layers_block_type", &kinds, |_| mamba)?;
    let x = b.embed()?;
    let x = b.each_layer(x, |b, x, layer| b.residual(x, "norm", mixer(layer)))?;
    b.logits(x)
}

/// `width` is the config's key for its inner width.
fn mlp(b: &mut Builder, x: Value, prefix: &str, width: &str) -> Result<Value> {
    let config = b.config;
    let bias = config.json.flag("mlp_bias")?;
    let x = b.linear(x, &format!("{prefix}.up_proj"), config.json.size(width)?, bias)?;
    let x = b.activate(x, Activation::SquaredRelu);
    b.linear(x, &format!("{prefix}.down_proj"), config.hidden, bias)
}

/// The routed ones may work on a narrower projection of the stream.
fn experts(b: &mut Builder, x: Value) -> Result<Value> {
    let config = b.config;
    let moe = Moe { activation: ExpertActivation::Ungated(Activation::SquaredRelu), ..Moe::with_sigmoid(config)? };
    let routed = if let Some(width) = config.json.optional_size("moe_latent_size")? {
        let bias = config.json.flag("mlp_bias")?;
        let narrow = b.linear(x, "mixer.fc1_latent_proj", width, bias)?;
        let narrow = moe.emit_routed_by(b, narrow, x, &LAYOUTS)?;
        b.linear(narrow, "mixer.fc2_latent_proj", config.hidden, bias)?
    } else {
        moe.emit(b, x, &LAYOUTS)?
    };
    let shared = mlp(b, x, "mixer.shared_experts", "moe_shared_expert_intermediate_size")?;
    Ok(b.push(Op::Add { a: routed, b: shared }))
}
