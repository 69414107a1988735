//! The rules that give the `rotate` kernel the ops before an attention.

use tokmill_program::{Kv, Op, Slice, Value};

use super::Rules;
use crate::lower::node::{Heads, Node, Rotation};

impl<'p> Rules<'p> {
    /// An attention by itself.
    pub(super) fn bare_heads(&self, value: Value) -> Heads<'p> {
        let Op::Attention { q, kv, shape, ref sinks } = self.program[value] else {
            unreachable!("the op is attention")
        };
        let pairs = match kv {
            Kv::Pair { .. } => shape.head_dim / 2,
            // Its channels are also values, so they keep their order.
            Kv::Latent { .. } => 0,
            Kv::Target { layer } => self.target_layers[layer].order.pairs,
            Kv::Shared { attention } => match self.node(attention) {
                Node::Attention(owner) => owner.pairs,
                _ => unreachable!("attention shares with attention"),
            },
        };
        Heads { shape, sinks: sinks.as_ref(), q, kv, leads: None, gains: [None; 3], eps: 0.0, rotation: None, pairs }
    }

    /// `Attention`, and whichever of these it has: one rope on q and k, and norms of the heads of q, k and v.
    pub(super) fn attention(&self, value: Value) -> Option<Node<'p>> {
        let Op::Attention { mut q, kv: Kv::Pair { mut k, mut v }, shape, .. } = self.program[value] else {
            return None;
        };
        let mut heads = self.bare_heads(value);
        if let Some((inner, rotation, pairs)) = self.common_rotation([q, k], shape.head_dim) {
            ([q, k], heads.rotation, heads.pairs) = (inner, Some(rotation), pairs);
        }
        q = self.take_norm(&mut heads, 0, q, shape.head_dim);
        k = self.take_norm(&mut heads, 1, k, shape.head_dim);
        v = self.take_norm(&mut heads, 2, v, shape.value_dim);
        Some(Node::Attention(Heads { q, kv: Kv::Pair { k, v }, ..heads }))
    }

    /// Latent attention whose heads of q and k are each joined from a lead, which may be normed, and a rotated part.
    pub(super) fn latent_attention(&self, value: Value) -> Option<Node<'p>> {
        let Op::Attention { q, kv: Kv::Latent { k }, shape, .. } = self.program[value] else { return None };
        let shares = |user: &Value| matches!(self.program[*user], Op::Attention { kv: Kv::Shared { .. }, .. });
        let ([q_lead, q], [k_lead, k]) = (self.joined(q, shape.heads)?, self.joined(k, 1)?);
        let lead = self.program.width(k_lead);
        let fits = self.program.width(q_lead) == shape.heads * lead
            && lead >= shape.value_dim
            && lead.is_multiple_of(8)
            && !self.users[value.0].iter().any(shares);
        let ([q, k], rotation, pairs) = self.common_rotation([q, k], shape.head_dim - lead).filter(|_| fits)?;
        let mut heads = Heads { q, kv: Kv::Latent { k }, rotation: Some(rotation), pairs, ..self.bare_heads(value) };
        heads.leads = Some([self.take_norm(&mut heads, 0, q_lead, lead), self.take_norm(&mut heads, 1, k_lead, lead)]);
        Some(Node::Attention(heads))
    }

    /// Attention to another's keys, with the norm and the rope of its queries.
    pub(super) fn shared_attention(&self, value: Value) -> Option<Node<'p>> {
        let Op::Attention { mut q, kv: Kv::Shared { .. } | Kv::Target { .. }, shape, .. } = self.program[value] else {
            return None;
        };
        let mut heads = self.bare_heads(value);
        if let Some((inner, rotation, _)) = self.rotation(q, shape.head_dim).filter(|it| it.2 == heads.pairs) {
            (q, heads.rotation) = (inner, Some(rotation));
        }
        heads.q = self.take_norm(&mut heads, 0, q, shape.head_dim);
        Some(Node::Attention(heads))
    }

    /// The two values whose whole heads a private `Concat` joins.
    fn joined(&self, value: Value, heads: usize) -> Option<[Value; 2]> {
        let Op::Concat { slices, heads: own } = &self.program[self.private(value)?] else { return None };
        let is_whole = |slice: &Slice| slice.channels == (0..self.program.width(slice.x) / heads);
        let [first, second] = &slices[..] else { return None };
        (*own == heads && slices.iter().all(is_whole)).then_some([first.x, second.x])
    }

    /// If a value is a private norm of each head that fits `heads`, gives them its gain. Returns what they then read.
    fn take_norm(&self, heads: &mut Heads<'p>, input: usize, value: Value, width: usize) -> Value {
        let Some(Op::Norm { x, gain, eps }) = self.private(value).map(|value| &self.program[value]) else {
            return value;
        };
        let has_other_eps = heads.gains.iter().any(Option::is_some) && heads.eps != *eps;
        if (gain.rows, gain.cols) != (1, width) || has_other_eps {
            return value;
        }
        (heads.gains[input], heads.eps) = (Some(gain), *eps);
        *x
    }

    /// As `rotation`, if q and k have the same.
    fn common_rotation(&self, [q, k]: [Value; 2], width: usize) -> Option<([Value; 2], Rotation<'p>, usize)> {
        let ((q, of_q, pairs), (k, of_k, _)) = (self.rotation(q, width)?, self.rotation(k, width)?);
        (of_q == of_k).then_some(([q, k], of_q, pairs))
    }

    /// A private rope of heads this wide, whose cosines and sines are known as a pass starts. With its input and pairs.
    fn rotation(&self, value: Value, width: usize) -> Option<(Value, Rotation<'p>, usize)> {
        match &self.program[self.private(value)?] {
            Op::Rope { x, rope } => {
                let pairs = rope.frequencies.len();
                let fits = rope.head_dim == width && pairs.is_multiple_of(4);
                (fits && self.has_tokens(value)).then_some((*x, Rotation::Rope(rope), pairs))
            }
            &Op::Rotate { x, cos_sin } => {
                let fits = matches!(self.program[cos_sin], Op::Input { width: own } if own == width);
                fits.then_some((x, Rotation::Given(cos_sin), width / 2))
            }
            _ => None,
        }
    }
}
