//! Recognises a program as the blocks that the kernels compute, by walking back from its logits.

use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use tokmill_program::{Activation, Attention, Expert, Op, Program, Rope, Value, Weight};

use crate::abi::{GELU, GELU_TANH};

pub struct Decoder<'p> {
    pub table: &'p Weight,
    pub embed_factor: f32,
    pub positions: Option<&'p Weight>,
    pub rope: Option<&'p Arc<Rope>>,
    pub source_len: usize,
    pub blocks: Vec<Block<'p>>,
    pub norm: Norm<'p>,
    pub head: Linear<'p>,
    pub logits_factor: f32,
}

/// `stream += factor * branch(norm(stream))`.
pub struct Block<'p> {
    pub norm: Norm<'p>,
    pub branch: Branch<'p>,
    pub factor: f32,
}

pub enum Branch<'p> {
    Attention { heads: Heads<'p>, out: Linear<'p> },
    Mlp { hidden: Hidden<'p>, down: Linear<'p> },
    Experts { router: Linear<'p>, top_k: usize, normalize: bool, experts: &'p [Expert] },
}

/// Attention, with all that makes its queries, keys and values.
#[derive(Clone, Copy)]
pub struct Heads<'p> {
    pub shape: Attention,
    /// What the queries are made from, and what the keys and values are.
    pub inputs: [Value; 2],
    pub qkv: [Linear<'p>; 3],
    pub norms: Option<[Norm<'p>; 2]>,
    pub turns: Turns<'p>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Turns<'p> {
    None,
    Rope(&'p Arc<Rope>),
    Given(Value),
}

/// A product with its activation.
#[derive(Clone, Copy)]
pub enum Hidden<'p> {
    Gated([Linear<'p>; 2]),
    /// With its epilogue.
    Plain(Linear<'p>, u32),
}

#[derive(Clone, Copy)]
pub struct Norm<'p> {
    pub gain: &'p Weight,
    pub eps: f32,
}

#[derive(Clone, Copy)]
pub struct Linear<'p> {
    pub weight: &'p Weight,
    pub bias: Option<&'p Weight>,
}

#[derive(Clone, Copy)]
pub struct Walk<'p> {
    pub program: &'p Program,
}

pub fn fuse(program: &Program) -> Result<Decoder<'_>> {
    let (walk, mut rope) = (Walk { program }, None);
    let (logits, logits_factor) = walk.scaled(program.output());
    let (normed, head) = walk.linear(logits)?;
    let (selected, norm) = walk.stream_norm(normed)?;
    let Op::Select { x: mut stream } = program[selected] else { return Err(walk.unexpected(selected, "select")) };
    let mut blocks = Vec::new();
    while let Op::Add { a, b } = program[stream] {
        let (result, factor) = walk.scaled(b);
        let (normed, branch) = walk.branch(result)?;
        let (input, norm) = walk.stream_norm(normed)?;
        walk.same(stream, [a, input])?;
        if let Branch::Attention { heads: Heads { turns: Turns::Rope(own), .. }, .. } = branch {
            ensure!(*rope.get_or_insert(own) == own, walk.unexpected(result, "one rope in all layers"));
        }
        blocks.push(Block { norm, branch, factor });
        stream = a;
    }
    blocks.reverse();
    let (stream, positions) =
        if let Op::Positions { x, table } = &program[stream] { (*x, Some(table)) } else { (stream, None) };
    let (embedded, embed_factor) = walk.scaled(stream);
    let Op::Embed { table } = &program[embedded] else { return Err(walk.unexpected(embedded, "embed")) };
    ensure!(program.attentions().next().is_some(), "the cuda platform needs a model with attention");
    let source_len = program.source_len();
    Ok(Decoder { table, embed_factor, positions, rope, source_len, blocks, norm, head, logits_factor })
}

impl<'p> Walk<'p> {
    pub fn unexpected(&self, value: Value, expected: &str) -> anyhow::Error {
        let name = self.program[value].name();
        anyhow!("the cuda platform has no kernel for op {} ({name}) in this place: it expects {expected}", value.0)
    }

    /// The one input that all parts of a fused kernel read.
    pub fn same<const N: usize>(&self, user: Value, inputs: [Value; N]) -> Result<Value> {
        if inputs == [inputs[0]; N] { Ok(inputs[0]) } else { Err(self.unexpected(user, "branches of one input")) }
    }

    fn scaled(&self, value: Value) -> (Value, f32) {
        if let Op::Scale { x, factor } = self.program[value] { (x, factor) } else { (value, 1.0) }
    }

    pub fn linear(&self, value: Value) -> Result<(Value, Linear<'p>)> {
        let Op::Linear { x, weight, bias } = &self.program[value] else { return Err(self.unexpected(value, "linear")) };
        Ok((*x, Linear { weight, bias: bias.as_ref() }))
    }

    fn norm(&self, value: Value, width: usize) -> Option<(Value, Norm<'p>)> {
        let Op::Norm { x, gain, eps } = &self.program[value] else { return None };
        (gain.cols == width).then_some((*x, Norm { gain, eps: *eps }))
    }

    pub fn stream_norm(&self, value: Value) -> Result<(Value, Norm<'p>)> {
        self.norm(value, self.program.width(value)).ok_or_else(|| self.unexpected(value, "a norm of the whole row"))
    }

    /// Returns the branch's input too.
    fn branch(&self, result: Value) -> Result<(Value, Branch<'p>)> {
        if let Op::Experts { x, route, experts } = &self.program[result] {
            let Op::Route { logits, top_k, normalize } = self.program[*route] else {
                return Err(self.unexpected(*route, "route"));
            };
            let (input, router) = self.linear(logits)?;
            return Ok((self.same(result, [*x, input])?, Branch::Experts { router, top_k, normalize, experts }));
        }
        let (inner, out) = self.linear(result)?;
        if let Some((input, hidden)) = self.hidden(inner) {
            return Ok((input, Branch::Mlp { hidden, down: out }));
        }
        let heads @ Heads { inputs: [input, other], shape, turns, .. } = self.heads(inner)?;
        let is_source = matches!(self.program[other], Op::Source { width, .. } if width == self.program.width(input));
        let usable = if shape.causal {
            other == input && !matches!(turns, Turns::Given(_))
        } else {
            is_source && turns == Turns::None
        };
        ensure!(
            usable,
            self.unexpected(inner, "causal attention to the stream, or plain attention to a source as wide")
        );
        Ok((input, Branch::Attention { heads, out }))
    }

    /// Returns the product's input too.
    pub fn hidden(&self, value: Value) -> Option<(Value, Hidden<'p>)> {
        let (x, epilogue) = match self.program[value] {
            Op::SwiGlu { gate, up } => {
                let ((a, gate), (b, up)) = (self.linear(gate).ok()?, self.linear(up).ok()?);
                return (a == b).then_some((a, Hidden::Gated([gate, up])));
            }
            Op::Activate { x, function: Activation::Gelu } => (x, GELU),
            Op::Activate { x, function: Activation::GeluTanh } => (x, GELU_TANH),
            _ => return None,
        };
        self.linear(x).ok().map(|(input, linear)| (input, Hidden::Plain(linear, epilogue)))
    }

    pub fn heads(&self, value: Value) -> Result<Heads<'p>> {
        let Op::Attention { q, k, v, shape } = self.program[value] else {
            return Err(self.unexpected(value, "attention, or a product and its activation"));
        };
        let (head_dim, group) = (shape.head_dim, shape.heads / shape.kv_heads);
        ensure!(
            head_dim <= 128 && head_dim.is_multiple_of(8),
            "the model's heads have {head_dim} channels; the cuda platform takes multiples of 8 up to 128"
        );
        ensure!(group <= 128, "{group} query heads share a KV head; the cuda platform takes up to 128");
        let ((q, turns), (k, of_k)) = (self.turned(q, head_dim), self.turned(k, head_dim));
        ensure!(turns == of_k, self.unexpected(value, "the same rope on queries and keys"));
        let (q, k, norms) = match (self.norm(q, head_dim), self.norm(k, head_dim)) {
            (Some((q, of_q)), Some((k, of_k))) if of_q.eps == of_k.eps => (q, k, Some([of_q, of_k])),
            _ => (q, k, None),
        };
        let ((a, q), (b, k), (c, v)) = (self.linear(q)?, self.linear(k)?, self.linear(v)?);
        Ok(Heads { shape, inputs: [a, self.same(value, [b, c])?], qkv: [q, k, v], norms, turns })
    }

    /// Looks through a rope over whole heads.
    fn turned(&self, value: Value, head_dim: usize) -> (Value, Turns<'p>) {
        match &self.program[value] {
            Op::Rope { x, rope } if 2 * rope.frequencies.len() == head_dim => (*x, Turns::Rope(rope)),
            Op::Rotate { x, cos_sin: turns } if self.program.width(*turns) == head_dim => (*x, Turns::Given(*turns)),
            _ => (value, Turns::None),
        }
    }
}
