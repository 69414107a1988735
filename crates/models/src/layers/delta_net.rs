//! Gated DeltaNet: linear attention with a recurrent state, after a short causal convolution.

use anyhow::{Result, ensure};
use tokmill_program::{Activation, DeltaRule, DeltaShape, Op, Value, Weight};

use super::builder::Builder;
use crate::config::Config;

/// How a checkpoint stores the four projections of the layer's input.
#[derive(Clone, Copy, PartialEq)]
pub enum Projections {
    Separate,
    /// In two tensors, `in_proj_qkvz` and `in_proj_ba`, which have all of one key head's rows before the next one's.
    ByKeyHead,
}

#[derive(Clone, Copy)]
pub struct DeltaNet {
    shape: DeltaShape,
    taps: usize,
    projections: Projections,
}

impl DeltaNet {
    pub fn new(config: &Config, projections: Projections) -> Result<Self> {
        let json = &config.json;
        let shape = DeltaShape {
            key_heads: json.size("linear_num_key_heads")?,
            value_heads: json.size("linear_num_value_heads")?,
            key_dim: json.size("linear_key_head_dim")?,
            value_dim: json.size("linear_value_head_dim")?,
            heads_alternate: false,
        };
        ensure!(
            shape.value_heads.is_multiple_of(shape.key_heads),
            "{} is {}, which does not divide the {} value heads",
            json.name("linear_num_key_heads"),
            shape.key_heads,
            shape.value_heads
        );
        let taps = json.size("linear_conv_kernel_dim")?;
        ensure!(taps > 1, "{} must be at least 2", json.name("linear_conv_kernel_dim"));
        ensure!(config.activation == Activation::Silu, "{} must be silu in this family", json.name("hidden_act"));
        Ok(Self { shape, taps, projections })
    }

    pub fn emit(self, b: &mut Builder, x: Value) -> Result<Value> {
        let earlier_targets = b.targets.len();
        let [qkv, gate, strength, decay] = self.project(b, x)?;
        let weight = b.flat("linear_attn.conv1d.weight", &[b.program.width(qkv), 1, self.taps])?;
        let qkv = b.push(Op::CausalConv { x: qkv, weight, bias: None });
        let qkv = b.activate(qkv, Activation::Silu);
        let rule = self.rule(b)?;
        let is_reordered = rule.shape.heads_alternate;
        let mixed = b.push(Op::GatedDelta { qkv, decay, strength, rule });
        // Alone among the model's norms, this one stores its gain as it is.
        let (gain, eps) = (b.weight("linear_attn.norm.weight", &[self.shape.value_dim])?, b.eps);
        let normed = b.push(Op::Norm { x: mixed, gain, eps });
        let gated = b.push(Op::SwiGlu { gate, up: normed });
        let hidden = b.config.hidden;
        let result = b.linear(gated, "linear_attn.out_proj", hidden, false)?;
        // An adapter has its heads in transformers' order, so it does not fit these.
        if is_reordered {
            b.targets.truncate(earlier_targets);
        }
        Ok(result)
    }

    /// What transformers calls qkv, z, b and a.
    fn project(self, b: &mut Builder, x: Value) -> Result<[Value; 4]> {
        let DeltaShape { key_heads, value_heads, key_dim, value_dim, .. } = self.shape;
        let per_key = value_heads / key_heads;
        let is_by_key_head = self.projections == Projections::ByKeyHead;
        // llama.cpp's converter has parted these two, in all but its oldest files.
        let [qkv, z] = if is_by_key_head && !b.has("linear_attn.in_proj_qkv.weight") {
            let runs = [key_dim, key_dim, per_key * value_dim, per_key * value_dim];
            b.grouped_linears(x, "linear_attn.in_proj_qkvz", false, (key_heads, &runs), [&[0, 1, 2], &[3]])?
        } else {
            let [keys, values] = [self.shape.key_width(), self.shape.value_width()];
            let qkv = b.linear(x, "linear_attn.in_proj_qkv", 2 * keys + values, false)?;
            [qkv, b.linear(x, "linear_attn.in_proj_z", values, false)?]
        };
        let [strength, decay] = if is_by_key_head {
            b.grouped_linears(x, "linear_attn.in_proj_ba", false, (key_heads, &[per_key; 2]), [&[0], &[1]])?
        } else {
            let strength = b.linear(x, "linear_attn.in_proj_b", value_heads, false)?;
            [strength, b.linear(x, "linear_attn.in_proj_a", value_heads, false)?]
        };
        Ok([qkv, z, strength, decay])
    }

    fn rule(self, b: &Builder) -> Result<DeltaRule> {
        let heads = self.shape.value_heads;
        let stored = b.weight("linear_attn.A_log", &[heads])?;
        // llama.cpp's converter stores -exp(A_log), and reorders the value heads where the projections are separate.
        let rates = stored.row(0).into_iter().map(|value| if b.is_gguf() { -value } else { value.exp() });
        let heads_alternate = b.is_gguf() && self.projections == Projections::Separate;
        Ok(DeltaRule {
            shape: DeltaShape { heads_alternate, ..self.shape },
            rate: Weight::from_values(&stored.name, [1, heads], rates),
            decay_bias: b.weight("linear_attn.dt_bias", &[heads])?,
        })
    }
}
