//! What the ops of a mixture of experts are made of.

use crate::{Activation, Weight};

/// `down(activation(gate(x), up(x)))`.
#[derive(Clone, Debug)]
pub struct Expert {
    pub gate: Weight,
    pub up: Weight,
    pub down: Weight,
    /// None, or one for each of its [matrices](Self::matrices).
    pub biases: Vec<Weight>,
}

impl Expert {
    pub fn new(gate: Weight, up: Weight, down: Weight) -> Self {
        Self { gate, up, down, biases: Vec::new() }
    }

    /// Its gate, up and down.
    pub fn matrices(&self) -> impl Iterator<Item = &Weight> {
        [&self.gate, &self.up, &self.down].into_iter()
    }

    /// Each of those with its bias.
    pub fn linears(&self) -> impl Iterator<Item = (&Weight, Option<&Weight>)> {
        self.matrices().enumerate().map(|(index, matrix)| (matrix, self.biases.get(index)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExpertActivation {
    /// `function(gate) * up`.
    Gated(Activation),
    /// gpt-oss's: `g * sigmoid(alpha * g) * (u + 1)`, where `g` is the gate held to at most `limit`, and `u` is up held
    /// between `-limit` and `limit`.
    Clamped { alpha: f32, limit: f32 },
}

impl ExpertActivation {
    pub const SWIGLU: Self = Self::Gated(Activation::Silu);
}
