//! What the fusion rules make of a program: nodes, each of which becomes one step.

use std::sync::Arc;

use tokmill_program::{Attention, Kv, Rope, Value, Weight};

use super::activation::OutputActivation;
use super::parts::{GateAndUp, Linear};

/// The ops that are computed together to yield a value. The other ops in it yield none.
pub enum Node<'p> {
    /// The op by itself. Row-wise ops then join chains.
    Alone,
    Embed(Lookup<'p>),
    Matmul {
        x: Value,
        epilogue: Epilogue<'p>,
    },
    Experts {
        mixture: Mixture<'p>,
        addend: Option<Addend>,
    },
    Attention(Heads<'p>),
    CausalConv {
        x: Value,
        taps: Linear<'p>,
        activation: OutputActivation,
    },
    /// A norm that the writer of `x` has folded in, perhaps of the selected tokens alone.
    FoldedNorm {
        x: Value,
        selects: bool,
    },
}

/// An `Embed` op, times a factor, plus any learned positions.
#[derive(Clone, Copy)]
pub struct Lookup<'p> {
    pub op: Value,
    pub factor: f32,
    pub positions: Option<&'p Weight>,
    /// The norm of that which the node folds in.
    pub norm: Option<Value>,
}

pub enum Epilogue<'p> {
    Bf16(GateAndUp<'p>, OutputActivation),
    /// With a factor.
    F32(Linear<'p>, f32),
    Residual(Linear<'p>, Addend),
}

/// An `Experts` op, and the shared expert that is added to it.
#[derive(Clone, Copy)]
pub struct Mixture<'p> {
    pub op: Value,
    pub shared: Option<SharedExpert<'p>>,
}

/// It runs as one more expert, to which every token goes.
#[derive(Clone, Copy)]
pub struct SharedExpert<'p> {
    pub mlp: ExpertMlp<'p>,
    /// Unless its share is 1: the router, and the logit whose sigmoid is that share. They are one matmul.
    pub routers: Option<[Linear<'p>; 2]>,
}

#[derive(Clone, Copy)]
pub struct ExpertMlp<'p> {
    pub first: GateAndUp<'p>,
    pub down: Linear<'p>,
}

/// A node's result is `to + factor * result`.
#[derive(Clone, Copy)]
pub struct Addend {
    pub to: Value,
    pub factor: f32,
    /// The norm of that sum which the node folds in.
    pub norm: Option<Value>,
}

/// Attention, with what it does to its queries, keys and values first.
pub struct Heads<'p> {
    pub shape: Attention,
    pub sinks: Option<&'p Weight>,
    /// Before any norm and rope.
    pub q: Value,
    pub kv: Kv,
    /// If each head of q and of k is joined from two values: those that come first. They alone are normed, and the others
    /// alone are rotated.
    pub leads: Option<[Value; 2]>,
    /// Of a norm of each head of q, k and v. They have one epsilon.
    pub gains: [Option<&'p Weight>; 3],
    pub eps: f32,
    pub rotation: Option<Rotation<'p>>,
    /// Those of the rotation. Even without one, they decide the order in which a key's channels are stored.
    pub pairs: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Rotation<'p> {
    Rope(&'p Arc<Rope>),
    /// By the cosines and sines of an input.
    Given(Value),
}
