//! Sparse attention's policies: a [`Policy`] is a small graph that scores pages.

mod evaluate;
mod graph;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use graph::{Axis, Binary, Expr, Graph, Node, Shape, Unary};

/// How to score the pages of one request and one KV head, for one shape of attention.
#[derive(Clone, Debug, Serialize, Deserialize)]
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
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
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
