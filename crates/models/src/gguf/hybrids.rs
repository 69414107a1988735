//! The architectures whose list of KV heads tells which layers attend: LFM2, Granite 4 and Nemotron-H.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::fields::{granite_factors, with_sigmoid};
use super::keys::{DRAFT_LAYERS, KV_HEADS, Keys, MLP_WIDTH};

pub const LFM2_NAMES: &[(&str, &str)] = &[
    ("model.embedding_norm", "token_embd_norm"),
    ("operator_norm", "attn_norm"),
    ("conv.in_proj", "shortconv.in_proj"),
    ("conv.conv", "shortconv.conv"),
    ("conv.out_proj", "shortconv.out_proj"),
    ("self_attn.q_layernorm", "attn_q_norm"),
    ("self_attn.k_layernorm", "attn_k_norm"),
    ("self_attn.out_proj", "attn_output"),
    ("feed_forward.w1", "ffn_gate"),
    ("feed_forward.w3", "ffn_up"),
    ("feed_forward.w2", "ffn_down"),
];

pub const NEMOTRON_NAMES: &[(&str, &str)] = &[
    ("model.embeddings", "token_embd"),
    ("model.norm_f", "output_norm"),
    ("norm", "attn_norm"),
    ("mixer.in_proj", "ssm_in"),
    ("mixer.conv1d", "ssm_conv1d"),
    ("mixer.norm", "ssm_norm"),
    ("mixer.out_proj", "ssm_out"),
    ("mixer.q_proj", "attn_q"),
    ("mixer.k_proj", "attn_k"),
    ("mixer.v_proj", "attn_v"),
    ("mixer.o_proj", "attn_output"),
    ("mixer.up_proj", "ffn_up"),
    ("mixer.down_proj", "ffn_down"),
    ("mixer.shared_experts.up_proj", "ffn_up_shexp"),
    ("mixer.shared_experts.down_proj", "ffn_down_shexp"),
    ("mixer.fc1_latent_proj", "ffn_latent_down"),
    ("mixer.fc2_latent_proj", "ffn_latent_up"),
];

/// The kind of each layer, where `other` gives that of one without KV heads. And the most KV heads in any.
fn layers(keys: &Keys, other: impl Fn(usize) -> Result<&'static str>) -> Result<(Vec<&'static str>, usize)> {
    let heads = keys.list(KV_HEADS).with_context(|| format!("{} must be a list", keys.name(KV_HEADS)))?;
    let count = keys.size("block_count")?.saturating_sub(keys.nonzero_size(DRAFT_LAYERS)?.unwrap_or(0));
    let kind = |layer| if keys.of_layer(KV_HEADS, layer)? > 0 { Ok("full_attention") } else { other(layer) };
    Ok(((0..count).map(kind).collect::<Result<_>>()?, heads.iter().fold(1, |most, &heads| most.max(heads as usize))))
}

pub fn lfm2(keys: &Keys) -> Result<Value> {
    let (kinds, kv_heads) = layers(keys, |_| Ok("conv"))?;
    Ok(json!({
        "model_type": "lfm2",
        "layer_types": kinds,
        "num_key_value_heads": kv_heads,
        "norm_eps": keys.positive("attention.layer_norm_rms_epsilon")?,
        "conv_L_cache": keys.size("shortconv.l_cache")?,
        "conv_bias": (keys.has_tensor)("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": false,
    }))
}

pub fn granite(keys: &Keys) -> Result<Value> {
    let (kinds, kv_heads) = layers(keys, |_| Ok("mamba"))?;
    let (heads, has_rope) = (keys.size("ssm.time_step_rank")?, keys.get("rope.scaling.finetuned")?.unwrap_or(true));
    let fields = json!({
        "model_type": "granitemoehybrid",
        "layer_types": kinds,
        "num_key_value_heads": kv_heads,
        "position_embedding_type": if has_rope { "rope" } else { "nope" },
        "num_local_experts": keys.nonzero_size("expert_count")?,
        "shared_intermediate_size": keys.size("expert_shared_feed_forward_length")?,
        "mamba_n_heads": heads,
        "mamba_d_head": keys.size("ssm.inner_size")? / heads,
        "mamba_n_groups": keys.size("ssm.group_count")?,
        "mamba_d_state": keys.size("ssm.state_size")?,
        "mamba_d_conv": keys.size("ssm.conv_kernel")?,
        "mamba_conv_bias": (keys.has_tensor)(".ssm_conv1d.bias"),
        "mamba_proj_bias": (keys.has_tensor)(".ssm_in.bias"),
    });
    granite_factors(keys, fields)
}

pub fn nemotron(keys: &Keys) -> Result<Value> {
    let has_experts = keys.nonzero_size("expert_count")?.is_some();
    let (kinds, kv_heads) = layers(keys, |layer| {
        Ok(match keys.of_layer(MLP_WIDTH, layer)? {
            0 => "mamba",
            _ if has_experts => "moe",
            _ => "mlp",
        })
    })?;
    let first_mlp = kinds.iter().position(|&kind| kind == "mlp");
    let heads = keys.size("ssm.time_step_rank")?;
    let fields = json!({
        "model_type": "nemotron_h",
        "layers_block_type": kinds,
        "num_key_value_heads": kv_heads,
        "layer_norm_epsilon": keys.positive("attention.layer_norm_rms_epsilon")?,
        "intermediate_size": first_mlp.map(|layer| keys.of_layer(MLP_WIDTH, layer)).transpose()?,
        "moe_shared_expert_intermediate_size": keys.nonzero_size("expert_shared_feed_forward_length")?,
        "moe_latent_size": keys.nonzero_size("moe_latent_size")?,
        "mamba_num_heads": heads,
        "mamba_head_dim": keys.size("ssm.inner_size")? / heads,
        "n_groups": keys.size("ssm.group_count")?,
        "ssm_state_size": keys.size("ssm.state_size")?,
        "conv_kernel": keys.size("ssm.conv_kernel")?,
        "use_conv_bias": (keys.has_tensor)(".ssm_conv1d.bias"),
        "use_bias": (keys.has_tensor)(".ssm_in.bias"),
    });
    if has_experts { with_sigmoid(keys, fields) } else { Ok(fields) }
}
