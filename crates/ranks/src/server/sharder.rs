//! Makes each rank's programs, alike for the first weights and for later ones. A rank that is alone gets them whole.

use tokmill_program::shard::Split;
use tokmill_program::{Head, Program, Value};
use tokmill_runtime::Options;
use tokmill_runtime::drafts::Drafter;

use crate::layout::Layout;

pub struct Sharder {
    split: Split,
    pub sparse_layers: Vec<usize>,
    taps: Vec<Value>,
}

impl Sharder {
    pub fn new(layout: &Layout, program: &Program, options: &Options) -> Self {
        Self {
            split: Split { ranks: layout.ranks, expert_parallel: layout.expert_parallel },
            sparse_layers: options.sparsity.layers(program),
            taps: options.head().map_or(Vec::new(), |head| head.taps.clone()),
        }
    }

    pub fn target(&self, rank: usize, program: &Program) -> Program {
        if self.split.ranks == 1 {
            return program.clone();
        }
        self.split.shard(rank, program, &self.sparse_layers, &self.taps)
    }

    /// `target` is the rank's.
    pub fn head(&self, head: &Head, target: &Program) -> Box<Head> {
        Box::new(if self.split.ranks == 1 { head.clone() } else { self.split.shard_head(head, target) })
    }

    pub fn with_options(&self, rank: usize, program: &Program, options: &Options) -> (Program, Options) {
        let target = self.target(rank, program);
        let mut options = options.clone();
        match &mut options.drafter {
            Some(Drafter::Model(model)) if self.split.ranks > 1 => *model = self.split.shard(rank, model, &[], &[]),
            Some(Drafter::Head(head, _)) => *head = self.head(head, &target),
            _ => {}
        }
        (target, options)
    }
}
