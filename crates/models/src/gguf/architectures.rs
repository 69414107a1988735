//! llama.cpp's architectures: the family that each is, and the keys that it has beyond the common ones.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::fields::{granite_factors, with_sigmoid};
use super::hybrids;
use super::keys::{DRAFT_LAYERS, KV_HEADS, Keys, MLP_WIDTH};

pub struct GgufArchitecture {
    /// `general.architecture`.
    pub name: &'static str,
    /// The converter puts the channels of q and k that rotate together side by side.
    pub is_interleaved: bool,
    /// transformers' names of tensors and the file's, where they are not the usual ones.
    pub renamed: &'static [(&'static str, &'static str)],
    /// The keys that other architectures refuse, and this one reads.
    pub own_keys: &'static [&'static [&'static str]],
    /// Its own fields of `config.json`, `model_type` among them.
    pub fields: fn(&Keys) -> Result<Value>,
}

const USUAL: GgufArchitecture =
    GgufArchitecture { name: "", is_interleaved: false, renamed: &[], own_keys: &[], fields: |_| Ok(json!({})) };

const WINDOW: &str = "attention.sliding_window";
const WINDOW_PATTERN: &str = "attention.sliding_window_pattern";
const RECURRENT_LAYERS: &str = "attention.recurrent_layers";
/// M-RoPE's split of the channels among its axes, which makes no difference to text.
const ROPE_SECTIONS: &str = "rope.dimension_sections";
/// The keys that may be lists, in an architecture that reads them.
pub const LISTS: [&str; 5] = [KV_HEADS, MLP_WIDTH, WINDOW_PATTERN, RECURRENT_LAYERS, ROPE_SECTIONS];

const POST_ATTENTION_NORM: &[(&str, &str)] = &[("post_attention_layernorm", "post_attention_norm")];
const HYBRID: GgufArchitecture = GgufArchitecture {
    renamed: POST_ATTENTION_NORM,
    own_keys: &[&["rope.dimension_count", ROPE_SECTIONS, RECURRENT_LAYERS, DRAFT_LAYERS]],
    ..USUAL
};

const GRANITE_KEYS: &[&str] = &["attention.scale", "embedding_scale", "residual_scale", "logit_scale"];
const SIGMOID_KEYS: &[&str] =
    &["expert_gating_func", "expert_group_count", "expert_weights_norm", "expert_weights_scale", DRAFT_LAYERS];

const NEMOTRON: GgufArchitecture = GgufArchitecture {
    renamed: hybrids::NEMOTRON_NAMES,
    own_keys: &[SIGMOID_KEYS, &[KV_HEADS, MLP_WIDTH, "rope.dimension_count"]],
    fields: hybrids::nemotron,
    ..USUAL
};

pub const ARCHITECTURES: &[GgufArchitecture] = &[
    GgufArchitecture {
        name: "deepseek2",
        own_keys: &[
            SIGMOID_KEYS,
            &["attention.value_length", "rope.dimension_count", "rope.scaling.yarn_log_multiplier"],
        ],
        fields: deepseek2,
        ..USUAL
    },
    GgufArchitecture {
        name: "gemma3",
        renamed: POST_ATTENTION_NORM,
        own_keys: &[&[WINDOW, WINDOW_PATTERN, "final_logit_softcapping", "rope.freq_base_swa"]],
        fields: gemma3,
        ..USUAL
    },
    GgufArchitecture {
        name: "gemma4",
        renamed: POST_ATTENTION_NORM,
        own_keys: &[
            &[WINDOW, WINDOW_PATTERN, KV_HEADS, MLP_WIDTH, "final_logit_softcapping", "attention.shared_kv_layers"],
            &[
                "rope.freq_base_swa",
                "rope.dimension_count_swa",
                "attention.key_length_swa",
                "attention.value_length_swa",
            ],
        ],
        fields: gemma4,
        ..USUAL
    },
    GgufArchitecture {
        name: "glm4moe",
        renamed: POST_ATTENTION_NORM,
        own_keys: &[SIGMOID_KEYS, &["rope.dimension_count", ROPE_SECTIONS]],
        fields: |keys| {
            with_sigmoid(keys, json!({"model_type": "glm4_moe", "partial_rotary_factor": rotated_share(keys)?}))
        },
        ..USUAL
    },
    GgufArchitecture {
        name: "gpt-oss",
        renamed: POST_ATTENTION_NORM,
        own_keys: &[&[WINDOW]],
        fields: gpt_oss,
        ..USUAL
    },
    GgufArchitecture { name: "granite", is_interleaved: true, own_keys: &[GRANITE_KEYS], fields: granite, ..USUAL },
    GgufArchitecture {
        name: "granitehybrid",
        is_interleaved: true,
        own_keys: &[GRANITE_KEYS, &[KV_HEADS]],
        fields: hybrids::granite,
        ..USUAL
    },
    GgufArchitecture { name: "granitemoe", is_interleaved: true, own_keys: &[GRANITE_KEYS], fields: granite, ..USUAL },
    GgufArchitecture {
        name: "lfm2",
        renamed: hybrids::LFM2_NAMES,
        own_keys: &[&[KV_HEADS]],
        fields: hybrids::lfm2,
        ..USUAL
    },
    GgufArchitecture { name: "llama", is_interleaved: true, own_keys: &[&[WINDOW]], fields: llama, ..USUAL },
    GgufArchitecture { name: "nemotron_h", ..NEMOTRON },
    GgufArchitecture { name: "nemotron_h_moe", ..NEMOTRON },
    GgufArchitecture {
        name: "phi3",
        own_keys: &[&[WINDOW, "rope.dimension_count", "rope.scaling.attn_factor"]],
        fields: phi3,
        ..USUAL
    },
    GgufArchitecture { name: "qwen2", fields: |_| Ok(json!({"model_type": "qwen2"})), ..USUAL },
    GgufArchitecture { name: "qwen3", fields: |_| Ok(json!({"model_type": "qwen3"})), ..USUAL },
    GgufArchitecture { name: "qwen35", fields: |keys| hybrid(keys, "qwen3_5_text"), ..HYBRID },
    GgufArchitecture { name: "qwen35moe", fields: |keys| hybrid(keys, "qwen3_5_moe_text"), ..HYBRID },
    GgufArchitecture { name: "qwen3next", fields: |keys| hybrid(keys, "qwen3_next"), ..HYBRID },
    GgufArchitecture { name: "qwen3moe", fields: qwen3_moe, ..USUAL },
    // Their vision towers are in files of their own, and for text they are Qwen3.
    GgufArchitecture {
        name: "qwen3vl",
        own_keys: &[&[ROPE_SECTIONS]],
        fields: |_| Ok(json!({"model_type": "qwen3"})),
        ..USUAL
    },
    GgufArchitecture { name: "qwen3vlmoe", own_keys: &[&[ROPE_SECTIONS]], fields: qwen3_moe, ..USUAL },
    // A file does not say which layers have no rope. llama.cpp takes every fourth, which is the family's default.
    GgufArchitecture {
        name: "smollm3",
        is_interleaved: true,
        fields: |_| Ok(json!({"model_type": "smollm3"})),
        ..USUAL
    },
];

fn llama(keys: &Keys) -> Result<Value> {
    let window = keys.nonzero_size(WINDOW)?;
    let has_experts = keys.nonzero_size("expert_count")?.is_some();
    let family = match window {
        _ if has_experts => "mixtral",
        Some(_) => "mistral",
        None => "llama",
    };
    Ok(json!({"model_type": family, "sliding_window": window}))
}

fn qwen3_moe(keys: &Keys) -> Result<Value> {
    let width = keys.size("expert_feed_forward_length")?;
    Ok(json!({"model_type": "qwen3_moe", "moe_intermediate_size": width, "norm_topk_prob": true}))
}

/// GLM-4.7-Flash is stored as this too.
fn deepseek2(keys: &Keys) -> Result<Value> {
    // The oldest files have a head's sizes under the usual keys. In others, those are the latent vector's.
    let of_head = |key: &str| keys.nonzero_size(&format!("{key}_mla"))?.map_or_else(|| keys.size(key), Ok);
    let rotated = keys.size("rope.dimension_count")?;
    let mut rope = keys.rope_scaling()?;
    if let Some(tenth) = keys.nonzero("rope.scaling.yarn_log_multiplier")?.filter(|_| rope["rope_type"] == "yarn") {
        // llama.cpp takes the two to be equal. The rounding undoes that to f32.
        let mscale = (tenth * 1e6).round() / 1e5;
        (rope["mscale"], rope["mscale_all_dim"]) = (mscale.into(), mscale.into());
    }
    let fields = json!({
        "model_type": "deepseek_v3",
        "q_lora_rank": keys.nonzero_size("attention.q_lora_rank")?,
        "kv_lora_rank": keys.size("attention.kv_lora_rank")?,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": of_head("attention.key_length")?.saturating_sub(rotated),
        "v_head_dim": of_head("attention.value_length")?,
        "rope_scaling": rope,
    });
    with_sigmoid(keys, fields)
}

fn gpt_oss(keys: &Keys) -> Result<Value> {
    // Its YaRN is not truncated, which most files do not say.
    let mut rope = keys.rope_scaling()?;
    rope["truncate"] = keys.flag("rope.scaling.yarn_truncate")?.into();
    Ok(json!({"model_type": "gpt_oss", "sliding_window": keys.size(WINDOW)?, "rope_scaling": rope}))
}

fn granite(keys: &Keys) -> Result<Value> {
    // In these architectures it switches the rope on.
    keys.only("rope.scaling.finetuned", &[1.0])?;
    let family = if keys.nonzero_size("expert_count")?.is_some() { "granitemoe" } else { "granite" };
    granite_factors(keys, json!({"model_type": family}))
}

/// LongRoPE's factors are tensors, which are applied once the file is open.
fn phi3(keys: &Keys) -> Result<Value> {
    let (window, share) = (keys.nonzero_size(WINDOW)?, rotated_share(keys)?);
    Ok(json!({"model_type": "phi3", "sliding_window": window, "partial_rotary_factor": share}))
}

fn rotated_share(keys: &Keys) -> Result<f64> {
    let head_dim = keys.head_dim()?;
    let rotated = keys.optional_size("rope.dimension_count")?.unwrap_or(head_dim);
    ensure!(rotated <= head_dim, "{} is {rotated}, but a head has {head_dim}", keys.name("rope.dimension_count"));
    // The count is this share of a head, rounded down, so the share must not fall just short.
    Ok(((rotated as f64 + 0.5) / head_dim as f64).min(1.0))
}

/// A DeltaNet's sizes are under the keys that llama.cpp has for Mamba's.
fn hybrid(keys: &Keys, family: &str) -> Result<Value> {
    let value_heads = keys.size("ssm.time_step_rank")?;
    let kind = |&is_recurrent: &f64| if is_recurrent == 0.0 { "full_attention" } else { "linear_attention" };
    let layer_types: Option<Vec<_>> = keys.list(RECURRENT_LAYERS).map(|list| list.iter().map(kind).collect());
    Ok(json!({
        "model_type": family,
        "partial_rotary_factor": rotated_share(keys)?,
        "full_attention_interval": keys.optional_size("full_attention_interval")?.unwrap_or(4),
        "layer_types": layer_types,
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel")?,
        "linear_num_key_heads": keys.size("ssm.group_count")?,
        "linear_key_head_dim": keys.size("ssm.state_size")?,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.size("ssm.inner_size")? / value_heads,
        "moe_intermediate_size": keys.nonzero_size("expert_feed_forward_length")?,
        "shared_expert_intermediate_size": keys.nonzero_size("expert_shared_feed_forward_length")?,
    }))
}

fn gemma3(keys: &Keys) -> Result<Value> {
    // A file does not hold the scale of the scores. llama.cpp knows the one size whose scale is unusual by its depth.
    const LAYERS_OF_27B: usize = 62;
    let scalar = match keys.size("block_count")? {
        LAYERS_OF_27B => keys.size("embedding_length")? / keys.size("attention.head_count")?,
        _ => keys.head_dim()?,
    };
    let kind = |&slides: &f64| if slides == 0.0 { "full_attention" } else { "sliding_attention" };
    let layer_types: Option<Vec<_>> = keys.list(WINDOW_PATTERN).map(|list| list.iter().map(kind).collect());
    Ok(json!({
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": scalar,
        "sliding_window": keys.nonzero_size(WINDOW)?,
        "sliding_window_pattern": keys.optional_size(WINDOW_PATTERN)?.unwrap_or(6),
        "layer_types": layer_types,
        "rope_local_base_freq": keys.nonzero("rope.freq_base_swa")?.unwrap_or(1e4),
        "final_logit_softcapping": keys.nonzero("final_logit_softcapping")?,
    }))
}

/// The usual keys are those of its full layers. Which of their pairs turn is in the tensor of the rope's factors.
fn gemma4(keys: &Keys) -> Result<Value> {
    let pattern = keys.list(WINDOW_PATTERN).with_context(|| format!("{} must be a list", keys.name(WINDOW_PATTERN)))?;
    let [full, sliding] = [0.0, 1.0].map(|kind| pattern.iter().position(|&slides| slides == kind).unwrap_or(0));
    let kind = |&slides: &f64| if slides == 0.0 { "full_attention" } else { "sliding_attention" };
    let head_dim = keys.size("attention.key_length_swa")?;
    keys.only("attention.value_length_swa", &[head_dim as f64])?;
    keys.only("rope.dimension_count_swa", &[head_dim as f64])?;
    let width = keys.of_layer(MLP_WIDTH, 0)?;
    Ok(json!({
        "model_type": "gemma4_text",
        "layer_types": Vec::from_iter(pattern.iter().map(kind)),
        "sliding_window": keys.size(WINDOW)?,
        "head_dim": head_dim,
        "num_key_value_heads": keys.of_layer(KV_HEADS, sliding)?,
        "per_layer_config": {full.to_string(): {"head_dim": keys.head_dim()?, "num_key_value_heads": keys.of_layer(KV_HEADS, full)?}},
        "attention_k_eq_v": !(keys.has_tensor)(&format!("blk.{full}.attn_v.weight")),
        "rope_parameters": {"sliding_attention": {"rope_theta": keys.nonzero("rope.freq_base_swa")?.unwrap_or(1e4)}},
        "num_kv_shared_layers": keys.nonzero_size("attention.shared_kv_layers")?,
        "intermediate_size": width,
        "use_double_wide_mlp": keys.of_layer(MLP_WIDTH, pattern.len() - 1)? != width,
        "hidden_size_per_layer_input": keys.nonzero_size("embedding_length_per_layer_input")?,
        "vocab_size_per_layer_input": keys.vocab()?,
        "enable_moe_block": keys.nonzero_size("expert_count")?.is_some(),
        "top_k_experts": keys.nonzero_size("expert_used_count")?,
        "moe_intermediate_size": keys.nonzero_size("expert_feed_forward_length")?,
        "final_logit_softcapping": keys.nonzero("final_logit_softcapping")?,
    }))
}
