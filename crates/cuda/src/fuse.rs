//! Recognises a program as the blocks that the kernels compute, by walking back from its logits.

use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use tokmill_program::{Attention, Expert, Op, Program, Rope, Value, Weight};

pub struct Decoder<'p> {
    pub table: &'p Weight,
    pub embed_factor: f32,
    pub rope: &'p Arc<Rope>,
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
    Attention { qkv: [Linear<'p>; 3], head_norms: Option<[Norm<'p>; 2]>, shape: Attention, out: Linear<'p> },
    Mlp { gate: Linear<'p>, up: Linear<'p>, down: Linear<'p> },
    Experts { router: Linear<'p>, top_k: usize, normalize: bool, experts: &'p [Expert] },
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

struct Walk<'p> {
    program: &'p Program,
    rope: Option<&'p Arc<Rope>>,
}

pub fn fuse(program: &Program) -> Result<Decoder<'_>> {
    let mut walk = Walk { program, rope: None };
    let (logits, logits_factor) = walk.scaled(program.logits());
    let (normed, head) = walk.linear(logits)?;
    let (selected, norm) = walk.stream_norm(normed)?;
    let Op::Select { x: mut stream } = program[selected] else { return Err(walk.unexpected(selected, "select")) };
    let mut blocks = Vec::new();
    while let Op::Add { a, b } = program[stream] {
        let (result, factor) = walk.scaled(b);
        let (normed, branch) = walk.branch(result)?;
        let (input, norm) = walk.stream_norm(normed)?;
        walk.same(stream, [a, input])?;
        blocks.push(Block { norm, branch, factor });
        stream = a;
    }
    blocks.reverse();
    let (embedded, embed_factor) = walk.scaled(stream);
    let Op::Embed { table } = &program[embedded] else { return Err(walk.unexpected(embedded, "embed")) };
    let rope = walk.rope.ok_or_else(|| anyhow!("the cuda platform needs a model with attention"))?;
    Ok(Decoder { table, embed_factor, rope, blocks, norm, head, logits_factor })
}

impl<'p> Walk<'p> {
    fn unexpected(&self, value: Value, expected: &str) -> anyhow::Error {
        let name = self.program[value].name();
        anyhow!("the cuda platform has no kernel for op {} ({name}) in this place: it expects {expected}", value.0)
    }

    /// The one input that all parts of a fused kernel read.
    fn same<const N: usize>(&self, user: Value, inputs: [Value; N]) -> Result<Value> {
        if inputs == [inputs[0]; N] { Ok(inputs[0]) } else { Err(self.unexpected(user, "branches of one input")) }
    }

    fn scaled(&self, value: Value) -> (Value, f32) {
        if let Op::Scale { x, factor } = self.program[value] { (x, factor) } else { (value, 1.0) }
    }

    fn linear(&self, value: Value) -> Result<(Value, Linear<'p>)> {
        let Op::Linear { x, weight, bias } = &self.program[value] else { return Err(self.unexpected(value, "linear")) };
        Ok((*x, Linear { weight, bias: bias.as_ref() }))
    }

    fn norm(&self, value: Value, width: usize) -> Option<(Value, Norm<'p>)> {
        let Op::Norm { x, gain, eps } = &self.program[value] else { return None };
        (gain.cols == width).then_some((*x, Norm { gain, eps: *eps }))
    }

    fn stream_norm(&self, value: Value) -> Result<(Value, Norm<'p>)> {
        self.norm(value, self.program.width(value)).ok_or_else(|| self.unexpected(value, "a norm of the whole row"))
    }

    /// Returns the branch's input too.
    fn branch(&mut self, result: Value) -> Result<(Value, Branch<'p>)> {
        if let Op::Experts { x, route, experts } = &self.program[result] {
            let Op::Route { logits, top_k, normalize } = self.program[*route] else {
                return Err(self.unexpected(*route, "route"));
            };
            let (input, router) = self.linear(logits)?;
            return Ok((self.same(result, [*x, input])?, Branch::Experts { router, top_k, normalize, experts }));
        }
        let (inner, out) = self.linear(result)?;
        match self.program[inner] {
            Op::SwiGlu { gate, up } => {
                let ((a, gate), (b, up)) = (self.linear(gate)?, self.linear(up)?);
                Ok((self.same(inner, [a, b])?, Branch::Mlp { gate, up, down: out }))
            }
            Op::Attention { q, k, v, shape } => {
                let (q, k) = (self.rotated(q, shape.head_dim)?, self.rotated(k, shape.head_dim)?);
                let (q, k, head_norms) = match (self.norm(q, shape.head_dim), self.norm(k, shape.head_dim)) {
                    (Some((q, of_q)), Some((k, of_k))) if of_q.eps == of_k.eps => (q, k, Some([of_q, of_k])),
                    _ => (q, k, None),
                };
                let ((a, q), (b, k), (c, v)) = (self.linear(q)?, self.linear(k)?, self.linear(v)?);
                Ok((self.same(inner, [a, b, c])?, Branch::Attention { qkv: [q, k, v], head_norms, shape, out }))
            }
            _ => Err(self.unexpected(inner, "attention or swiglu")),
        }
    }

    fn rotated(&mut self, value: Value, head_dim: usize) -> Result<Value> {
        let Op::Rope { x, rope } = &self.program[value] else { return Err(self.unexpected(value, "rope")) };
        let usable = *self.rope.get_or_insert(rope) == rope && 2 * rope.frequencies.len() == head_dim;
        ensure!(usable, self.unexpected(value, "one rope, over whole heads, in all layers"));
        Ok(*x)
    }
}
