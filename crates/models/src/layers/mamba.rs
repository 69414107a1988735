//! Mamba-2: linear attention with a recurrent state that only decays, after a short causal convolution.

use anyhow::{Result, ensure};
use serde_json::json;
use tokmill_program::{Activation, DeltaRule, DeltaShape, Op, Value, Weight};

use super::builder::Builder;
use crate::files::Json;
use crate::tensors::select_channels;

/// What a family calls its tensors, and its config's keys.
#[derive(Clone, Copy)]
pub struct Mamba {
    pub prefix: &'static str,
    pub heads: &'static str,
    pub head_dim: &'static str,
    /// A group's heads share their B and C, which are its key and its query, and are normed together.
    pub groups: &'static str,
    pub state_size: &'static str,
    pub taps: &'static str,
    pub conv_bias: &'static str,
    pub bias: &'static str,
}

impl Mamba {
    pub fn emit(self, b: &mut Builder, x: Value) -> Result<Value> {
        let config = b.config;
        let name = |part: &str| format!("{}.{part}", self.prefix);
        let (shape, bias) = (self.shape(&config.json)?, config.json.flag(self.bias)?);
        let (heads, groups) = (shape.value_heads, shape.key_heads);
        let [keys, values] = [shape.key_width(), shape.value_width()];
        // They are stored as z, x, B, C and dt.
        let runs = [values, values, keys, keys, heads];
        let [gate, qkv, step] = b.grouped_linears(x, &name("in_proj"), bias, (1, &runs), [&[0], &[3, 2, 1], &[4]])?;
        let qkv = self.convolve(b, qkv, shape)?;

        // llama.cpp's converter gives these a second axis, and stores -exp(A_log).
        let read = |part: &str, shape: [usize; 2], convert: fn(f32) -> f32, rows: usize| {
            let len = shape[0] * shape[1];
            let stored = if b.is_gguf() { b.flat(&name(part), &shape)? } else { b.weight(&name(part), &[len])? };
            let values = stored.values(0..stored.rows).into_iter().map(convert);
            anyhow::Ok(Weight::from_values(&stored.name, [rows, len / rows], values))
        };
        let rate = read("A_log", [heads, 1], if b.is_gguf() { |stored| -stored } else { f32::exp }, 1)?;
        let skip = read("D", [heads, 1], f32::from, 1)?;
        let gain = read("norm.weight", [groups, values / groups], f32::from, groups)?;
        let rule = DeltaRule { shape, rate, decay_bias: b.weight(&name("dt_bias"), &[heads])? };

        let mixed = b.push(Op::Mamba { qkv, step, rule, skip });
        let gated = b.push(Op::SwiGlu { gate, up: mixed });
        let normed = b.push(Op::Norm { x: gated, gain, eps: config.eps });
        b.linear(normed, &name("out_proj"), config.hidden, bias)
    }

    fn shape(self, json: &Json) -> Result<DeltaShape> {
        // transformers clamps the step in a prompt but not in a reply, so another limit has no one meaning.
        let limit = json.get::<(f64, serde_json::Value)>("time_step_limit")?;
        let is_open = limit.is_none_or(|(least, most)| least <= 0.0 && most == json!({"__float__": "Infinity"}));
        ensure!(is_open, "{} limits the step, but only 0 to Infinity is supported", json.name("time_step_limit"));
        let (groups, heads) = (json.size(self.groups)?, json.size(self.heads)?);
        ensure!(
            heads.is_multiple_of(groups),
            "{} is {groups}, which does not divide the {heads} heads",
            json.name(self.groups)
        );
        let (key_dim, value_dim) = (json.size(self.state_size)?, json.size(self.head_dim)?);
        Ok(DeltaShape { key_heads: groups, value_heads: heads, key_dim, value_dim, heads_alternate: false })
    }

    /// Its weights are put in the order of `qkv`: C, B and x.
    fn convolve(self, b: &mut Builder, qkv: Value, shape: DeltaShape) -> Result<Value> {
        let (json, name) = (&b.config.json, format!("{}.conv1d", self.prefix));
        let [keys, values] = [shape.key_width(), shape.value_width()];
        let (weight, bias) = b.causal_conv_weights(&name, 2 * keys + values, self.taps, json.flag(self.conv_bias)?)?;
        let order: Vec<_> = (values + keys..values + 2 * keys).chain(values..values + keys).chain(0..values).collect();
        let reorder = |stored: Weight| select_channels(&stored, &stored.name, &order);
        let mixed = b.push(Op::CausalConv { x: qkv, weight: reorder(weight), bias: bias.map(reorder) });
        Ok(b.activate(mixed, Activation::Silu))
    }
}
