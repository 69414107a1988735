//! DFlash: Qwen3 layers that fill in a block of masks in one pass. The keys and values of earlier positions come from the
//! target's streams. DSpark adds to each draft's logits a bias by the token before it.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::json;
use tokmill_program::{Attention, BlockShape, Drafting, Head, Op, Program, Value};

use super::kind::HeadMethod;
use super::target::TargetModel;
use crate::config::{Config, TensorNames};
use crate::files::Json;
use crate::layers::{Builder, GatedMlp, SelfAttention};
use crate::tensors::Tensors;

/// A pickle that replaces the mask's embedding.
pub const MASK_FILE: &str = "mask_embedding.pt";

pub fn read(folder: &Path, json: Json, method: HeadMethod, target: &TargetModel) -> Result<Head> {
    refuse_variants(folder, &json)?;
    let config = Config::new(json, &json!({"is_causal": false, "rope_theta": 1e6}), TensorNames::USUAL)?;
    target.check(&config)?;
    let shape = block_shape(&config, method)?;
    let tensors = Tensors::open(folder, config.quantization.as_ref())?;
    let usual = usual_layers(config.layers.min(target.config.layers), target.config.layers);
    let taps = target.taps(&config.json, usual.into_iter().map(|layer| layer + 1).collect())?;
    let builder = || {
        let mut b = Builder::new(&config, &tensors);
        b.root = "";
        b
    };

    let mut b = builder();
    let inputs: Vec<Value> = taps.iter().map(|_| b.push(Op::Input { width: target.config.hidden })).collect();
    let x = b.side_by_side(&inputs);
    let x = b.linear(x, "fc", config.hidden, false)?;
    b.norm(x, "hidden_norm", config.hidden)?;
    let projection = b.finish();

    let attention = SelfAttention { qk_norm: true, ..SelfAttention::with_optional_bias(&config)? };
    let mut b = builder();
    let x = target.embed(&mut b)?;
    let x = b.layers(x, |b, h, _| attention.emit(b, h), |b, h, _| GatedMlp::PLAIN.emit(b, h))?;
    let x = b.push(Op::Select { x });
    let x = b.norm(x, "norm", config.hidden)?;
    let vocabulary = target.logits(&mut b, x)?;
    let decoder = b.finish();

    let (context, kv) = context(builder(), attention)?;
    let logits = decoder.width(decoder.output());
    let is_biased = method == HeadMethod::DSpark && has_bias(&config.json)?;
    let bias = is_biased.then(|| markov_bias(builder(), logits)).transpose()?;
    // The scheduler measures acceptance itself, and training alone reads the others.
    tensors.check(|name| name.starts_with("confidence_head.") || name == "t2d" || name.starts_with("verifier_"))?;
    Ok(Head { taps, projection, decoder, drafting: Drafting::Block { shape, context, kv, bias }, vocabulary })
}

fn refuse_variants(folder: &Path, json: &Json) -> Result<()> {
    let usual = json!({
        "is_causal": false, "causal": false, "use_swa": false, "attention_sink_bias": false,
        "add_swa_attention_sink_bias": false, "attention_value_scale": 1, "is_neox_style": true,
        "use_aux_hidden_state": true, "markov_head_type": "vanilla", "input_embedding_scale": 1, "output_multiplier": 1,
    });
    let mut others = json.departures(&usual);
    let kinds: Vec<String> = json.get("layer_types")?.unwrap_or_default();
    let other_kind = kinds.iter().find(|kind| *kind != "full_attention");
    others.extend(other_kind.map(|kind| format!("{} has `{kind}`", json.name("layer_types"))));
    others.extend(folder.join(MASK_FILE).exists().then(|| format!("it has a {MASK_FILE}")));
    ensure!(others.is_empty(), "{}, which is not supported", others.join(", and "));
    Ok(())
}

/// Of a DSpark head.
pub fn has_bias(json: &Json) -> Result<bool> {
    Ok(json.get("markov_rank")? != Some(0))
}

/// The layers whose outputs a head of `own` layers reads, unless its config names them.
fn usual_layers(own: usize, of_target: usize) -> Vec<i64> {
    let (span, gaps) = (of_target as f64 - 4.0, own as f64 - 1.0);
    let spread = |index: usize| (1.0 + index as f64 * span / gaps).round_ties_even() as i64;
    if own == 1 { vec![of_target as i64 / 2] } else { (0..own).map(spread).collect() }
}

fn block_shape(config: &Config, method: HeadMethod) -> Result<BlockShape> {
    let Config { ref json, vocab, .. } = *config;
    let usual = method == HeadMethod::DSpark && !json.flag("dspark_bonus_anchor")?;
    let predicts_next = json.get("sample_from_anchor")?.unwrap_or(usual);
    let shape = BlockShape { mask: json.require("mask_token_id")?, size: json.size("block_size")?, predicts_next };
    let BlockShape { mask, size, .. } = shape;
    ensure!((mask as usize) < vocab, "{} is {mask}, but there are {vocab} tokens", json.name("mask_token_id"));
    ensure!(shape.most_drafts() > 0, "{} is {size}, which leaves no room for a draft", json.name("block_size"));
    Ok(shape)
}

fn context(mut b: Builder, attention: SelfAttention) -> Result<(Program, Vec<[Value; 2]>)> {
    let config = b.config;
    let Attention { kv_heads, head_dim, .. } = attention.shape;
    let state = b.push(Op::Input { width: config.hidden });
    let mut kv = Vec::new();
    b.each_layer(state, |b, state, _| {
        let k = b.linear(state, "self_attn.k_proj", kv_heads * head_dim, attention.qkv_bias)?;
        let k = b.norm(k, "self_attn.k_norm", head_dim)?;
        let k = b.rope(k, &config.rope);
        kv.push([k, b.linear(state, "self_attn.v_proj", kv_heads * head_dim, attention.qkv_bias)?]);
        Ok(state)
    })?;
    Ok((b.finish(), kv))
}

fn markov_bias(mut b: Builder, logits: usize) -> Result<Program> {
    let table = b.weight("markov_head.markov_w1.weight", &[b.config.vocab, b.config.json.size("markov_rank")?])?;
    let x = b.push(Op::Embed { table });
    let x = b.push(Op::Select { x });
    b.linear(x, "markov_head.markov_w2", logits, false)?;
    Ok(b.finish())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_layers_are_those_of_dflashs_authors() {
        assert_eq!(usual_layers(5, 36), [1, 9, 17, 25, 33]);
        assert_eq!(usual_layers(5, 30), [1, 8, 14, 20, 27]);
        assert_eq!(usual_layers(1, 36), [18]);
    }
}
