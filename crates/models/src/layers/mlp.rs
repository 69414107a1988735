//! A decoder's dense MLP: `down(activation(gate(x)) * up(x))`.

use anyhow::Result;
use tokmill_program::{Activation, Op, Value};

use super::builder::Builder;
use crate::config::Config;

#[derive(Clone, Copy)]
pub struct GatedMlp {
    /// What its tensors' names start with.
    pub prefix: &'static str,
    /// The config's key for its inner width.
    pub width: &'static str,
    pub bias: bool,
    /// One tensor without a bias, `gate_up_proj`, holds the rows of the gate and then those of up.
    pub is_fused: bool,
}

impl GatedMlp {
    pub const PLAIN: Self = Self { prefix: "mlp", width: "intermediate_size", bias: false, is_fused: false };

    /// With biases if the config sets `mlp_bias`.
    pub fn with_optional_bias(config: &Config) -> Result<Self> {
        Ok(Self { bias: config.json.flag("mlp_bias")?, ..Self::PLAIN })
    }

    pub fn emit(self, b: &mut Builder, x: Value) -> Result<Value> {
        let config = b.config;
        let width = config.json.size(self.width)?;
        let name = |part| format!("{}.{part}_proj", self.prefix);
        let [gate, up] = if self.is_fused {
            b.fused_linears(x, &name("gate_up"), [width; 2])?
        } else {
            [b.linear(x, &name("gate"), width, self.bias)?, b.linear(x, &name("up"), width, self.bias)?]
        };
        let gated = match config.activation {
            Activation::Silu => b.push(Op::SwiGlu { gate, up }),
            function => {
                let gate = b.activate(gate, function);
                b.push(Op::Mul { a: gate, b: up })
            }
        };
        b.linear(gated, &name("down"), config.hidden, self.bias)
    }
}
