//! A rank's share of a draft head. What the host reads of its programs is whole, so every rank drafts the same tokens.

use super::Split;
use super::cut::Cut;
use super::heads::Heads;
use super::rewrite::rewrite;
use crate::{Drafting, Head, Program, Value, Vocabulary};

impl Split {
    /// `target` is the rank's shard of the target, which has kept the head's taps.
    pub fn shard_head(&self, head: &Head, target: &Program) -> Head {
        let target = target.shard().expect("the target is a shard");
        let shard = |program: &Program, kept: &[Value]| self.shard(target.rank, program, &[], kept);
        let mut own = head.clone();
        own.taps = head.taps.iter().map(|&tap| target.kept(tap)).collect();
        own.projection = shard(&head.projection, &[]);

        let mut kept = Vec::new();
        if let Vocabulary::Clusters { scores, .. } = &mut own.vocabulary {
            kept.push(scores);
        }
        match &mut own.drafting {
            Drafting::Chain { state } => kept.push(state),
            Drafting::Block { context, kv, bias, .. } => {
                // These go straight into the decoder's cache, which has the rank's KV heads alone.
                let mut wanted: Vec<(Value, Cut)> = Vec::new();
                for (&[k, v], shape) in kv.iter().zip(head.decoder.attentions()) {
                    let groups = Heads::of_attention(&shape, self.ranks, false).groups;
                    wanted.extend([(k, groups.times(shape.head_dim)), (v, groups.times(shape.value_dim))]);
                }
                let (program, values) = rewrite(*self, target.rank, context, &[], &wanted);
                *context = program;
                *kv = values.as_chunks().0.to_vec();
                *bias = bias.as_ref().map(|bias| shard(bias, &[]));
            }
        }
        own.decoder = shard(&head.decoder, &kept.iter().map(|value| **value).collect::<Vec<_>>());
        for value in kept {
            *value = own.decoder.shard().expect("it is a shard").kept(*value);
        }
        own
    }
}
