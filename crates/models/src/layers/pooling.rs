//! What pooling models share: their two inputs, their pooling, and the layers that sentence-transformers adds.
//!
//! As an encoder, such a model takes a row for each token, and a row for each vector that it is to yield. The latter is
//! the range of tokens that the vector stands for.

use anyhow::{Result, bail};
use tokmill_program::{Activation, Affine, Attention, Kv, Op, Program, Reduction, Slice, Value, Weight};

use super::emitter::Emitter;
use crate::config::modules::LayerKind;
use crate::files::Json;

/// What a token's row of the first input holds.
#[derive(Clone, Copy)]
pub enum Channel {
    Id,
    /// Which text of a pair it is part of.
    Type,
    Position,
}

pub const TOKEN_CHANNELS: usize = 3;

impl Emitter<'_> {
    /// Each token's row of a table.
    pub fn gather(&mut self, tokens: Value, channel: Channel, name: &str, shape: [usize; 2]) -> Result<Value> {
        let table = self.weight(&format!("{name}.weight"), &shape)?;
        Ok(self.push(Op::Gather { ids: tokens, channel: channel as usize, table }))
    }

    /// Adds the second input. The results of several reductions are joined.
    pub fn pool(&mut self, x: Value, reductions: &[Reduction]) -> Value {
        let ranges = self.push(Op::Input { width: 2 });
        let channels = 0..self.program.width(x);
        let pool = |&reduction| Slice { x: self.push(Op::Pool { ranges, x, reduction }), channels: channels.clone() };
        let slices: Vec<Slice> = reductions.iter().map(pool).collect();
        if let [only] = &slices[..] { only.x } else { self.push(Op::Concat { slices, heads: 1 }) }
    }

    /// One that may have no bias.
    pub fn layer_norm_with(&mut self, x: Value, name: &str, has_bias: bool) -> Result<Value> {
        if has_bias {
            return self.layer_norm(x, name);
        }
        let gain = self.weight(&format!("{name}.weight"), &[self.program.width(x)])?;
        let affine = Affine { bias: Weight::filled(gain.cols, 0.0), gain, eps: self.eps };
        Ok(self.push(Op::LayerNorm { x, affine }))
    }

    /// The tensors are those of the module's own folder.
    pub fn module(&mut self, x: Value, kind: &LayerKind) -> Result<Value> {
        let LayerKind::Dense { width, bias, activation, has_residual } = *kind else {
            return self.layer_norm(x, "norm");
        };
        let mut out = self.linear(x, "linear", width, bias)?;
        if let Some(function) = activation {
            out = self.activate(out, function);
        }
        if has_residual {
            let keeps_width = self.program.width(x) == width;
            let skip = if keeps_width { x } else { self.linear(x, "residual", width, false)? };
            out = self.push(Op::Add { a: out, b: skip });
        }
        Ok(out)
    }
}

/// An encoder's attention, by the config's width and count of heads.
pub fn two_way_attention(config: &Json) -> Result<Attention> {
    let [width, heads] = [config.size("hidden_size")?, config.size("num_attention_heads")?];
    if !width.is_multiple_of(heads) {
        bail!("{} is {heads}, which does not divide hidden_size", config.name("num_attention_heads"));
    }
    Ok(Attention { causal: false, ..Attention::new(heads, heads, width / heads) })
}

/// By transformers' name for it, under `key`.
pub fn named_activation(config: &Json, key: &str) -> Result<Activation> {
    match config.require::<String>(key)?.as_str() {
        "gelu" => Ok(Activation::Gelu),
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
        "silu" | "swish" => Ok(Activation::Silu),
        other => bail!("{} is `{other}`, but the supported activations are gelu, gelu_new and silu", config.name(key)),
    }
}

/// A decoder's ops as an encoder's, which yield a row for every token.
pub fn as_encoder(decoder: &Program, attends_both_ways: bool) -> Result<Program> {
    let mut encoder = Program::default();
    let ids = encoder.push(Op::Input { width: TOKEN_CHANNELS });
    let mut moved: Vec<Value> = Vec::new();
    for mut op in decoder.ops().iter().cloned() {
        op.inputs_mut().into_iter().for_each(|input| *input = moved[input.0]);
        if op.state_len().is_some() || matches!(op, Op::Attention { kv: Kv::Shared { .. }, .. }) {
            bail!("a model with recurrent layers, or layers that share keys, can be pooled only at its last token");
        }
        if let Op::Attention { shape, .. } = &mut op {
            shape.causal = !attends_both_ways;
            shape.bidirectional_embeddings = false;
        }
        moved.push(match op {
            Op::Embed { table } => encoder.push(Op::Gather { ids, channel: Channel::Id as usize, table }),
            Op::Select { x } | Op::AddEmbedding { x, .. } => x,
            op => encoder.push(op),
        });
    }
    Ok(encoder)
}
