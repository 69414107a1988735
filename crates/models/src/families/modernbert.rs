//! ModernBERT: ropes, a gated MLP, a layer norm before each branch, and a window both ways in two layers of three.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde_json::json;
use tokmill_program::{Attention, Op, Reduction, Value};

use super::family::EncoderFamily;
use crate::config::classes::Classes;
use crate::config::{self, Ropes, Windows};
use crate::files::Json;
use crate::layers::Emitter;
use crate::layers::pooling::{Channel, named_activation, two_way_attention};

pub const FAMILY: EncoderFamily = EncoderFamily {
    name: "modernbert",
    defaults: || {
        json!({
            "vocab_size": 50_368, "hidden_size": 768, "num_hidden_layers": 22, "num_attention_heads": 12,
            "intermediate_size": 1152, "hidden_activation": "gelu", "max_position_embeddings": 8192, "norm_eps": 1e-5,
            "local_attention": 128, "global_attn_every_n_layers": 3, "global_rope_theta": 160_000,
            "local_rope_theta": 10_000, "classifier_pooling": "cls", "classifier_activation": "gelu",
        })
    },
    root: "model.",
    heads: &["head.", "decoder.", "classifier."],
    padding: |_| Ok(None),
    body,
    classifier,
};

fn body(config: &Json, b: &mut Emitter, root: &str, tokens: Value) -> Result<Value> {
    let shape = two_way_attention(config)?;
    let function = named_activation(config, "hidden_activation")?;
    let [width, inner, layers] = ["hidden_size", "intermediate_size", "num_hidden_layers"].map(|key| config.size(key));
    let [width, inner, layers] = [width?, inner?, layers?];
    let [norm_bias, attention_bias, mlp_bias] =
        [config.flag("norm_bias")?, config.flag("attention_bias")?, config.flag("mlp_bias")?];
    let period = config.size("global_attn_every_n_layers")?;
    let window = config.size("local_attention")? / 2 + 1;
    let windows = Windows::of_layers(config, layers, Some(window), |layer| layer % period != 0)?;
    b.eps = config.positive("norm_eps")? as f32;

    b.scope = root.into();
    // This checks the width against a tensor, before the ropes are sized by it.
    let mut x = b.gather(tokens, Channel::Id, "embeddings.tok_embeddings", [config.size("vocab_size")?, width])?;
    let Ropes { full, sliding, .. } = ropes(config, shape.head_dim)?;
    let [full, sliding] = [full, sliding].map(Arc::new);
    x = b.layer_norm_with(x, "embeddings.norm", norm_bias)?;
    for layer in 0..layers {
        b.scope = format!("{root}layers.{layer}.");
        let window = windows.of(layer);
        let rope = if window.is_some() { &sliding } else { &full };
        let normed = if layer == 0 { x } else { b.layer_norm_with(x, "attn_norm", norm_bias)? };
        let [q, k, v] = b.grouped_linears(normed, "attn.Wqkv", attention_bias, (1, &[width; 3]), [&[0], &[1], &[2]])?;
        let [q, k] = [q, k].map(|x| b.push(Op::Rope { x, rope: rope.clone() }));
        let mixed = b.push(Op::attention([q, k, v], Attention { window, ..shape }));
        let branch = b.linear(mixed, "attn.Wo", width, attention_bias)?;
        x = b.push(Op::Add { a: x, b: branch });

        let normed = b.layer_norm_with(x, "mlp_norm", norm_bias)?;
        let [gate, up] = b.grouped_linears(normed, "mlp.Wi", mlp_bias, (1, &[inner; 2]), [&[0], &[1]])?;
        let gate = b.activate(gate, function);
        let gated = b.push(Op::Mul { a: gate, b: up });
        let branch = b.linear(gated, "mlp.Wo", width, mlp_bias)?;
        x = b.push(Op::Add { a: x, b: branch });
    }
    b.scope.clear();
    b.layer_norm_with(x, &format!("{root}final_norm"), norm_bias)
}

fn ropes(config: &Json, head_dim: usize) -> Result<Ropes> {
    config.expect("rope_scaling", ())?;
    ensure!(head_dim.is_multiple_of(2), "{} leaves heads of an odd size", config.name("num_attention_heads"));
    let mut respelled = config.clone();
    respelled.alias("global_rope_theta", "rope_theta");
    respelled.alias("local_rope_theta", "rope_local_base_freq");
    config::ropes(&respelled, head_dim, head_dim)
}

fn classifier(config: &Json, b: &mut Emitter, _: &str, x: Value) -> Result<Value> {
    let reduction = match config.require::<String>("classifier_pooling")?.as_str() {
        "cls" => Reduction::First,
        "mean" => Reduction::Mean,
        other => bail!("{} is `{other}`, but must be cls or mean", config.name("classifier_pooling")),
    };
    let x = b.pool(x, &[reduction]);
    let x = b.linear(x, "head.dense", config.size("hidden_size")?, config.flag("classifier_bias")?)?;
    let x = b.activate(x, named_activation(config, "classifier_activation")?);
    let x = b.layer_norm_with(x, "head.norm", config.flag("norm_bias")?)?;
    b.linear(x, "classifier", Classes::count(config)?, true)
}
