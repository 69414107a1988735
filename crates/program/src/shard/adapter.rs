//! A rank's share of an adapter: all of each `A`, and the rows of `B` that its matrix has.

use std::collections::BTreeMap;

use super::Spread;
use crate::{Adapter, LowRank, Op, Program, Site};

impl Adapter {
    /// From an adapter for the whole program. `program` is a shard, or the outline of one.
    pub fn for_shard(&self, program: &Program) -> Self {
        let shard = program.shard().expect("the program is a shard");
        let rank = shard.rank;
        let mut updates = BTreeMap::new();
        for (&Site { op: whole, matrix }, update) in &self.updates {
            let op = shard.op_for(whole);
            let cut = &shard.parts[op.0].cut;
            let of_rows = |rows: Vec<usize>| LowRank { b: update.b.select(&rows), ..update.clone() };
            // An op that has only some of the matrices has them from `first` on.
            let (first, update) = match &program[op] {
                Op::Embed { .. } => (0, of_rows(shard.tokens(op).collect())),
                Op::HeadLinear { matrices, .. } => (cut.piece(rank)[0].start / matrices[0].rows, update.clone()),
                Op::ShardedExperts { experts, spread, .. } => {
                    let each = experts[0].matrices().count();
                    match spread {
                        Spread::Experts(owners) => (owners.piece(rank)[0].start * each, update.clone()),
                        Spread::Channels(_) if matrix % each == each - 1 => (0, of_rows(cut.channels(rank).collect())),
                        Spread::Channels(inner) => (0, of_rows(inner.channels(rank).collect())),
                    }
                }
                _ => (0, of_rows(cut.channels(rank).collect())),
            };
            if let Some(matrix) = matrix.checked_sub(first).filter(|&own| own < program[op].matrices().len()) {
                updates.insert(Site { op, matrix }, update);
            }
        }
        Self { updates, digest: self.digest }
    }
}
