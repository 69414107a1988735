//! What the ops of a mixture of experts are made of.

use serde::{Deserialize, Serialize};

use crate::{Activation, Weight};

/// `down(activation(gate(x), up(x)))`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Expert {
    /// It has one unless the activation is [`ExpertActivation::Ungated`].
    pub gate: Option<Weight>,
    pub up: Weight,
    pub down: Weight,
    /// None, or one for each of its [matrices](Self::matrices).
    pub biases: Vec<Weight>,
}

impl Expert {
    pub fn new(gate: Weight, up: Weight, down: Weight) -> Self {
        Self { gate: Some(gate), up, down, biases: Vec::new() }
    }

    /// Any gate, then up and down.
    pub fn matrices(&self) -> impl Iterator<Item = &Weight> {
        self.gate.iter().chain([&self.up, &self.down])
    }

    /// Each of those with its bias.
    pub fn linears(&self) -> impl Iterator<Item = (&Weight, Option<&Weight>)> {
        self.matrices().enumerate().map(|(index, matrix)| (matrix, self.biases.get(index)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ExpertActivation {
    /// `function(gate) * up`.
    Gated(Activation),
    /// `function(up)`.
    Ungated(Activation),
    /// gpt-oss's: `g * sigmoid(alpha * g) * (u + 1)`, where `g` is the gate held to at most `limit`, and `u` is up held
    /// between `-limit` and `limit`.
    Clamped { alpha: f32, limit: f32 },
}

impl ExpertActivation {
    pub const SWIGLU: Self = Self::Gated(Activation::Silu);

    pub fn is_gated(self) -> bool {
        !matches!(self, Self::Ungated(_))
    }
}

/// How a route differs from the best of a softmax, which is the default. The weights have a value for each expert.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Router {
    pub scoring: Scoring,
    /// Added to the scores to choose by, but not to the shares.
    pub bias: Option<Weight>,
    pub groups: Option<ExpertGroups>,
    /// Multiplies the shares, after they are normalised.
    pub scales: Option<Weight>,
}

/// From logits to scores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scoring {
    #[default]
    Softmax,
    Sigmoid,
}

/// The experts are `count` equal groups of neighbours. A token chooses within the `kept` groups whose best two biased scores
/// have the largest sums. Ties go to the lower group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpertGroups {
    pub count: usize,
    pub kept: usize,
}

impl ExpertGroups {
    /// Whether a token can choose `top_k` of so many experts in this way.
    pub fn allow(self, experts: usize, top_k: usize) -> bool {
        let size = experts / self.count;
        experts.is_multiple_of(self.count) && size >= 2 && self.kept <= self.count && top_k <= self.kept * size
    }
}

impl Router {
    /// Whether the best experts are those with the largest logits.
    pub fn ranks_by_logits(&self) -> bool {
        self.bias.is_none() && self.groups.is_none()
    }

    pub fn is_plain(&self) -> bool {
        self.scoring == Scoring::Softmax && self.ranks_by_logits() && self.scales.is_none()
    }
}
