//! Rewrites a program into one for each *rank*, its *shards*, which together give the whole program's bits.
//!
//! A sum that is split between devices rounds differently for each count of them, so none is split. Every product is cut
//! by its outputs: heads, MLP channels, stream channels, the vocabulary. An op that takes each channel or head by itself
//! then works on the rank's piece, and the pieces are gathered for the first op that needs them all. A Llama layer becomes:
//!
//! ```text
//! gather, norm, q k v, rope, attention, gather, o, add,   gather, norm, gate up, swiglu, gather, down, add
//! ```
//!
//! | File | Job |
//! |---|---|
//! | `cut` | Which channels each rank has |
//! | `heads` | The cuts that attention and recurrent ops need |
//! | `hints` | Carries those to the products before them, so that nothing is gathered on the way |
//! | `rewrite` | Emits a rank's ops |
//! | `draft_head`, `adapter` | A rank's share of those |

mod adapter;
mod cut;
mod draft_head;
mod heads;
mod hints;
mod rewrite;

use std::ops::Range;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

pub use self::cut::Cut;
use crate::{Op, Program, Value};

/// The most ranks of one model.
pub const MAX_RANKS: usize = 128;

/// How a model is spread over devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Split {
    pub ranks: usize,
    /// A rank has some of the experts whole, and not some rows of them all.
    pub expert_parallel: bool,
}

/// How the ranks share the experts of an [`Op::ShardedExperts`]. Every rank has the whole route.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Spread {
    /// A rank has some rows of every matrix. Each choice's activations are cut like this, and gathered for `down`.
    Channels(Cut),
    /// A rank has these experts. Each choice's result goes to all ranks, which add them in routing order.
    Experts(Cut),
}

/// What a shard knows of the whole. A platform decides on `whole` all that shapes a token's rounding.
#[derive(Debug, Serialize, Deserialize)]
pub struct Shard {
    pub rank: usize,
    pub ranks: usize,
    /// An [outline](Program::outline). Each of its ops has one in the shard, in the same order. The others only move values.
    pub whole: Program,
    /// For each of the shard's values.
    pub parts: Vec<Part>,
}

/// The value of the whole program that a shard's value is a piece of, or all of.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    pub of: Value,
    pub cut: Cut,
}

impl Shard {
    /// The shard's op that computes its piece of one of the whole program's.
    pub fn op_for(&self, whole: Value) -> Value {
        Value(self.parts.iter().position(|part| part.of == whole).expect("a shard has every op"))
    }

    /// The tokens whose rows the table of one of its [`Op::Embed`]s has.
    pub fn tokens(&self, embed: Value) -> Range<usize> {
        let table = self.whole[self.parts[embed.0].of].weights()[0];
        Cut::of_channels(table.rows, self.ranks).piece(self.rank)[0].clone()
    }

    /// The value that is all of one that was kept.
    fn kept(&self, whole: Value) -> Value {
        let is_all = |part: &Part| part.of == whole && part.cut.is_whole();
        Value(self.parts.iter().rposition(is_all).expect("a kept value is gathered"))
    }
}

impl Split {
    /// A rank's share of any decoder. In `sparse_layers`, the queries of a KV head stay together, since they choose
    /// its pages together. The `kept` values are read after a pass, and so are gathered.
    pub fn shard(&self, rank: usize, program: &Program, sparse_layers: &[usize], kept: &[Value]) -> Program {
        let kept: Vec<_> = kept.iter().map(|&value| (value, Cut::whole(program.width(value), self.ranks))).collect();
        rewrite::rewrite(*self, rank, program, sparse_layers, &kept).0
    }

    /// Refuses a count of ranks that would leave each with all the heads of a layer, or some with no expert.
    pub fn check(&self, program: &Program) -> Result<()> {
        let Some(obstacle) = self.obstacle(program) else { return Ok(()) };
        let fitting = (1..=MAX_RANKS).filter(|&ranks| Self { ranks, ..*self }.obstacle(program).is_none());
        let fitting: Vec<_> = fitting.map(|ranks| ranks.to_string()).collect();
        bail!(
            "--tensor-parallel-size is {}, which does not divide the model's {obstacle}; the sizes that do are {}",
            self.ranks,
            fitting.join(", ")
        )
    }

    fn obstacle(&self, program: &Program) -> Option<String> {
        let divides = |heads: usize, groups: usize| {
            heads.is_multiple_of(self.ranks) && (groups.is_multiple_of(self.ranks) || self.ranks.is_multiple_of(groups))
        };
        program.ops().iter().find_map(|op| match op {
            Op::Attention { shape, .. } if !divides(shape.heads, shape.kv_heads) => {
                Some(format!("{} attention heads and {} KV heads", shape.heads, shape.kv_heads))
            }
            Op::GatedDelta { rule, .. } | Op::Mamba { rule, .. } => {
                let (heads, groups) = (rule.shape.value_heads, rule.shape.key_heads);
                (!divides(heads, groups)).then(|| format!("{heads} recurrent heads in {groups} groups"))
            }
            Op::Experts { experts, .. } if self.expert_parallel && experts.len() < self.ranks => {
                Some(format!("{} experts (--enable-expert-parallel)", experts.len()))
            }
            _ => None,
        })
    }
}
