//! The rules that let one kernel compute several ops.
//!
//! A rule looks at an op and at what only that op reads. If it does not match, nothing is lost but speed: every op has
//! a kernel of its own. Rules see the program alone, never a batch, so the same ones fire in every step.

mod attention;
mod experts;
mod shard;

use tokmill_program::{Activation, Format, Kv, Op, Program, Value, Weight};
use tokmill_runtime::Fusion;

pub use self::experts::MOST_CHOICES;
pub use self::shard::ShardRules;
use super::activation::OutputActivation;
use super::node::{Addend, Epilogue, Heads, Lookup, Mixture, Node, Rotation};
use super::parts::{GateAndUp, Linear, pack_alike};
use super::steps::Attend;

/// More channels in one matmul of projections would keep many results waiting for their readers.
const MOST_STACKED: usize = 32768;

pub struct Rules<'p> {
    program: &'p Program,
    users: Vec<Vec<Value>>,
    fusion: Fusion,
    /// Those that a draft head may read.
    target_layers: &'p [Attend],
    /// Values that are read after the pass, and so may lie inside no node.
    pinned: Vec<Value>,
}

impl<'p> Rules<'p> {
    pub fn new(program: &'p Program, fusion: Fusion, target_layers: &'p [Attend], pinned: Vec<Value>) -> Self {
        Self { program, users: program.users(), fusion, target_layers, pinned }
    }

    pub fn users(&self, value: Value) -> &[Value] {
        &self.users[value.0]
    }

    pub fn is_unused(&self, value: Value) -> bool {
        self.users[value.0].is_empty()
    }

