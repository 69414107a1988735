//! The rules that let one kernel compute several ops.
//!
//! A rule looks at an op and at what only that op reads. If it does not match, nothing is lost but speed: every op has
//! a kernel of its own. Rules see the program alone, never a batch, so the same ones fire in every step.

use std::mem::discriminant;

use tokmill_program::{Activation, Attention, Format, Kv, Op, Program, Value, Weight};
use tokmill_runtime::Fusion;

use super::node::{Addend, Epilogue, Heads, Mixture, Node, Rotation, SharedExpert};
use super::parts::{Linear, pack_alike};
use crate::abi::{GEGLU, GELU, GELU_TANH, STORE_BF16, SWIGLU};

/// A lane of a warp holds each of a token's experts.
pub const MOST_CHOICES: usize = 32;
/// More channels in one matmul of projections would keep many results waiting for their readers.
const MOST_STACKED: usize = 32768;

pub struct Rules<'p> {
    program: &'p Program,
    users: Vec<Vec<Value>>,
    fusion: Fusion,
}

impl<'p> Rules<'p> {
    pub fn new(program: &'p Program, fusion: Fusion) -> Self {
        Self { program, users: program.users(), fusion }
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
            Self::activated_conv,
            Self::folded,
        ];
        let mut fused = rules.iter().filter(|_| self.fusion == Fusion::On).filter_map(|rule| rule(self, value));
        fused.next().unwrap_or_else(|| self.unfused(value))
    }

    pub fn unfused(&self, value: Value) -> Node<'p> {
        match self.program[value] {
            Op::Embed { ref table } => Node::Embed { table, factor: 1.0, positions: None, norm: None },
            Op::Linear { x, ref weight, ref bias } => {
                let linear = Linear { weight, bias: bias.as_ref() };
                let epilogue =
                    if self.is_logits(value) { Epilogue::F32(linear, 1.0) } else { Epilogue::Bf16(linear, STORE_BF16) };
                Node::Matmul { x, epilogue }
            }
            Op::CausalConv { x, ref weight, .. } => Node::CausalConv { x, weight, activated: false },
            Op::Experts { .. } => Node::Experts { mixture: Mixture { op: value, shared: None }, addend: None },
            Op::Attention { q, kv: Kv::Pair { k, v }, shape, .. } => {
                Node::Attention(Heads { shape, inputs: [q, k, v], norms: None, rotation: None })
            }
            _ => Node::Alone,
        }
    }

    /// Whether a value decides a token or an expert, so that it is kept in f32 and its weights are not quantised.
    pub fn is_logits(&self, value: Value) -> bool {
        let routes = |user: &Value| match self.program[*user] {
            Op::Route { .. } => true,
            Op::Scale { .. } => self.is_logits(*user),
            _ => false,
        };
        matches!(self.program[self.program.origin(value)], Op::Select { .. }) || self.users[value.0].iter().any(routes)
    }

    /// The last rule, which looks across nodes: the plain `Linear`s of one input and format are one matmul. Returns
    /// those that go with the first of `nodes`, itself included, if there are several.
    pub fn projections(&self, nodes: &[(Value, Node<'p>)]) -> Option<Vec<(Value, Linear<'p>)>> {
        let plain = |(value, node): &(Value, Node<'p>)| match *node {
            Node::Matmul { x, epilogue: Epilogue::Bf16(linear, STORE_BF16) } => Some((x, *value, linear)),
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
        let Op::Embed { table } = &self.program[inner] else { return None };
        Some(Node::Embed { table, factor, positions, norm: self.norm_to_fold(value) })
    }

    /// `Experts`, and a shared expert.
    fn shared_expert(&self, value: Value) -> Option<Node<'p>> {
        Some(Node::Experts { mixture: self.mixture(value)?, addend: None })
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
        let (gate, up, epilogue) = match self.program[value] {
            Op::SwiGlu { gate, up } => (gate, up, SWIGLU),
            Op::Mul { a, b } => match self.program[self.private(a)?] {
                Op::Activate { x, function: Activation::Silu } => (x, b, SWIGLU),
                Op::Activate { x, function: Activation::GeluTanh } => (x, b, GEGLU),
                _ => return None,
            },
            _ => return None,
        };
        let (x, gate) = self.linear(gate)?;
        let (other, up) = self.linear(up)?;
        (x == other && pack_alike(gate.weight, up.weight))
            .then_some(Node::Matmul { x, epilogue: Epilogue::Gated([gate, up], epilogue) })
    }

    /// A `Linear` and its GELU.
    fn activated(&self, value: Value) -> Option<Node<'p>> {
        let (inner, epilogue) = match self.program[value] {
            Op::Activate { x, function: Activation::Gelu } => (x, GELU),
            Op::Activate { x, function: Activation::GeluTanh } => (x, GELU_TANH),
            _ => return None,
        };
        let (x, linear) = self.linear(inner).filter(|_| !self.is_logits(value))?;
        Some(Node::Matmul { x, epilogue: Epilogue::Bf16(linear, epilogue) })
    }

    /// A head or a router, and its `Scale`.
    fn scaled_logits(&self, value: Value) -> Option<Node<'p>> {
        let Op::Scale { x, factor } = self.program[value] else { return None };
        let (x, linear) = self.linear(x).filter(|_| self.is_logits(value))?;
        Some(Node::Matmul { x, epilogue: Epilogue::F32(linear, factor) })
    }

    /// `Attention`, and whichever of these it has: one rope on q and k, and a norm of their heads.
    fn attention(&self, value: Value) -> Option<Node<'p>> {
        let Op::Attention { mut q, kv: Kv::Pair { mut k, v }, shape, .. } = self.program[value] else { return None };
        let mut heads = Heads { shape, inputs: [q, k, v], norms: None, rotation: None };
        if let (Some((inner_q, of_q)), Some((inner_k, of_k))) = (self.rotation(q, &shape), self.rotation(k, &shape))
            && of_q == of_k
        {
            (q, k, heads.rotation) = (inner_q, inner_k, Some(of_q));
        }
        if let (Some(of_q), Some(of_k)) = (self.head_norm(q, &shape), self.head_norm(k, &shape))
            && of_q.2 == of_k.2
        {
            (q, k, heads.norms) = (of_q.0, of_k.0, Some(([of_q.1, of_k.1], of_q.2)));
        }
        heads.inputs = [q, k, v];
        Some(Node::Attention(heads))
    }

    /// A `CausalConv` and its SiLU.
    fn activated_conv(&self, value: Value) -> Option<Node<'p>> {
        let Op::Activate { x, function: Activation::Silu } = self.program[value] else { return None };
        let Op::CausalConv { x, ref weight, .. } = self.program[self.private(x)?] else { return None };
        Some(Node::CausalConv { x, weight, activated: true })
    }

    /// A `Norm` that the node of its input has taken on.
    fn folded(&self, value: Value) -> Option<Node<'p>> {
        let Op::Norm { x, .. } = self.program[value] else { return None };
        let (x, selects) = if let Op::Select { x } = self.program[x] { (x, true) } else { (x, false) };
        let norm = match self.node(x) {
            Node::Embed { norm, .. } => norm,
            Node::Experts { addend: Some(addend), .. } => addend.norm,
            Node::Matmul { epilogue: Epilogue::Residual(_, addend), .. } => addend.norm,
            _ => None,
        };
        (norm == Some(value)).then_some(Node::FoldedNorm { x, selects })
    }

    // What they look for.

    /// The value, if one op alone reads it, and once.
    fn private(&self, value: Value) -> Option<Value> {
        (self.users[value.0].len() == 1).then_some(value)
    }

    /// A private `Linear`, with its input.
    fn linear(&self, value: Value) -> Option<(Value, Linear<'p>)> {
        let Op::Linear { x, weight, bias } = &self.program[self.private(value)?] else { return None };
        Some((*x, Linear { weight, bias: bias.as_ref() }))
    }

    /// `Experts`, or their sum with a gated MLP of the same input and shape that a sigmoid scales.
    fn mixture(&self, value: Value) -> Option<Mixture<'p>> {
        let (op, scaled) = match self.program[value] {
            Op::Experts { .. } => return Some(Mixture { op: value, shared: None }),
            Op::Add { a, b } => (self.private(a)?, self.private(b)?),
            _ => return None,
        };
        let Op::Experts { x, route, ref experts, .. } = self.program[op] else { return None };
        let Op::Route { logits, top_k, .. } = self.program[self.private(route)?] else { return None };
        let Op::ScaleRows { x: result, by } = self.program[scaled] else { return None };
        let Op::Activate { x: logit, function: Activation::Sigmoid } = self.program[self.private(by)?] else {
            return None;
        };
        let (inner, down) = self.linear(result)?;
        let Op::SwiGlu { gate, up } = self.program[self.private(inner)?] else { return None };
        let of_input = |value| self.linear(value).filter(|(input, _)| *input == x).map(|(_, linear)| linear);
        let mlp = [of_input(gate)?, of_input(up)?, down];
        let routed = &experts[0];
        let is_alike = |(own, routed): (&Linear, &Weight)| {
            let [own_format, format] = [own.weight, routed].map(|it| (discriminant(&it.format), it.format.scheme()));
            own.bias.is_none() && own_format == format
        };
        let fits = mlp.iter().zip(routed.matrices()).all(is_alike)
            && mlp[0].weight.rows == routed.up.rows
            && top_k < MOST_CHOICES;
        let shared = SharedExpert { mlp: mlp.map(|it| it.weight), routers: [of_input(logits)?, of_input(logit)?] };
        fits.then_some(Mixture { op, shared: Some(shared) })
    }

    /// A private norm of each head: its input, gain and epsilon.
    fn head_norm(&self, value: Value, shape: &Attention) -> Option<(Value, &'p Weight, f32)> {
        let Op::Norm { x, gain, eps } = &self.program[self.private(value)?] else { return None };
        (gain.cols == shape.head_dim).then_some((*x, gain, *eps))
    }

    /// A private rope of each head whose cosines and sines are known as a pass starts, with its input.
    fn rotation(&self, value: Value, shape: &Attention) -> Option<(Value, Rotation<'p>)> {
        match &self.program[self.private(value)?] {
            Op::Rope { x, rope } => {
                let fits = rope.head_dim == shape.head_dim && rope.frequencies.len().is_multiple_of(4);
                (fits && self.has_tokens(value)).then_some((*x, Rotation::Rope(rope)))
            }
            &Op::Rotate { x, cos_sin } => {
                let fits = matches!(self.program[cos_sin], Op::Input { width } if width == shape.head_dim);
                fits.then_some((x, Rotation::Given(cos_sin)))
            }
            _ => None,
        }
    }

    /// An RMS norm of a value's whole rows that only matmuls read. A `Select` may stand between the two.
    fn norm_to_fold(&self, value: Value) -> Option<Value> {
        let feeds_matmuls = |norm: Value| {
            let is_matmul = |user: &Value| matches!(self.program[*user], Op::Linear { .. } | Op::Experts { .. });
            !self.is_unused(norm) && self.users[norm.0].iter().all(is_matmul)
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
            Node::Embed { .. } => Vec::new(),
            Node::Matmul { x, epilogue: Epilogue::Residual(_, addend) } => vec![addend.to, x],
            Node::Matmul { x, .. } | Node::CausalConv { x, .. } | Node::FoldedNorm { x, .. } => vec![x],
            Node::Experts { mixture: Mixture { op, shared }, addend } => {
                let Op::Experts { x, route, .. } = self.program[op] else { unreachable!("the node is of experts") };
                let logits = self.program[route].inputs().into_iter().filter(|_| shared.is_none());
                addend.map(|addend| addend.to).into_iter().chain([x]).chain(logits).collect()
            }
            Node::Attention(Heads { inputs, rotation: Some(Rotation::Given(cos_sin)), .. }) => {
                inputs.into_iter().chain([cos_sin]).collect()
            }
            Node::Attention(Heads { inputs, .. }) => inputs.into(),
        }
    }
}
