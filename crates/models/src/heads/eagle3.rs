//! EAGLE-3: a Llama layer whose attention reads a token's embedding beside a mix of three of the target's streams.

use std::path::Path;

use anyhow::Result;
use serde_json::json;
use tokmill_program::{Drafting, Head, Op, Program, Value};

use super::target::TargetModel;
use crate::config::{Config, TensorNames, Windows};
use crate::files::Json;
use crate::layers::{Builder, GatedMlp, SelfAttention};
use crate::tensors::Tensors;

pub fn read(folder: &Path, json: Json, target: &TargetModel) -> Result<Head> {
    json.expect("use_aux_hidden_state", true)?;
    let config = Config::new(json, &json!({"sliding_window": null, "layer_types": null}), TensorNames::USUAL)?;
    target.check(&config)?;
    let count = target.config.layers as i64;
    let taps = target.taps(&config.json, vec![2, count / 2, count - 3])?;
    let tensors = Tensors::open(folder, config.quantization.as_ref())?;
    let projection = projection(&mut Builder::new(&config, &tensors), taps.len(), target.config.hidden)?;

    let mut b = Builder::new(&config, &tensors);
    let embedding = target.embed(&mut b)?;
    let x = layers(&mut b, embedding)?;
    let x = b.push(Op::Select { x });
    let normed = b.norm(x, "norm", config.hidden)?;
    let state = if config.json.flag("norm_output")? { normed } else { x };
    let vocabulary = target.logits(&mut b, normed)?;
    // Training alone reads these.
    tensors.check(|name| name == "t2d" || name.starts_with("verifier_"))?;
    Ok(Head { taps, projection, decoder: b.finish(), drafting: Drafting::Chain { state }, vocabulary })
}

fn projection(b: &mut Builder, taps: usize, width: usize) -> Result<Program> {
    let Config { ref json, hidden, .. } = *b.config;
    let inputs: Vec<Value> = (0..taps).map(|_| b.push(Op::Input { width })).collect();
    let mut x = b.side_by_side(&inputs);
    if json.flag("norm_before_fc")? {
        x = b.norm(x, "input_norm", taps * width)?;
    }
    if json.flag("fc_norm")? {
        let mut normed = Vec::new();
        for tap in 0..taps {
            let own = b.channels(x, tap * width..(tap + 1) * width);
            normed.push(b.norm(own, &format!("fc_norm.{tap}"), width)?);
        }
        x = b.side_by_side(&normed);
    }
    b.linear(x, "fc", hidden, false)?;
    Ok(std::mem::take(&mut b.program))
}

fn layers(b: &mut Builder, embedding: Value) -> Result<Value> {
    let config = b.config;
    let mlp = GatedMlp::with_optional_bias(config)?;
    let mut x = b.push(Op::Input { width: config.hidden });
    let has_middle = b.has("midlayer.hidden_norm.weight");
    // Its authors' heads have that one layer, though a config may have kept the target's count.
    let count = if has_middle && !b.has("layers.1.input_layernorm.weight") { 1 } else { config.layers };
    // Such a config may have kept the target's window too, so only `layer_types` makes a layer slide.
    let windows = Windows::of_layers(&config.json, count, config.json.optional_size("sliding_window")?, |_| false)?;
    for layer in 0..count {
        b.scope = if layer == 0 && has_middle { "midlayer.".into() } else { format!("layers.{layer}.") };
        let qk_norm = b.has("self_attn.q_norm.weight");
        let attention =
            SelfAttention { qk_norm, ..SelfAttention::with_optional_bias(config)? }.window(windows.of(layer));
        if layer == 0 {
            let embedding = b.norm(embedding, "input_layernorm", config.hidden)?;
            let state = b.norm(x, "hidden_norm", config.hidden)?;
            let both = b.side_by_side(&[embedding, state]);
            let branch = attention.emit(b, both)?;
            let stream = if config.json.flag("norm_before_residual")? { state } else { x };
            x = b.push(Op::Add { a: stream, b: branch });
        } else {
            b.pass_over("hidden_norm");
            x = b.residual(x, "input_layernorm", |b, h| attention.emit(b, h))?;
        }
        x = b.residual(x, "post_attention_layernorm", |b, h| mlp.emit(b, h))?;
    }
    b.scope.clear();
    Ok(x)
}
