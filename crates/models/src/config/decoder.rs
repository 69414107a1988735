//! The part of `config.json` that every family shares.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use tokmill_program::{Activation, Attention, Rope};

use super::quantization::{self, Quantization};
use super::rope;
use crate::files::Json;

/// Far above any model's. It bounds the rope table, which is built before a tensor can contradict the config.
const MAX_HEAD_DIM: usize = 4096;

/// Keys that change the arithmetic in transformers or in some family, with the values at which they change nothing.
/// A family that reads one of them lists it among its defaults.
fn neutral_keys() -> Value {
    json!({
        "alibi": false,
        "attention_chunk_size": null,
        "attention_multiplier": null,
        "attn_logit_softcapping": null,
        "clip_qkv": null,
        "dim_model_base": null,
        "embedding_multiplier": 1,
        "final_logit_softcapping": null,
        "hidden_activation": "silu",
        "is_causal": true,
        "llama_4_scaling": null,
        "logit_scale": 1,
        "logits_scaling": 1,
        "no_rope_layers": [],
        "per_layer_config": {},
        "query_pre_attn_scalar": null,
        "residual_multiplier": 1,
        "rope_interleave": false,
        "rope_interleaved": false,
        "rope_local_base_freq": null,
        "rope_traditional": false,
        "routed_scaling_factor": 1,
        "scale_depth": null,
        "scale_emb": 1,
        "scoring_func": "softmax",
        "use_bidirectional_attention": false,
    })
}

/// Where a checkpoint keeps its decoder's tensors, and what else it may hold.
#[derive(Clone, Copy)]
pub struct TensorNames {
    /// What the decoder's names may start with. An error names the first.
    pub roots: &'static [&'static str],
    /// What the head may be called.
    pub heads: &'static [&'static str],
    /// What the names of its encoder start with, if that is served too.
    pub encoder: &'static [&'static str],
    /// What the names of the parts that are not served start with.
    pub unserved: &'static [&'static str],
}

impl TensorNames {
    pub const USUAL: Self =
        Self { roots: &["model.", "model.language_model."], heads: &["lm_head.weight"], encoder: &[], unserved: &[] };

    pub fn is_of_encoder(&self, name: &str) -> bool {
        self.encoder.iter().any(|start| name.starts_with(start))
    }

    pub fn is_outside_decoder(&self, name: &str) -> bool {
        self.encoder.iter().chain(self.unserved).any(|start| name.starts_with(start))
    }
}

pub struct Config {
    /// The whole file, for the fields that a family has of its own.
    pub json: Json,
    pub tensors: TensorNames,
    pub vocab: usize,
    pub hidden: usize,
    pub layers: usize,
    pub context: usize,
    pub eps: f32,
    /// `tie_word_embeddings`.
    pub tied: bool,
    /// Of an MLP's gate.
    pub activation: Activation,
    /// With the usual scale, and no window.
    pub attention: Attention,
    /// Of the layers without a window.
    pub rope: Arc<Rope>,
    pub sliding_rope: Arc<Rope>,
    /// How many of the first layers are followed by a further part of a picture's embedding.
    pub deepstack_layers: usize,
    pub quantization: Option<Quantization>,
}

impl Config {
    /// `defaults` is the family's object of them.
    pub fn new(json: Json, defaults: &Value, tensors: TensorNames) -> Result<Self> {
        let json = json.with_defaults(defaults);
        let mut neutral = neutral_keys();
        for (key, _) in defaults.as_object().into_iter().flatten() {
            neutral.as_object_mut().and_then(|keys| keys.remove(key));
        }
        let foreign = json.departures(&neutral);
        ensure!(foreign.is_empty(), "{}, which this family does not support", foreign.join(", and "));
        let is_own = |key: &str| defaults.get(key).is_some();

        let hidden = json.size("hidden_size")?;
        let attention = attention(&json, hidden)?;
        let ropes = rope::read(&json, attention.head_dim)?;
        for rope in [&ropes.full, &ropes.sliding] {
            let (key, share) = ("partial_rotary_factor", (2 * rope.frequencies.len()) as f64 / rope.head_dim as f64);
            ensure!(share == 1.0 || is_own(key), "{} is {share}, but this family rotates whole heads", json.name(key));
        }
        check_windows(&json, ropes.context, is_own)?;
        Ok(Self {
            tensors,
            vocab: json.size("vocab_size")?,
            hidden,
            layers: json.size("num_hidden_layers")?,
            context: ropes.context,
            eps: json.positive("rms_norm_eps")? as f32,
            tied: json.flag("tie_word_embeddings")?,
            activation: activation(
                &json,
                if is_own("hidden_activation") { "hidden_activation" } else { "hidden_act" },
            )?,
            attention,
            rope: Arc::new(ropes.full),
            sliding_rope: Arc::new(ropes.sliding),
            deepstack_layers: if is_own("deepstack_layers") { json.require("deepstack_layers")? } else { 0 },
            quantization: quantization::read(&json)?,
            json,
        })
    }
}

/// transformers' cache obeys these two keys in any family, even in one whose layers do not, so there their meaning is open.
fn check_windows(json: &Json, context: usize, is_own: impl Fn(&str) -> bool) -> Result<()> {
    let remedy = "which this family does not support; remove that key if all layers attend alike";
    if !is_own("sliding_window") && json.get("use_sliding_window")? != Some(false) {
        let window = json.get::<i64>("sliding_window")?.unwrap_or(0);
        ensure!(!(1..context as i64).contains(&window), "{} is {window}, {remedy}", json.name("sliding_window"));
    }
    if !is_own("layer_types") {
        let kinds: Vec<String> = json.get("layer_types")?.unwrap_or_default();
        let is_usual = |kind: &String| ["full_attention", "sliding_attention"].contains(&kind.as_str());
        if let Some(kind) = kinds.iter().find(|&kind| !is_usual(kind) || *kind != kinds[0]) {
            bail!("{} has a layer of `{kind}` among others, {remedy}", json.name("layer_types"));
        }
    }
    Ok(())
}

fn activation(json: &Json, key: &str) -> Result<Activation> {
    match json.get::<String>(key)?.as_deref().unwrap_or("silu") {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
        other => bail!("{} is `{other}`, but the supported activations are silu and gelu_pytorch_tanh", json.name(key)),
    }
}

fn attention(json: &Json, hidden: usize) -> Result<Attention> {
    let heads = json.size("num_attention_heads")?;
    let kv_heads = json.optional_size("num_key_value_heads")?.unwrap_or(heads);
    let head_dim = json.optional_size("head_dim")?.unwrap_or(hidden / heads);
    ensure!(
        heads.is_multiple_of(kv_heads),
        "{} is {kv_heads}, which does not divide the {heads} attention heads",
        json.name("num_key_value_heads")
    );
    ensure!(
        head_dim.is_multiple_of(2) && (2..=MAX_HEAD_DIM).contains(&head_dim),
        "{} is {head_dim}, but must be an even number from 2 to {MAX_HEAD_DIM}",
        json.name("head_dim")
    );
    Ok(Attention::new(heads, kv_heads, head_dim))
}
