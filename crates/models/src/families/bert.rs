//! BERT: learned positions and token types, and a layer norm after each residual.

use anyhow::Result;
use serde_json::json;
use tokmill_program::{Activation, Affine, Op, Reduction, Value};

use super::family::EncoderFamily;
use crate::config::classes::Classes;
use crate::files::Json;
use crate::layers::Emitter;
use crate::layers::pooling::{Channel, named_activation, two_way_attention};

pub const FAMILY: EncoderFamily = EncoderFamily {
    name: "bert",
    defaults: || {
        json!({
            "vocab_size": 30_522, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
            "intermediate_size": 3072, "hidden_act": "gelu", "max_position_embeddings": 512, "type_vocab_size": 2,
            "layer_norm_eps": 1e-12,
        })
    },
    root: "bert.",
    heads: &["pooler.", "cls.", "classifier."],
    padding: |_| Ok(None),
    body,
    classifier,
};

pub fn body(config: &Json, b: &mut Emitter, root: &str, tokens: Value) -> Result<Value> {
    config.expect("position_embedding_type", "absolute")?;
    config.expect("is_decoder", false)?;
    let shape = two_way_attention(config)?;
    let function = named_activation(config, "hidden_act")?;
    let [width, inner] = [config.size("hidden_size")?, config.size("intermediate_size")?];
    b.eps = config.positive("layer_norm_eps")? as f32;

    b.scope = format!("{root}embeddings.");
    let mut x = b.gather(tokens, Channel::Id, "word_embeddings", [config.size("vocab_size")?, width])?;
    let types = b.gather(tokens, Channel::Type, "token_type_embeddings", [config.size("type_vocab_size")?, width])?;
    x = b.push(Op::Add { a: x, b: types });
    let positions = [config.size("max_position_embeddings")?, width];
    let positions = b.gather(tokens, Channel::Position, "position_embeddings", positions)?;
    x = add_and_norm(b, x, positions, "LayerNorm")?;
    for layer in 0..config.size("num_hidden_layers")? {
        b.scope = format!("{root}encoder.layer.{layer}.");
        let [q, k, v] =
            ["query", "key", "value"].map(|part| b.linear(x, &format!("attention.self.{part}"), width, true));
        let mixed = b.push(Op::attention([q?, k?, v?], shape));
        let branch = b.linear(mixed, "attention.output.dense", width, true)?;
        x = add_and_norm(b, x, branch, "attention.output.LayerNorm")?;

        let hidden = b.linear(x, "intermediate.dense", inner, true)?;
        let hidden = b.activate(hidden, function);
        let branch = b.linear(hidden, "output.dense", width, true)?;
        x = add_and_norm(b, x, branch, "output.LayerNorm")?;
    }
    b.scope.clear();
    Ok(x)
}

fn add_and_norm(b: &mut Emitter, x: Value, branch: Value, norm: &str) -> Result<Value> {
    let x = b.push(Op::Add { a: x, b: branch });
    // Checkpoints that came from TensorFlow have its names.
    if !b.has(&format!("{norm}.gamma")) {
        return b.layer_norm(x, norm);
    }
    let [gain, bias] = ["gamma", "beta"].map(|part| b.weight(&format!("{norm}.{part}"), &[b.program.width(x)]));
    let affine = Affine { gain: gain?, bias: bias?, eps: b.eps };
    Ok(b.push(Op::LayerNorm { x, affine }))
}

fn classifier(config: &Json, b: &mut Emitter, root: &str, x: Value) -> Result<Value> {
    first_token_head(config, b, x, [&format!("{root}pooler.dense"), "classifier"])
}

/// Two linear layers on the first token, with a tanh between them.
pub fn first_token_head(config: &Json, b: &mut Emitter, x: Value, [first, second]: [&str; 2]) -> Result<Value> {
    let x = b.pool(x, &[Reduction::First]);
    let x = b.linear(x, first, config.size("hidden_size")?, true)?;
    let x = b.activate(x, Activation::Tanh);
    b.linear(x, second, Classes::count(config)?, true)
}
