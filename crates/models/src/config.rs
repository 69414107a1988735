//! The part of `config.json` that every family shares.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokmill_program::{Attention, Rope};

use crate::families::{self, Family, idefics3, whisper};
use crate::json::Json;
use crate::{folder, fp8, rope};

/// Far above any model's. It bounds the rope table, which is built before a tensor can contradict the config.
const MAX_HEAD_DIM: usize = 4096;

const HEAD: &str = "lm_head.weight";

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
        "rope_traditional": false,
        "routed_scaling_factor": 1,
        "scale_depth": null,
        "scale_emb": 1,
        "scoring_func": "softmax",
        "use_bidirectional_attention": false,
    })
}

pub struct Config {
    pub family: &'static Family,
    /// The whole file, for the fields that a family has of its own.
    pub json: Json,
    /// What the names of the decoder's tensors start with.
    pub root: &'static str,
    /// The name of the head's tensor.
    pub head: &'static str,
    /// What the names of its encoder's tensors start with, if it has one.
    pub encoder: &'static [&'static str],
    pub vocab: usize,
    pub hidden: usize,
    pub layers: usize,
    pub context: usize,
    pub eps: f32,
    /// `tie_word_embeddings`.
    pub tied: bool,
    /// With the usual scale, and no window.
    pub attention: Attention,
    pub rope: Arc<Rope>,
    /// The rows and columns that share one FP8 scale, in a checkpoint that has block scales.
    pub fp8_block: Option<[usize; 2]>,
}

impl Config {
    /// Refuses whatever tokmill cannot run faithfully. It needs no weights, so it can precede their download.
    pub fn read(folder: &Path) -> Result<Self> {
        folder::refuse_adapters(&folder::list(folder)?)?;
        Self::new(Json::read(&folder.join("config.json"))?)
    }

    pub fn new(json: Json) -> Result<Self> {
        // It names other files to read in place of the usual ones.
        json.expect("transformers_weights", ())?;
        let (mut json, root, head, encoder): (_, _, _, &[_]) = match json.get::<String>("model_type")?.as_deref() {
            Some(idefics3::TYPE) => (idefics3::text_config(&json)?, "model.text_model.", HEAD, &idefics3::ENCODER),
            Some(whisper::TYPE) => {
                (whisper::decoder_config(json)?, "model.decoder.", "proj_out.weight", &[whisper::ENCODER])
            }
            _ => (json, "model.", HEAD, &[]),
        };
        let family = families::find(&json)?;
        family.defaults.iter().for_each(|&(key, value)| json.set_default(key, value));
        let mut neutral = neutral_keys();
        family.defaults.iter().for_each(|(key, _)| _ = neutral.as_object_mut().and_then(|keys| keys.remove(*key)));
        let foreign = json.departures(&neutral);
        ensure!(foreign.is_empty(), "{}, which this family does not support", foreign.join(", and "));

        let activation = json.get("hidden_act")?.unwrap_or(String::from("silu"));
        ensure!(
            ["silu", "swish"].contains(&activation.as_str()),
            "{} is `{activation}`, but the only supported activation is silu",
            json.name("hidden_act")
        );
        let hidden = json.size("hidden_size")?;
        let attention = attention(&json, hidden)?;
        let (rope, context) = rope::read(&json, attention.head_dim)?;
        Ok(Self {
            family,
            root,
            head,
            encoder,
            vocab: json.size("vocab_size")?,
            hidden,
            layers: json.size("num_hidden_layers")?,
            context,
            eps: json.positive("rms_norm_eps")? as f32,
            tied: json.flag("tie_word_embeddings")?,
            attention,
            rope: Arc::new(rope),
            fp8_block: fp8::read_scheme(&json)?,
            json,
        })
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
