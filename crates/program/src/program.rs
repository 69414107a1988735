//! A model as a flat list of ops.

use std::ops::Index;

use crate::{Attention, Op, PAGE_TOKENS, Value};

/// Ops in execution order. The last one yields a decoder's logits, or an encoder's result.
#[derive(Clone, Debug, Default)]
pub struct Program {
    ops: Vec<Op>,
    widths: Vec<usize>,
    origins: Vec<Value>,
}

impl Program {
    /// Appends an op. Panics if its shapes disagree: the caller has already checked the checkpoint's tensors.
    pub fn push(&mut self, op: Op) -> Value {
        let of = |value: &Value| self.width(*value);
        let (width, shapes_agree) = match &op {
            Op::Embed { table } => (table.cols, true),
            Op::Norm { x, gain, .. } => (of(x), of(x).is_multiple_of(gain.cols)),
            Op::Linear { x, weight, bias } => {
                (weight.rows, of(x) == weight.cols && bias.as_ref().is_none_or(|bias| bias.cols == weight.rows))
            }
            Op::Rope { x, rope } => (of(x), of(x).is_multiple_of(2 * rope.frequencies.len())),
            Op::Attention { q, k, v, shape } => {
                let (q_width, kv_width) = (shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim);
                let grouped = shape.heads.is_multiple_of(shape.kv_heads);
                (q_width, grouped && [of(q), of(k), of(v)] == [q_width, kv_width, kv_width])
            }
            Op::SwiGlu { gate: a, up: b } | Op::Add { a, b } | Op::Mul { x: a, by: b } | Op::Join { a, b } => {
                (of(a), of(a) == of(b))
            }
            Op::Scale { x, .. } | Op::Select { x } | Op::Activate { x, .. } => (of(x), true),
            Op::Route { logits, top_k, .. } => (2 * top_k, (1..=of(logits)).contains(top_k)),
            Op::Experts { x, experts, .. } => (of(x), experts.iter().all(|e| [e.gate.cols, e.down.rows] == [of(x); 2])),
            Op::Input { width } | Op::Source { width, .. } => (*width, true),
            Op::Positions { x, table } => (of(x), of(x) == table.cols),
            Op::LayerNorm { x, affine } => (of(x), of(x) == affine.gain.cols),
            Op::GroupNorm { x, groups, affine } => (of(x), of(x) == affine.gain.cols && of(x).is_multiple_of(*groups)),
            Op::Rotate { x, turns } => (of(x), of(x).is_multiple_of(of(turns))),
            Op::Conv { x, weight, window, .. } => (weight.rows, of(x) * window.taps() == weight.cols),
        };
        assert!(shapes_agree, "the shapes of op {} ({}) disagree", self.ops.len(), op.name());
        let value = Value(self.ops.len());
        let keeps_rows = |_: &&Value| !matches!(op, Op::Select { .. } | Op::Join { .. } | Op::Conv { .. });
        self.origins.push(op.inputs().first().filter(keeps_rows).map_or(value, |x| self.origin(*x)));
        self.ops.push(op);
        self.widths.push(width);
        value
    }

    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    pub fn width(&self, value: Value) -> usize {
        self.widths[value.0]
    }

    /// The op that decides which rows a value has.
    #[doc(hidden)]
    pub fn origin(&self, value: Value) -> Value {
        self.origins[value.0]
    }

    pub fn logits(&self) -> Value {
        Value(self.ops.len() - 1)
    }

    /// The rows of its [`Op::Source`], or 0.
    #[doc(hidden)]
    pub fn source_len(&self) -> usize {
        self.ops.iter().find_map(|op| if let Op::Source { len, .. } = op { Some(*len) } else { None }).unwrap_or(0)
    }

    /// The position in a row of its first token of text.
    #[doc(hidden)]
    pub fn text_start(&self) -> usize {
        self.source_len().next_multiple_of(PAGE_TOKENS)
    }

    /// The attention ops in order. Each has its own layer of every KV page.
    pub fn attentions(&self) -> impl Iterator<Item = Attention> {
        self.ops.iter().filter_map(|op| if let Op::Attention { shape, .. } = op { Some(*shape) } else { None })
    }
}

impl Index<Value> for Program {
    type Output = Op;

    fn index(&self, value: Value) -> &Op {
        &self.ops[value.0]
    }
}
