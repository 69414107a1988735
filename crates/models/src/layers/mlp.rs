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
    /// Of its gate, up and down.
    pub names: [&'static str; 3],
    /// That of a tensor without a bias which takes the place of the first two: the rows of the gate, then those of up.
    pub fused: Option<&'static str>,
}

impl GatedMlp {
    pub const PLAIN: Self = Self {
        prefix: "mlp",
        width: "intermediate_size",
        bias: false,
        names: ["gate_proj", "up_proj", "down_proj"],
        fused: None,
    };

    /// With biases if the config sets `mlp_bias`.
    pub fn with_optional_bias(config: &Config) -> Result<Self> {
        Ok(Self { bias: config.json.flag("mlp_bias")?, ..Self::PLAIN })
    }

    pub fn emit(self, b: &mut Builder, x: Value) -> Result<Value> {
        self.emit_with_width(b, x, b.config.json.size(self.width)?)
    }

    /// For an inner width that is no one key of the config's.
    pub fn emit_with_width(self, b: &mut Builder, x: Value, width: usize) -> Result<Value> {
        let config = b.config;
        let name = |part| format!("{}.{part}", self.prefix);
        let [gate, up, down] = self.names;
        let [gate, up] = if let Some(fused) = self.fused {
            b.fused_linears(x, &name(fused), [width; 2])?
        } else {
            [b.linear(x, &name(gate), width, self.bias)?, b.linear(x, &name(up), width, self.bias)?]
        };
        let gated = match config.activation {
            Activation::Silu => b.push(Op::SwiGlu { gate, up }),
            function => {
                let gate = b.activate(gate, function);
                b.push(Op::Mul { a: gate, b: up })
            }
        };
        b.linear(gated, &name(down), config.hidden, self.bias)
    }
}
