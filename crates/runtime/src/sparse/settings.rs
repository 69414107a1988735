//! Which layers are sparse, and how many pages a request reads in them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokmill_program::sparse::Policy;
use tokmill_program::{Attention, PAGE_TOKENS, Program};

/// The policies that a runner has. Every full page is summarised for all of them, so any request can share it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sparsity {
    pub policies: Vec<Policy>,
    /// Counted over the program's attention ops.
    pub dense_layers: Vec<usize>,
}

impl Sparsity {
    /// A layer with a sliding window already reads little.
    pub fn keeps_dense(&self, layer: usize, shape: &Attention) -> bool {
        shape.window.is_some() || self.dense_layers.contains(&layer)
    }

    pub fn applies_to(&self, layer: usize, shape: &Attention) -> bool {
        !self.policies.is_empty() && !self.keeps_dense(layer, shape)
    }

    pub fn layers(&self, program: &Program) -> Vec<usize> {
        let layers = program.attentions().enumerate();
        layers.filter(|(layer, shape)| self.applies_to(*layer, shape)).map(|(layer, _)| layer).collect()
    }
}

/// One request's use of a policy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sparse {
    /// An index into [`Sparsity::policies`].
    pub policy: usize,
    /// Whether that policy has states, which only a replay of every sparse position can restore.
    pub stateful: bool,
    /// The oldest and newest pages that are always kept: at least one of each.
    pub first: usize,
    pub last: usize,
    pub budget: Budget,
    /// Fill in [`crate::Logprobs::kept`]. It costs more than dense attention.
    pub report: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Budget {
    /// `top_k` beside the first and last pages, or this share of all pages if that is more.
    Formula { top_k: usize, ratio: f64 },
    /// The policy's own.
    Table(Arc<[u32]>),
}

impl Sparse {
    /// How many pages a position reads, its own included, if that is fewer than it has.
    pub fn kept(&self, prompt_len: usize, position: usize) -> Option<usize> {
        let (pages, ends) = (position / PAGE_TOKENS + 1, self.first.saturating_add(self.last));
        let kept = match &self.budget {
            Budget::Formula { top_k, ratio } => top_k.saturating_add(ends).max((pages as f64 * ratio) as usize),
            Budget::Table(table) => ends.max(table[pages] as usize),
        };
        (position >= prompt_len && kept < pages).then_some(kept)
    }

    /// The places of the pages to keep, in order, given the scores of all but the newest. Of equal scores the newer
    /// page wins, and NaN counts as the lowest.
    pub fn select(&self, scores: &[f32], kept: usize) -> Vec<u32> {
        let (pages, best) = (scores.len() + 1, kept - self.first - self.last);
        let score = |place: usize| scores[place].max(f32::NEG_INFINITY) + 0.0;
        let mut places: Vec<usize> = (self.first..pages - self.last).collect();
        places.select_nth_unstable_by(best, |&a, &b| score(b).total_cmp(&score(a)).then(b.cmp(&a)));
        places.truncate(best);
        places.sort_unstable();
        (0..self.first).chain(places).chain(pages - self.last..pages).map(|place| place as u32).collect()
    }
}

/// Where a position lies once its kept pages are laid end to end.
pub fn position_among(kept: usize, position: usize) -> usize {
    (kept - 1) * PAGE_TOKENS + position % PAGE_TOKENS
}

/// What a sparse position read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Kept {
    /// For each sparse layer, then each of its KV heads.
    pub heads: Vec<KeptByHead>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeptByHead {
    /// Places in the row's page table.
    pub pages: Vec<u32>,
    /// The share of dense attention's weight that they hold, as a mean over the group's query heads.
    pub mass: f32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ends_are_kept_whatever_their_scores_and_ties_go_to_the_newer_page() {
        let budget = Budget::Formula { top_k: 2, ratio: 0.0 };
        let sparse = Sparse { policy: 0, stateful: false, first: 1, last: 2, budget, report: false };
        assert_eq!([79, 80].map(|position| sparse.kept(0, position)), [None, Some(5)]);
        assert_eq!(sparse.kept(81, 80), None);
        assert_eq!(sparse.select(&[-9.0, 3.0, 0.0, 0.0, -0.0, f32::NAN, -9.0], 5), [0, 1, 4, 6, 7]);
        assert_eq!(sparse.select(&[9.0, f32::NAN, -1.0, f32::NEG_INFINITY, f32::NAN, 9.0], 5), [0, 2, 4, 5, 6]);
    }
}
