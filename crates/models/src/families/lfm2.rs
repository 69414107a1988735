//! LFM2: gated short convolutions, with attention in some of the layers.

use anyhow::Result;
use serde_json::json;
use tokmill_program::{Op, Value};

use super::family::Family;
use crate::config::{Config, TensorNames, layer_kinds};
use crate::files::Json;
use crate::layers::{Builder, GatedMlp, SelfAttention};

pub const FAMILY: Family = Family {
    respell,
    tensors: TensorNames { norm: "embedding_norm", ..TensorNames::USUAL },
    ..Family::new("lfm2", defaults, build)
};

const MLP: GatedMlp = GatedMlp { prefix: "feed_forward", names: ["w1", "w3", "w2"], ..GatedMlp::PLAIN };

fn defaults() -> serde_json::Value {
    json!({
        "layer_types": null, "rope_theta": 1e6, "norm_eps": 1e-5, "tie_word_embeddings": true, "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256,
    })
}

fn respell(json: &mut Json) -> Result<()> {
    json.alias("tie_embedding", "tie_word_embeddings");
    json.alias("block_ff_dim", "intermediate_size");
    json.set("rms_norm_eps", json.positive("norm_eps")?);
    if json.flag("block_auto_adjust_ff_dim")? {
        let mut width = 2 * json.size("intermediate_size")? / 3;
        if let Some(factor) = json.optional_positive("block_ffn_dim_multiplier")? {
            width = ((factor * width as f64) as u32 as usize).next_multiple_of(json.size("block_multiple_of")?);
        }
        json.set("intermediate_size", width);
    }
    Ok(())
}

fn build(config: &Config, b: &mut Builder) -> Result<Value> {
    let attention =
        SelfAttention { qk_norm: true, output: "out_proj", norm: "layernorm", ..SelfAttention::plain(config) };
    let listed: Option<Vec<usize>> = config.json.get("full_attn_idxs")?;
    let usual = |layer| listed.as_ref().is_none_or(|listed| listed.contains(&layer));
    let attends = layer_kinds(config, "layer_types", &[("conv", false), ("full_attention", true)], usual)?;
    let x = b.embed()?;
    let x = b.each_layer(x, |b, x, layer| {
        let x = b.residual(
            x,
            "operator_norm",
            |b, h| if attends(layer) { attention.emit(b, h) } else { short_conv(b, h) },
        )?;
        b.residual(x, "ffn_norm", |b, h| MLP.emit(b, h))
    })?;
    b.logits(x)
}

/// A convolution with a gate before it and one after it, and no activation.
fn short_conv(b: &mut Builder, x: Value) -> Result<Value> {
    let (hidden, has_biases) = (b.config.hidden, b.config.json.flag("conv_bias")?);
    let [before, after, x] = b.grouped_linears(x, "conv.in_proj", has_biases, (1, &[hidden; 3]), [&[0], &[1], &[2]])?;
    let x = b.push(Op::Mul { a: before, b: x });
    let (weight, bias) = b.causal_conv_weights("conv.conv", hidden, "conv_L_cache", has_biases)?;
    let x = b.push(Op::CausalConv { x, weight, bias });
    let x = b.push(Op::Mul { a: after, b: x });
    b.linear(x, "conv.out_proj", hidden, has_biases)
}
