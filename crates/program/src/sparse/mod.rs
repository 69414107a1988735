//! Sparse attention: a [`Policy`] scores pages, and a request's [`Sparse`] settings say how many of them a step reads.

mod evaluate;
mod graph;
mod selector;

use std::sync::Arc;

pub use graph::{Axis, Binary, Expr, Graph, Node, Shape, Unary};
pub use selector::{Selector, Store, Task};

use crate::{Attention, PAGE_TOKENS, Program};

/// How to score the pages of one request and one KV head, for one shape of attention.
#[derive(Clone, Debug)]
pub struct Policy {
    pub name: String,
    pub graph: Graph,
    /// What a full page is summarised as: [`Node::Field`] reads these, rounded to bf16.
    pub fields: Vec<Expr>,
    /// One number for each page before the query's own.
    pub score: Expr,
    pub states: Vec<State>,
    /// The pages to keep for each page count, if the policy decides that.
    pub budget: Option<Arc<[u32]>>,
}

/// A number that a request keeps for each page. It changes in the steps that score the page.
#[derive(Clone, Copy, Debug)]
pub struct State {
    pub initial: f32,
    pub next: Expr,
}

impl Policy {
    /// The values in a page's fields, for one KV head.
    pub fn field_values(&self) -> usize {
        self.fields.iter().map(|&field| self.graph.shape(field).values()).sum()
    }

    /// The score, then each next state.
    pub fn results(&self) -> Vec<Expr> {
        std::iter::once(self.score).chain(self.states.iter().map(|state| state.next)).collect()
    }

    /// Splits scoring in two. *Measures* are the last values without channels that a page's own fields decide, so
    /// pages can be measured in any order. What remains is little work, but may need all pages or the previous step.
    pub fn measures(&self) -> Vec<Expr> {
        let graph = &self.graph;
        let mut is_local = Vec::new();
        for (node, _) in graph.nodes() {
            let crosses = matches!(node, Node::State(_) | Node::PageCount | Node::Reduce { axis: Axis::Page, .. });
            is_local.push(!crosses && node.inputs().iter().all(|input: &Expr| is_local[input.0]));
        }
        let is_measure = |x: Expr| is_local[x.0] && graph.shape(x).has(Axis::Page) && !graph.shape(x).has(Axis::Dim);
        graph.order(&self.results(), is_measure).into_iter().filter(|&x| is_measure(x)).collect()
    }
}

/// The policies that a runner has. Every full page is summarised for all of them, so any request can share it.
#[derive(Clone, Debug, Default)]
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
#[derive(Clone, Debug, PartialEq)]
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

#[derive(Clone, Debug, PartialEq)]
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
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Kept {
    /// For each sparse layer, then each of its KV heads.
    pub heads: Vec<KeptByHead>,
}

#[derive(Clone, Debug, PartialEq)]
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
