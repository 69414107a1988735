//! A decoder's self-attention.

use anyhow::Result;
use tokmill_program::{Activation, Attention, Kv, Op, Value};

use super::builder::Builder;
use crate::config::Config;

#[derive(Clone, Copy)]
pub struct SelfAttention {
    pub shape: Attention,
    /// What its tensors' names start with, what its last projection is called, and how the names of head norms end.
    pub prefix: &'static str,
    pub output: &'static str,
    pub norm: &'static str,
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Norm each head of q and k before the rope.
    pub qk_norm: bool,
    pub has_rope: bool,
    /// One tensor without a bias, `qkv_proj`, holds the rows of q, k and v.
    pub is_fused: bool,
    /// `q_proj` gives each head a query and then a gate, whose sigmoid multiplies the head's result.
    pub is_gated: bool,
    pub has_sinks: bool,
}

impl SelfAttention {
    pub fn plain(config: &Config) -> Self {
        let shape = config.attention;
        Self {
            shape,
            prefix: "self_attn",
            output: "o_proj",
            norm: "norm",
            qkv_bias: false,
            output_bias: false,
            qk_norm: false,
            has_rope: true,
            is_fused: false,
            is_gated: false,
            has_sinks: false,
        }
    }

    /// With biases on all four projections if the config sets `attention_bias`.
    pub fn with_optional_bias(config: &Config) -> Result<Self> {
        let bias = config.json.flag("attention_bias")?;
        Ok(Self { qkv_bias: bias, output_bias: bias, ..Self::plain(config) })
    }

    pub fn window(self, window: Option<usize>) -> Self {
        Self { shape: Attention { window, ..self.shape }, ..self }
    }

    pub fn emit(self, b: &mut Builder, x: Value) -> Result<Value> {
        let config = b.config;
        let Attention { head_dim, window, .. } = self.shape;
        let ([mut q, mut k, v], gate) = self.project(b, x)?;
        if self.qk_norm {
            q = b.norm(q, &self.name(&format!("q_{}", self.norm)), head_dim)?;
            k = b.norm(k, &self.name(&format!("k_{}", self.norm)), head_dim)?;
        }
        if self.has_rope {
            let rope = if window.is_some() { &config.sliding_rope } else { &config.rope };
            [q, k] = [q, k].map(|x| b.rope(x, rope));
        }
        // A window that holds the whole context, as Phi-4-mini's does, is full attention, and so may be sparse.
        let shape = Attention { window: window.filter(|&window| window < config.context), ..self.shape };
        let sinks = self.has_sinks.then(|| b.weight(&self.name("sinks"), &[shape.heads])).transpose()?;
        let mut mixed = b.push(Op::Attention { q, kv: Kv::Pair { k, v }, shape, sinks });
        if let Some(gate) = gate {
            let gate = b.activate(gate, Activation::Sigmoid);
            mixed = b.push(Op::Mul { a: mixed, b: gate });
        }
        b.linear(mixed, &self.name(self.output), config.hidden, self.output_bias)
    }

    fn name(self, part: &str) -> String {
        format!("{}.{part}", self.prefix)
    }

    /// q, k and v, and any gate.
    fn project(self, b: &mut Builder, x: Value) -> Result<([Value; 3], Option<Value>)> {
        let Attention { heads, kv_heads, head_dim, .. } = self.shape;
        let [q_width, kv_width] = [heads * head_dim, kv_heads * head_dim];
        if self.is_fused {
            return Ok((b.fused_linears(x, &self.name("qkv_proj"), [q_width, kv_width, kv_width])?, None));
        }
        let (q, gate) = if self.is_gated {
            let [q, gate] =
                b.grouped_linears(x, &self.name("q_proj"), self.qkv_bias, (heads, &[head_dim; 2]), [&[0], &[1]])?;
            (q, Some(gate))
        } else {
            (b.linear(x, &self.name("q_proj"), q_width, self.qkv_bias)?, None)
        };
        let k = b.linear(x, &self.name("k_proj"), kv_width, self.qkv_bias)?;
        let v = b.linear(x, &self.name("v_proj"), kv_width, self.qkv_bias)?;
        Ok(([q, k, v], gate))
    }
}
