//! The fusion rules. Each finds a few ops that a hand-written kernel computes together, or does not match.
//!
//! A rule sees the program alone, never a step, so a token is rounded the same way in any batch.

use std::sync::Arc;

use tokmill_program::{Op, Rope, Value, Weight};

use super::graph::{Graph, Layer};

/// add_norm.wgsl keeps a row in registers.
const MAX_NORM_WIDTH: usize = 32 << 10;

pub enum Fused<'p> {
    /// Linear ops with one input, as one matmul. Their results lie side by side in its rows.
    Stack(Vec<Value>),
    AddNorm(AddNorm<'p>),
    /// A SwiGLU of two results of one stack.
    SwiGlu {
        value: Value,
        gate: Value,
        up: Value,
    },
    RopeAttention(Layer, FusedRope<'p>),
}

/// `stream = [select]([residual +] [factor *] branch)`, and `normed = norm(stream)`.
pub struct AddNorm<'p> {
    /// An embedding, a matmul, or experts whose results have yet to be added up.
    pub branch: Value,
    pub factor: f32,
    pub residual: Option<Value>,
    pub selects: bool,
    pub stream: Value,
    pub normed: Value,
    pub gain: &'p Weight,
    pub eps: f32,
}

/// Queries, keys and values come from one stack. The first two are rotated alike, with or without head norms before that.
pub struct FusedRope<'p> {
    pub q: Heads<'p>,
    pub k: Heads<'p>,
    pub rope: &'p Arc<Rope>,
}

/// The queries or the keys.
pub struct Heads<'p> {
    pub linear: Value,
    /// The gain and epsilon of a norm over each head.
    pub norm: Option<(&'p Weight, f32)>,
}

pub struct Match<'p> {
    /// It runs in the place of the op that the rule was tried on.
    pub fused: Fused<'p>,
    /// The ops that it computes, apart from that one. Of experts, it computes the final sum alone.
    pub covers: Vec<Value>,
}

pub struct Rules<'g, 'p> {
    pub graph: &'g Graph<'p>,
    /// The matmul that makes the logits. It runs with the sampler, and so in no stack.
    pub head: Option<Value>,
}

impl<'p> Rules<'_, 'p> {
    pub fn find(&self, value: Value) -> Option<Match<'p>> {
        [Self::stack, Self::add_norm, Self::swiglu, Self::rope_attention].iter().find_map(|rule| rule(self, value))
    }

    /// The linear ops that share this one's input, itself included. Any other op has none.
    fn stack_of(&self, value: Value) -> Vec<Value> {
        let users = self.graph.linear_input(value).map_or(&[][..], |x| self.graph.users(x));
        let is_stacked = |user: &Value| self.graph.linear_input(*user).is_some() && Some(*user) != self.head;
        users.iter().copied().filter(is_stacked).collect()
    }

    fn stack(&self, value: Value) -> Option<Match<'p>> {
        let stack = self.stack_of(value);
        if stack.len() < 2 || stack[0] != value {
            return None;
        }
        Some(Match { covers: stack[1..].to_vec(), fused: Fused::Stack(stack) })
    }

    fn swiglu(&self, value: Value) -> Option<Match<'p>> {
        let Op::SwiGlu { gate, up } = self.graph.program[value] else { return None };
        self.stack_of(gate)
            .contains(&up)
            .then_some(Match { fused: Fused::SwiGlu { value, gate, up }, covers: Vec::new() })
    }

    fn add_norm(&self, normed: Value) -> Option<Match<'p>> {
        let graph = self.graph;
        let program = graph.program;
        let Op::Norm { x: stream, ref gain, eps } = program[normed] else { return None };
        // The kernel stores the stream too, in time for any user after the norm.
        if gain.cols != program.width(stream) || gain.cols > MAX_NORM_WIDTH || graph.users(stream)[0] != normed {
            return None;
        }

        let mut covers = Vec::new();
        let mut found =
            AddNorm { branch: stream, factor: 1.0, residual: None, selects: false, stream, normed, gain, eps };
        if let Op::Select { x } = program[found.branch] {
            covers.push(found.branch);
            found.selects = true;
            found.branch = x;
        }
        if let Op::Add { a, b } = program[found.branch] {
            covers.push(found.branch);
            found.residual = Some(a);
            found.branch = b;
        }
        if let Op::Scale { x, factor } = program[found.branch] {
            covers.push(found.branch);
            found.factor = factor;
            found.branch = x;
        }
        // After another row-wise op, a generated kernel does better, because it takes that op in as well.
        match program[found.branch] {
            Op::Embed { .. } => {}
            Op::Linear { .. } if found.residual.is_some() => {}
            Op::Experts { .. } if found.residual.is_some() => covers.push(found.branch),
            _ => return None,
        }

        let hides_nothing = covers.iter().all(|&value| value == stream || graph.has_one_user(value));
        let has_usual_rows = found.residual.into_iter().chain([found.branch]).all(|value| self.has_usual_rows(value));
        (hides_nothing && has_usual_rows).then_some(Match { fused: Fused::AddNorm(found), covers })
    }

    /// Whether a value has its buffer to itself, and its rows the usual padding.
    fn has_usual_rows(&self, value: Value) -> bool {
        self.stack_of(value).len() < 2 && self.graph.layer(value).is_none()
    }

    fn rope_attention(&self, value: Value) -> Option<Match<'p>> {
        let layer = self.graph.layer(value)?;
        let head_dim = layer.shape.head_dim;
        let mut covers = Vec::new();
        let (q, rope) = self.rotated_heads(layer.q, head_dim, &mut covers)?;
        let (k, key_rope) = self.rotated_heads(layer.k, head_dim, &mut covers)?;
        let stack = self.stack_of(layer.v);
        let pairs = rope.frequencies.len();

        let is_one_stack = stack.contains(&q.linear) && stack.contains(&k.linear);
        let is_alike = rope == key_rope && q.norm.is_some() == k.norm.is_some() && layer.shape.value_dim == head_dim;
        let has_whole_quads = pairs > 0 && pairs.is_multiple_of(4);
        let hides_nothing = covers.iter().all(|&value| self.graph.has_one_user(value));
        let fused = Fused::RopeAttention(layer, FusedRope { q, k, rope });
        (is_one_stack && is_alike && has_whole_quads && hides_nothing).then_some(Match { fused, covers })
    }

    fn rotated_heads(
        &self,
        value: Value,
        head_dim: usize,
        covers: &mut Vec<Value>,
    ) -> Option<(Heads<'p>, &'p Arc<Rope>)> {
        let program = self.graph.program;
        let Op::Rope { x, ref rope } = program[value] else { return None };
        covers.push(value);
        let heads = match program[x] {
            Op::Norm { x: linear, ref gain, eps } if gain.cols == head_dim => {
                covers.push(x);
                Heads { linear, norm: Some((gain, eps)) }
            }
            _ => Heads { linear: x, norm: None },
        };
        (rope.head_dim == head_dim).then_some((heads, rope))
    }
}
