//! From a file's keys to the `config.json` that says the same.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};
use tokmill_gguf::{Header, quote};

use super::architectures::{ARCHITECTURES, GgufArchitecture, LISTS};
use super::keys::{DRAFT_LAYERS, Keys};
use crate::families::Architecture;
use crate::files::Json;
use crate::tensors::GgufLayout;

/// Keys that would change what a model computes, with the values at which they change nothing.
const NEUTRAL: &[(&str, &[f64])] = &[
    ("attention.causal", &[1.0]),
    ("attention.clamp_kqv", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attention.output_scale", &[0.0, 1.0]),
    ("attention.scale", &[0.0]),
    ("attention.shared_kv_layers", &[0.0]),
    ("attention.sliding_window_pattern", &[]),
    ("attention.temperature_scale", &[0.0]),
    ("attn_logit_softcapping", &[0.0]),
    ("embedding_scale", &[0.0]),
    ("expert_gating_func", &[0.0, 1.0]),
    ("expert_group_count", &[0.0, 1.0]),
    ("expert_weights_norm", &[1.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("final_logit_softcapping", &[0.0]),
    ("logit_scale", &[0.0]),
    (DRAFT_LAYERS, &[0.0]),
    ("pooling_type", &[0.0]),
    ("residual_scale", &[0.0]),
    ("rope.freq_base_swa", &[0.0]),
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

/// Keys that must be the size of a head.
const HEAD_SIZES: [&str; 5] = [
    "attention.value_length",
    "attention.key_length_swa",
    "attention.value_length_swa",
    "rope.dimension_count",
    "rope.dimension_count_swa",
];

/// Refuses whatever tokmill cannot run faithfully. `has` tells whether some tensor's name ends so.
pub fn config(header: &Header, has: impl Fn(&str) -> bool) -> Result<(Architecture, GgufLayout)> {
    let architecture = architecture(header)?;
    let keys = Keys::new(header, architecture.name, &has);
    check_keys(&keys, architecture.own_keys)?;
    let vocab = keys.vocab()?;
    ensure!(vocab > 0, "tokenizer.ggml.tokens is missing, so it has no tokenizer");
    let head_dim = keys.head_dim()?;
    let experts = keys.nonzero_size("expert_count")?;
    let draft_layers = keys.nonzero_size(DRAFT_LAYERS)?;
    let layers = keys.size("block_count")?.saturating_sub(draft_layers.unwrap_or(0));
    let common = json!({
        "vocab_size": vocab,
        "hidden_size": keys.size("embedding_length")?,
        "intermediate_size": keys.nonzero_size("feed_forward_length")?,
        "num_hidden_layers": layers,
        "num_attention_heads": keys.size("attention.head_count")?,
        "num_key_value_heads": keys.optional_size("attention.head_count_kv")?,
        "head_dim": head_dim,
        "num_experts": experts,
        "num_experts_per_tok": experts.map(|_| keys.size("expert_used_count")).transpose()?,
        "max_position_embeddings": keys.size("context_length")?,
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon")?,
        "rope_theta": keys.optional_positive("rope.freq_base")?,
        "rope_scaling": keys.rope_scaling()?,
        // So a head is optional, and one that equals the embedding takes no memory.
        "tie_word_embeddings": true,
        "attention_bias": has(".attn_q.bias"),
        "use_qk_norm": has(".attn_q_norm.weight"),
        "mlp_bias": has(".ffn_up.bias"),
    });
    let mut fields: Map<String, Value> = serde_json::from_value(common)?;
    fields.append(&mut serde_json::from_value((architecture.fields)(&keys)?)?);
    let layout = GgufLayout {
        interleaved: architecture.is_interleaved.then_some(head_dim),
        renamed: architecture.renamed,
        draft_head: draft_layers.map(|_| layers),
    };
    Ok((Architecture::new(Json::new(fields))?, layout))
}

pub fn architecture(header: &Header) -> Result<&'static GgufArchitecture> {
    let kind = header.get("general.type")?.unwrap_or("model");
    ensure!(kind == "model", "its general.type is {}, so it is not a whole model", quote(kind));
    let name: &str = header.get("general.architecture")?.context("general.architecture is missing")?;
    ARCHITECTURES.iter().find(|architecture| architecture.name == name).with_context(|| {
        let names: Vec<_> = ARCHITECTURES.iter().map(|architecture| architecture.name).collect();
        format!("general.architecture is {}, but the supported ones are {}", quote(name), names.join(", "))
    })
}

/// Refuses what would change the arithmetic, but for the architecture's `own` keys.
fn check_keys(keys: &Keys, own: &[&[&str]]) -> Result<()> {
    let is_foreign = |key: &str| !own.iter().any(|own| own.contains(&key));
    if let Some(key) = keys.lists().find(|key| is_foreign(key) || !LISTS.contains(key)) {
        bail!("{} is a list, but layers that differ are not supported", keys.name(key));
    }
    NEUTRAL.iter().filter(|(key, _)| is_foreign(key)).try_for_each(|(key, values)| keys.only(key, values))?;
    let head_dim = keys.head_dim()?;
    for key in HEAD_SIZES.into_iter().filter(|key| is_foreign(key)) {
        let len = keys.optional_size(key)?.unwrap_or(head_dim);
        ensure!(len == head_dim, "{} is {len}, but must be the {head_dim} channels of a head", keys.name(key));
    }
    let key = "attention.sliding_window";
    if let Some(window) = keys.nonzero_size(key)?.filter(|_| is_foreign(key)) {
        let is_unused = window >= keys.size("context_length")?;
        ensure!(is_unused, "{} is {window}, but the file does not say which layers slide", keys.name(key));
    }
    Ok(())
}
