//! How the tensors of a checkpoint are joined into the matrix of one matmul.

use std::ops::Range;

use tokmill_program::Weight;

use crate::abi::LINE;

/// Widths of activations are padded to a whole plane of bf16.
pub const PLANE_CHANNELS: usize = LINE as usize / 2;

/// The operands of a `Linear` op.
#[derive(Clone, Copy)]
pub struct Linear<'p> {
    pub weight: &'p Weight,
    pub bias: Option<&'p Weight>,
}

impl<'p> Linear<'p> {
    pub fn unbiased(weight: &'p Weight) -> Self {
        Self { weight, bias: None }
    }
}

/// What a matmul that stores bf16 multiplies by. Without a gate, it is a plain `Linear`.
#[derive(Clone, Copy)]
pub struct GateAndUp<'p> {
    pub gate: Option<Linear<'p>>,
    pub up: Linear<'p>,
}

impl<'p> GateAndUp<'p> {
    pub fn ungated(up: Linear<'p>) -> Self {
        Self { gate: None, up }
    }

    /// Whether they can be one matrix.
    pub fn pack_alike(&self) -> bool {
        self.gate.is_none_or(|gate| pack_alike(gate.weight, self.up.weight))
    }

    pub fn parts(&self) -> Parts<'p> {
        let in_turns = |gate| vec![(gate, Placement::InTurns(0)), (self.up, Placement::InTurns(1))];
        self.gate.map_or_else(|| alone(self.up), in_turns)
    }
}

/// Where a tensor's rows go among a matrix's channels.
#[derive(Clone, Copy)]
pub enum Placement {
    /// Together, from this channel on.
    From(usize),
    /// First (0) or second (1) in turns with another tensor, so that one thread has a gate and its up.
    InTurns(usize),
}

impl Placement {
    /// A `turn` is the rows that one tensor has at a time, which depends on the kernel.
    pub fn channel(self, row: usize, turn: usize) -> usize {
        match self {
            Self::From(first) => first + row,
            Self::InTurns(place) => (row / turn * 2 + place) * turn + row % turn,
        }
    }

    /// Which of a tensor's `count` rows lie among some whole planes of channels.
    pub fn rows(self, channels: Range<usize>, count: usize) -> Range<usize> {
        let [start, end] = [channels.start, channels.end].map(|channel| match self {
            Self::From(first) => channel.saturating_sub(first).min(count),
            Self::InTurns(_) => (channel / 2).min(count),
        });
        start..end
    }

    /// The channels of a matrix whose last tensor has this place and `count` rows. Whatever its matmul writes is whole
    /// planes, so the next matmul never reads stale padding.
    pub fn end(self, count: usize) -> usize {
        match self {
            Self::From(first) => first + count.next_multiple_of(PLANE_CHANNELS),
            Self::InTurns(_) => 2 * count.next_multiple_of(PLANE_CHANNELS),
        }
    }
}

/// The tensors of one matrix, or of one expert's copy of it.
pub type Parts<'p> = Vec<(Linear<'p>, Placement)>;

pub fn alone(linear: Linear<'_>) -> Parts<'_> {
    vec![(linear, Placement::From(0))]
}

/// One after another, each from the start of a plane.
pub fn stacked<'p>(linears: impl IntoIterator<Item = Linear<'p>>) -> Parts<'p> {
    let mut parts = Parts::new();
    let mut first_channel = 0;
    for linear in linears {
        let placement = Placement::From(first_channel);
        parts.push((linear, placement));
        first_channel = placement.end(linear.weight.rows);
    }
    parts
}

/// Whether two tensors can be parts of one matrix and keep their codes: they need one scheme, and one order of inputs.
pub fn pack_alike(a: &Weight, b: &Weight) -> bool {
    a.format.scheme() == b.format.scheme() && a.format.order() == b.format.order()
}
