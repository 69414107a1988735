//! From a file's keys to the `config.json` that says the same.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokmill_gguf::{Header, quote};

use super::layout::Layout;
use crate::config::Config;
use crate::json::Json;

/// Keys that would change what a model computes, with the values at which they change nothing.
const NEUTRAL: &[(&str, &[f64])] = &[
    ("attention.causal", &[1.0]),
    ("attention.clamp_kqv", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attention.output_scale", &[0.0, 1.0]),
    ("attention.shared_kv_layers", &[0.0]),
    ("attention.sliding_window_pattern", &[]),
    ("attention.temperature_scale", &[0.0]),
    ("attn_logit_softcapping", &[0.0]),
    ("expert_gating_func", &[0.0, 1.0]),
    ("expert_group_count", &[0.0, 1.0]),
    ("expert_weights_norm", &[1.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("final_logit_softcapping", &[0.0]),
    ("nextn_predict_layers", &[0.0]),
    ("pooling_type", &[0.0]),
    ("rope.scaling.alpha", &[0.0]),
    ("rope.scaling.attn_factor", &[1.0]),
    // The converter writes either of two fields here, which mean different things.
    ("rope.scaling.yarn_attn_factor", &[]),
    ("rope.scaling.yarn_ext_factor", &[-1.0, 1.0]),
    ("rope.scaling.yarn_log_multiplier", &[0.0]),
    ("router_logit_softcapping", &[0.0]),
    ("swiglu_clamp_exp", &[0.0]),
    ("use_parallel_residual", &[0.0]),
];

const GRANITE_FACTORS: [(&str, &str); 4] = [
    ("attention.scale", "attention_multiplier"),
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
];

/// Refuses whatever tokmill cannot run faithfully. `has` tells whether there is a tensor of some name.
pub fn config(header: &Header, has: impl Fn(&str) -> bool) -> Result<(Config, Layout)> {
    let kind = header.get("general.type")?.unwrap_or("model");
    ensure!(kind == "model", "its general.type is {}, so it is not a whole model", quote(kind));
    let architecture: &str = header.get("general.architecture")?.context("general.architecture is missing")?;
    let keys = Json::within(&header.settings, &format!("{architecture}."));
    let experts = unless_zero(&keys, "expert_count", Json::size)?;
    let window = unless_zero(&keys, "attention.sliding_window", Json::size)?;
    let family = match architecture {
        "llama" if experts.is_some() => "mixtral",
        "llama" if window.is_some() => "mistral",
        "llama" | "qwen2" | "qwen3" | "granitemoe" => architecture,
        "qwen3moe" => "qwen3_moe",
        _ => bail!(
            "general.architecture is {}, but the supported ones are llama, qwen2, qwen3, qwen3moe and granitemoe",
            quote(architecture)
        ),
    };
    if let Some(key) = header.lists.keys().find(|key| key.starts_with(&keys.name(""))) {
        bail!("{key} is a list, but layers that differ are not supported");
    }
    NEUTRAL.iter().try_for_each(|(key, values)| only(&keys, key, values))?;

    let vocab = header.texts("tokenizer.ggml.tokens")?.len();
    ensure!(vocab > 0, "tokenizer.ggml.tokens is missing, so it has no tokenizer");
    let (hidden, heads) = (keys.size("embedding_length")?, keys.size("attention.head_count")?);
    let head_dim = keys.optional_size("attention.key_length")?.unwrap_or(hidden / heads);
    for key in ["attention.value_length", "rope.dimension_count"] {
        let len = keys.optional_size(key)?.unwrap_or(head_dim);
        ensure!(len == head_dim, "{} is {len}, but must be the {head_dim} channels of a head", keys.name(key));
    }
    let context = keys.size("context_length")?;
    let mut fields = json!({
        "model_type": family,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "num_hidden_layers": keys.size("block_count")?,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.optional_size("attention.head_count_kv")?,
        "head_dim": head_dim,
        "max_position_embeddings": context,
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon")?,
        "rope_theta": keys.optional_positive("rope.freq_base")?,
        "rope_scaling": rope_scaling(&keys)?,
        "sliding_window": window,
        // So a head is optional, and one that equals the embedding takes no memory.
        "tie_word_embeddings": true,
        "attention_bias": has("blk.0.attn_q.bias"),
        "mlp_bias": has("blk.0.ffn_up.bias"),
    });
    if let Some(window) = window.filter(|&window| architecture != "llama" && window < context) {
        bail!("{} is {window}, but the file does not say which layers slide", keys.name("attention.sliding_window"));
    }
    if family == "qwen3_moe" {
        fields["moe_intermediate_size"] = keys.size("expert_feed_forward_length")?.into();
        fields["norm_topk_prob"] = true.into();
    } else {
        fields["intermediate_size"] = keys.size("feed_forward_length")?.into();
    }
    if ["mixtral", "qwen3_moe", "granitemoe"].contains(&family) {
        fields["num_experts"] = keys.size("expert_count")?.into();
        fields["num_experts_per_tok"] = keys.size("expert_used_count")?.into();
    }
    if family == "granitemoe" {
        // In this architecture it switches the rope on.
        only(&keys, "rope.scaling.finetuned", &[1.0])?;
        fields["attention_multiplier"] = (head_dim as f64).powf(-0.5).into();
    }
    for (key, field) in GRANITE_FACTORS {
        if family != "granitemoe" {
            only(&keys, key, &[0.0])?;
        } else if let Some(factor) = unless_zero(&keys, key, Json::positive)? {
            fields[field] = factor.into();
        }
    }
    let interleaved = ["llama", "granitemoe"].contains(&architecture).then_some(head_dim);
    Ok((Config::new(Json::new(serde_json::from_value(fields)?))?, Layout { interleaved }))
}

fn rope_scaling(keys: &Json) -> Result<Value> {
    let factor = unless_zero(keys, "rope.scaling.factor", Json::positive)?;
    let factor = factor.or(unless_zero(keys, "rope.scale_linear", Json::positive)?).unwrap_or(1.0);
    let key = "rope.scaling.type";
    Ok(match keys.get::<String>(key)?.as_deref().unwrap_or("linear") {
        "none" => Value::Null,
        "linear" => json!({"rope_type": "linear", "factor": factor}),
        "yarn" => json!({
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": unless_zero(keys, "rope.scaling.original_context_length", Json::size)?,
            "beta_fast": keys.optional_positive("rope.scaling.yarn_beta_fast")?,
            "beta_slow": keys.optional_positive("rope.scaling.yarn_beta_slow")?,
            "truncate": keys.get::<bool>("rope.scaling.yarn_truncate")?,
        }),
        kind => bail!("{} is {}, but the supported kinds are none, linear and yarn", keys.name(key), quote(kind)),
    })
}

/// Writers put 0 for what a model does not have.
fn unless_zero<T>(keys: &Json, key: &str, read: fn(&Json, &str) -> Result<T>) -> Result<Option<T>> {
    keys.get::<f64>(key)?.filter(|&number| number != 0.0).map(|_| read(keys, key)).transpose()
}

/// Refuses a key that has none of these values. True counts as 1.
fn only(keys: &Json, key: &str, values: &[f64]) -> Result<()> {
    let Some(value) = keys.get::<Value>(key)? else { return Ok(()) };
    let number = value.as_f64().or(value.as_bool().map(f64::from));
    let is_neutral = number.is_some_and(|number| values.contains(&number));
    ensure!(is_neutral, "{} is {:.64}, which is not supported", keys.name(key), value.to_string());
    Ok(())
}
