//! A model as a flat list of ops over `[tokens, width]` values.

use std::ops::Index;
use std::sync::Arc;

use crate::Weight;

/// The result of an op: its index in the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(pub usize);

#[derive(Clone, Debug)]
pub enum Op {
    /// Each token's row of `table`.
    Embed {
        table: Weight,
    },
    /// RMS norm of each run of `gain.cols` channels: the whole row, or one head at a time.
    Norm {
        x: Value,
        gain: Weight,
        eps: f32,
    },
    /// `x * weight^T + bias`.
    Linear {
        x: Value,
        weight: Weight,
        bias: Option<Weight>,
    },
    /// Rotates each head by its token's position.
    Rope {
        x: Value,
        rope: Arc<Rope>,
    },
    /// Stores `k` and `v` in the row's pages, then attends causally to the row's tokens.
    Attention {
        q: Value,
        k: Value,
        v: Value,
        shape: Attention,
    },
    /// `silu(gate) * up`.
    SwiGlu {
        gate: Value,
        up: Value,
    },
    Add {
        a: Value,
        b: Value,
    },
    Scale {
        x: Value,
        factor: f32,
    },
    /// The `top_k` largest of a softmax over `logits`, as (expert, share) pairs, best first. Ties go to the lower
    /// expert. With `normalize`, the chosen shares are scaled to sum to one.
    Route {
        logits: Value,
        top_k: usize,
        normalize: bool,
    },
    /// The sum, in rank order, of each routed expert's gated MLP times its share.
    Experts {
        x: Value,
        route: Value,
        experts: Vec<Expert>,
    },
    /// Keeps the tokens whose logits the step asks for. Later ops see those tokens alone.
    Select {
        x: Value,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Multiplies `q . k` before the softmax.
    pub scale: f32,
    /// How many tokens a query sees, itself included. `None` is all before it.
    pub window: Option<usize>,
}

/// Channel `i` of a head pairs with channel `i + frequencies.len()`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians per position, for each pair.
    pub frequencies: Vec<f32>,
    /// Multiplies both cosine and sine (YaRN's attention factor).
    pub scale: f32,
}

impl Rope {
    /// The scaled cosine and sine of one pair. The angle is rounded to f32, as it was in training.
    pub fn turn(&self, position: usize, pair: usize) -> (f32, f32) {
        let (sin, cos) = (position as f32 * self.frequencies[pair]).sin_cos();
        (cos * self.scale, sin * self.scale)
    }
}

/// `down(silu(gate(x)) * up(x))`.
#[derive(Clone, Debug)]
pub struct Expert {
    pub gate: Weight,
    pub up: Weight,
    pub down: Weight,
}

impl Op {
    pub fn name(&self) -> &'static str {
        match self {
            Op::Embed { .. } => "embed",
            Op::Norm { .. } => "norm",
            Op::Linear { .. } => "linear",
            Op::Rope { .. } => "rope",
            Op::Attention { .. } => "attention",
            Op::SwiGlu { .. } => "swiglu",
            Op::Add { .. } => "add",
            Op::Scale { .. } => "scale",
            Op::Route { .. } => "route",
            Op::Experts { .. } => "experts",
            Op::Select { .. } => "select",
        }
    }

    pub fn weights(&self) -> Vec<&Weight> {
        match self {
            Op::Embed { table: weight } | Op::Norm { gain: weight, .. } => vec![weight],
            Op::Linear { weight, bias, .. } => [weight].into_iter().chain(bias).collect(),
            Op::Experts { experts, .. } => experts.iter().flat_map(|it| [&it.gate, &it.up, &it.down]).collect(),
            _ => Vec::new(),
        }
    }

    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Op::Embed { .. } => vec![],
            Op::Norm { x, .. } | Op::Linear { x, .. } | Op::Rope { x, .. } | Op::Scale { x, .. } => vec![x],
            Op::Select { x } | Op::Route { logits: x, .. } => vec![x],
            Op::SwiGlu { gate: a, up: b } | Op::Add { a, b } | Op::Experts { x: a, route: b, .. } => vec![a, b],
            Op::Attention { q, k, v, .. } => vec![q, k, v],
        }
    }
}

/// Ops in execution order. The last one yields the logits.
#[derive(Clone, Debug, Default)]
pub struct Program {
    ops: Vec<Op>,
    widths: Vec<usize>,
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
            Op::SwiGlu { gate: a, up: b } | Op::Add { a, b } => (of(a), of(a) == of(b)),
            Op::Scale { x, .. } | Op::Select { x } => (of(x), true),
            Op::Route { logits, top_k, .. } => (2 * top_k, (1..=of(logits)).contains(top_k)),
            Op::Experts { x, experts, .. } => (of(x), experts.iter().all(|e| [e.gate.cols, e.down.rows] == [of(x); 2])),
        };
        assert!(shapes_agree, "the shapes of op {} ({}) disagree", self.ops.len(), op.name());
        self.ops.push(op);
        self.widths.push(width);
        Value(self.ops.len() - 1)
    }

    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    pub fn width(&self, value: Value) -> usize {
        self.widths[value.0]
    }

    pub fn logits(&self) -> Value {
        Value(self.ops.len() - 1)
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
