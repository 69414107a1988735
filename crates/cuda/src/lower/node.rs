//! What the fusion rules make of a program: nodes, each of which becomes one step.

use std::sync::Arc;

use tokmill_program::{Attention, Rope, Value, Weight};

use super::parts::Linear;

/// The ops that are computed together to yield a value. The other ops in it yield none.
pub enum Node<'p> {
    /// The op by itself. Row-wise ops then join chains.
    Alone,
    Embed {
        table: &'p Weight,
        factor: f32,
        positions: Option<&'p Weight>,
        norm: Option<Value>,
    },
    Matmul {
        x: Value,
        epilogue: Epilogue<'p>,
    },
    Experts {
        mixture: Mixture<'p>,
        addend: Option<Addend>,
    },
    Attention(Heads<'p>),
    /// Perhaps with a SiLU.
    CausalConv {
        x: Value,
        weight: &'p Weight,
        activated: bool,
    },
    /// A norm that the writer of `x` has folded in, perhaps of the selected tokens alone.
    FoldedNorm {
        x: Value,
        selects: bool,
    },
}

pub enum Epilogue<'p> {
    /// With `STORE_BF16` or an activation.
    Bf16(Linear<'p>, u32),
    /// A gate and its up, with `SWIGLU` or `GEGLU`.
    Gated([Linear<'p>; 2], u32),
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
    /// Its gate, up and down projections.
    pub mlp: [&'p Weight; 3],
    /// The router, and the logit whose sigmoid is its share. They are one matmul.
    pub routers: [Linear<'p>; 2],
}

/// A node's result is `to + factor * result`.
#[derive(Clone, Copy)]
pub struct Addend {
    pub to: Value,
    pub factor: f32,
    /// The norm of that sum which the node folds in.
    pub norm: Option<Value>,
}

/// Attention, with what it does to its queries and keys first.
pub struct Heads<'p> {
    pub shape: Attention,
    /// Its q, k and v, before any norm and rope.
    pub inputs: [Value; 3],
    /// The gains of a norm of each head of q and k, and its epsilon.
    pub norms: Option<([&'p Weight; 2], f32)>,
    pub rotation: Option<Rotation<'p>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Rotation<'p> {
    Rope(&'p Arc<Rope>),
    /// By the cosines and sines of an input.
    Given(Value),
}