    /// The largest node that yields a value.
    pub fn node(&self, value: Value) -> Node<'p> {
        let rules = [
            Self::embedding,
            Self::shared_expert,
            Self::residual,
            Self::gated,
            Self::activated,
            Self::scaled_logits,
            Self::attention,
            Self::latent_attention,
            Self::shared_attention,
            Self::activated_conv,
            Self::folded,
        ];
        let mut fused = rules.iter().filter(|_| self.fusion == Fusion::On).filter_map(|rule| rule(self, value));
        fused.next().unwrap_or_else(|| self.unfused(value))
    }

    pub fn unfused(&self, value: Value) -> Node<'p> {
        match self.program[value] {
            Op::Embed { .. } => Node::Embed(Lookup { op: value, factor: 1.0, positions: None, norm: None }),
            Op::Linear { x, ref weight, ref bias } => {
                let linear = Linear { weight, bias: bias.as_ref() };
                let in_bf16 = Epilogue::Bf16(GateAndUp::ungated(linear), OutputActivation::default());
                Node::Matmul { x, epilogue: if self.is_logits(value) { Epilogue::F32(linear, 1.0) } else { in_bf16 } }
            }
            Op::CausalConv { x, ref weight, ref bias } => Node::CausalConv {
                x,
                taps: Linear { weight, bias: bias.as_ref() },
                activation: OutputActivation::default(),
            },
            Op::Experts { .. } => Node::Experts { mixture: Mixture { op: value, shared: None }, addend: None },
            Op::Attention { .. } => Node::Attention(self.bare_heads(value)),
            _ => Node::Alone,
        }
    }

    /// Whether a value decides a token, an expert or a score, so that it is kept in f32 and its weights are not quantised.
    pub fn is_logits(&self, value: Value) -> bool {
        let routes = |user: &Value| match self.program[*user] {
            Op::Route { .. } => true,
            Op::Scale { .. } => self.is_logits(*user),
            _ => false,
        };
        let is_selected = matches!(self.program[self.program.origin(value)], Op::Select { .. });
        is_selected || self.program.is_pooled(value) || self.users[value.0].iter().any(routes)
    }

    /// The last rule, which looks across nodes: the plain `Linear`s of one input and format are one matmul. Returns
    /// those that go with the first of `nodes`, itself included, if there are several.
    pub fn projections(&self, nodes: &[(Value, Node<'p>)]) -> Option<Vec<(Value, Linear<'p>)>> {
        let plain = |(value, node): &(Value, Node<'p>)| match *node {
            Node::Matmul { x, epilogue: Epilogue::Bf16(first, activation) }
                if activation == OutputActivation::default() =>
            {
                Some((x, *value, first.up))
            }
            _ => None,
        };
        let (input, _, first) = plain(&nodes[0]).filter(|_| self.fusion == Fusion::On)?;
        let is_fp8 = |weight: &Weight| matches!(weight.format, Format::Fp8(_));
        let sibling = |(x, value, linear): (Value, Value, Linear<'p>)| {
            let is_alike = || is_fp8(linear.weight) == is_fp8(first.weight) && pack_alike(linear.weight, first.weight);
            (x == input && is_alike()).then_some((value, linear))
        };
        let mut channels = 0;
        let fits = |(_, linear): &(Value, Linear)| {
            channels += linear.weight.rows;
            channels <= MOST_STACKED
        };
        let siblings: Vec<_> = nodes.iter().filter_map(plain).filter_map(sibling).take_while(fits).collect();
        (siblings.len() > 1).then_some(siblings)
    }

    // The rules.

    /// `Embed`, its `Scale` and its `Positions`.
    fn embedding(&self, value: Value) -> Option<Node<'p>> {
        let (mut inner, mut positions) = (value, None);
        if let Op::Positions { x, table } = &self.program[value] {
            (inner, positions) = (self.private(*x)?, Some(table));
        }
        let mut factor = 1.0;
        if let Op::Scale { x, factor: own } = self.program[inner] {
            (inner, factor) = (self.private(x)?, own);
        }
        let Op::Embed { .. } = self.program[inner] else { return None };
        Some(Node::Embed(Lookup { op: inner, factor, positions, norm: self.norm_to_fold(value) }))
    }

    /// An `Add` of a `Linear` or of `Experts`, and their `Scale`.
    fn residual(&self, value: Value) -> Option<Node<'p>> {
        let Op::Add { a, b } = self.program[value] else { return None };
        let onto = |to: Value, branch: Value| {
            let (branch, factor) = match self.program[self.private(branch)?] {
                Op::Scale { x, factor } => (self.private(x)?, factor),
                _ => (branch, 1.0),
            };
            let addend = Addend { to, factor, norm: self.norm_to_fold(value) };
            if let Some(mixture) = self.mixture(branch) {
                return Some(Node::Experts { mixture, addend: Some(addend) });
            }
            // This epilogue always folds a norm in, and has no registers left to finish one.
            let (x, linear) = self.linear(branch)?;
            let fits = addend.norm.is_some() && !matches!(self.program[x], Op::Norm { .. });
            fits.then_some(Node::Matmul { x, epilogue: Epilogue::Residual(linear, addend) })
        };
        onto(a, b).or_else(|| onto(b, a))
    }

    /// Two `Linear`s of one input, of which the first is activated and multiplies the second.
    fn gated(&self, value: Value) -> Option<Node<'p>> {
        let (gate, up, function) = match self.program[value] {
            Op::SwiGlu { gate, up } => (gate, up, Activation::Silu),
            Op::Mul { a, b } => match self.program[self.private(a)?] {
                Op::Activate { x, function } => (x, b, function),
                _ => return None,
            },
            _ => return None,
        };
        let (x, gate) = self.linear(gate)?;
        let (other, up) = self.linear(up)?;
        let both = GateAndUp { gate: Some(gate), up };
        let epilogue = Epilogue::Bf16(both, OutputActivation::gated(function));
        (x == other && both.pack_alike()).then_some(Node::Matmul { x, epilogue })
    }

    /// A `Linear` and the activation of an MLP without a gate. Other functions make gates, whose `Linear`s gain more
    /// from joining other projections.
    fn activated(&self, value: Value) -> Option<Node<'p>> {
        use Activation::{Gelu, GeluTanh, SquaredRelu};
        let Op::Activate { x, function: function @ (Gelu | GeluTanh | SquaredRelu) } = self.program[value] else {
            return None;
        };
        let (x, linear) = self.linear(x).filter(|_| !self.is_logits(value))?;
        Some(Node::Matmul { x, epilogue: Epilogue::Bf16(GateAndUp::ungated(linear), OutputActivation::of(function)) })
    }

    /// A head or a router, and its `Scale`.
    fn scaled_logits(&self, value: Value) -> Option<Node<'p>> {
        let Op::Scale { x, factor } = self.program[value] else { return None };
        let (x, linear) = self.linear(x).filter(|_| self.is_logits(value))?;
        Some(Node::Matmul { x, epilogue: Epilogue::F32(linear, factor) })
    }

    /// A `CausalConv` and its SiLU.
    fn activated_conv(&self, value: Value) -> Option<Node<'p>> {
        let Op::Activate { x, function: Activation::Silu } = self.program[value] else { return None };
        let Op::CausalConv { x, ref weight, ref bias } = self.program[self.private(x)?] else { return None };
        let taps = Linear { weight, bias: bias.as_ref() };
        Some(Node::CausalConv { x, taps, activation: OutputActivation::of(Activation::Silu) })
    }

    /// A `Norm` that the node of its input has taken on.
    fn folded(&self, value: Value) -> Option<Node<'p>> {
        let Op::Norm { x, .. } = self.program[value] else { return None };
        let (x, selects) = if let Op::Select { x } = self.program[x] { (x, true) } else { (x, false) };
        let norm = match self.node(x) {
            Node::Embed(lookup) => lookup.norm,
            Node::Experts { addend: Some(addend), .. } => addend.norm,
            Node::Matmul { epilogue: Epilogue::Residual(_, addend), .. } => addend.norm,
            _ => None,
        };
        (norm == Some(value)).then_some(Node::FoldedNorm { x, selects })
    }

    // What they look for.

    /// The value, if one op alone reads it, and once.
    fn private(&self, value: Value) -> Option<Value> {
        (self.users[value.0].len() == 1 && !self.pinned.contains(&value)).then_some(value)
    }

    /// A private `Linear`, with its input.
    fn linear(&self, value: Value) -> Option<(Value, Linear<'p>)> {
        let Op::Linear { x, weight, bias } = &self.program[self.private(value)?] else { return None };
        Some((*x, Linear { weight, bias: bias.as_ref() }))
    }

    /// An RMS norm of a value's whole rows that only matmuls read. A `Select` may stand between the two.
    fn norm_to_fold(&self, value: Value) -> Option<Value> {
        let feeds_matmuls = |norm: Value| {
            let is_matmul = |user: &Value| matches!(self.program[*user], Op::Linear { .. } | Op::Experts { .. });
            !self.is_unused(norm) && !self.pinned.contains(&norm) && self.users[norm.0].iter().all(is_matmul)
        };
        let as_norm = |user: &Value| {
            let user = match self.program[*user] {
                Op::Select { .. } => self.users[self.private(*user)?.0][0],
                _ => *user,
            };
            let is_whole =
                matches!(&self.program[user], Op::Norm { gain, .. } if gain.cols == self.program.width(value));
            (is_whole && feeds_matmuls(user)).then_some(user)
        };
        // It is `embed` that clears the sums of squares.
        self.users[value.0].iter().find_map(as_norm).filter(|_| self.has_tokens(value))
    }

    fn has_tokens(&self, value: Value) -> bool {
        matches!(self.program[self.program.origin(value)], Op::Embed { .. })
    }

    /// What a value's node reads, in the order in which it is best computed.
    pub fn inputs(&self, value: Value, node: &Node) -> Vec<Value> {
        match *node {
            // A modulation's factors go first: between two ops of a chain, they would cut it in two.
            Node::Alone if matches!(self.program[value], Op::Modulate { .. }) => {
                self.program[value].inputs().into_iter().rev().collect()
            }
            Node::Alone => self.program[value].inputs(),
            Node::Embed(_) => Vec::new(),
            Node::Matmul { x, epilogue: Epilogue::Residual(_, addend) } => vec![addend.to, x],
            Node::Matmul { x, .. } | Node::CausalConv { x, .. } | Node::FoldedNorm { x, .. } => vec![x],
            Node::Experts { mixture: Mixture { op, shared }, addend } => {
                let [x, route] = self.program[op].inputs()[..] else { unreachable!("the node is of experts") };
                let logits =
                    self.program[route].inputs().into_iter().filter(|_| shared.is_none_or(|it| it.routers.is_none()));
                addend.map(|addend| addend.to).into_iter().chain([x]).chain(logits).collect()
            }
            Node::Attention(Heads { q, kv, leads, rotation, .. }) => {
                let mut inputs = match kv {
                    Kv::Pair { k, v } => vec![q, k, v],
                    Kv::Latent { k } | Kv::Shared { attention: k } => vec![q, k],
                    Kv::Target { .. } => vec![q],
                };
                inputs.extend(leads.into_iter().flatten());
                if let Some(Rotation::Given(cos_sin)) = rotation {
                    inputs.push(cos_sin);
                }
                inputs
            }
        }
    }
}
