//! Deals out the heads of attention and of recurrent ops, so that a rank keeps the KV and the state of its own.

use super::cut::Cut;
use crate::{Attention, Kv, Op, Value};

/// The heads of one op. The heads of a *group* share a key.
pub(super) struct Heads {
    pub heads: Cut,
    pub groups: Cut,
}

impl Heads {
    /// `None` unless the op has such heads.
    pub fn of(op: &Op, ranks: usize, keeps_groups: bool) -> Option<Self> {
        match op {
            Op::Attention { shape, .. } => Some(Self::of_attention(shape, ranks, keeps_groups)),
            Op::GatedDelta { rule, .. } | Op::Mamba { rule, .. } => {
                let shape = rule.shape;
                Some(Self::deal(shape.value_heads, shape.key_heads, |head| shape.key_head(head), ranks, false))
            }
            _ => None,
        }
    }

    pub fn of_attention(shape: &Attention, ranks: usize, keeps_groups: bool) -> Self {
        let group_size = shape.heads / shape.kv_heads;
        Self::deal(shape.heads, shape.kv_heads, |head| head / group_size, ranks, keeps_groups)
    }

    /// With fewer groups than ranks, neighbouring ranks repeat a group, and divide its heads unless `keeps_groups`.
    /// Where the counts do not divide, every rank has all.
    fn deal(heads: usize, groups: usize, group_of: impl Fn(usize) -> usize, ranks: usize, keeps_groups: bool) -> Self {
        let repeats = if ranks.is_multiple_of(groups) { ranks / groups } else { 1 };
        let groups = match groups {
            _ if repeats > 1 => Cut::new(groups, ranks, |rank| Some(rank / repeats..rank / repeats + 1)),
            _ if groups.is_multiple_of(ranks) => Cut::even(groups, ranks),
            _ => Cut::whole(groups, ranks),
        };
        let sharers = if keeps_groups || !heads.is_multiple_of(ranks) { 1 } else { repeats };
        let heads = Cut::new(heads, ranks, |rank| {
            let own = &groups.piece(rank)[0];
            let members: Vec<usize> = (0..heads).filter(|&head| own.contains(&group_of(head))).collect();
            let count = members.len() / sharers;
            members.into_iter().skip(rank % sharers * count).take(count).map(|head| head..head + 1)
        });
        Self { heads, groups }
    }

    /// The cut that the op needs of each input that it reads, and that of its result.
    pub fn cuts(&self, op: &Op) -> (Vec<(Value, Cut)>, Cut) {
        let Self { heads, groups } = self;
        match op {
            Op::Attention { q, kv, shape, .. } => {
                let mut inputs = vec![(*q, heads.times(shape.head_dim))];
                match *kv {
                    Kv::Pair { k, v } => {
                        inputs.extend([(k, groups.times(shape.head_dim)), (v, groups.times(shape.value_dim))]);
                    }
                    Kv::Latent { k } => inputs.push((k, groups.times(shape.head_dim))),
                    Kv::Shared { .. } | Kv::Target { .. } => {}
                }
                (inputs, heads.times(shape.value_dim))
            }
            Op::GatedDelta { qkv, rule, .. } | Op::Mamba { qkv, rule, .. } => {
                let keys = groups.times(rule.shape.key_dim);
                let values = heads.times(rule.shape.value_dim);
                let mut inputs = vec![(*qkv, Cut::join(&[keys.clone(), keys, values.clone()]))];
                inputs.extend(op.inputs()[1..].iter().map(|&gate| (gate, heads.clone())));
                (inputs, values)
            }
            _ => unreachable!("{} has no heads", op.name()),
        }
    }
}
