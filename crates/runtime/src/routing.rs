//! The record of the experts that each token went to. It is a field of the token's page in the first cache group, so a
//! cache hit has it too.

use std::ops::Range;

use tokmill_program::{Op, Program, Value};

/// How a program routes a token: `layers` times, each to `top_k` of `experts`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Routing {
    pub layers: usize,
    pub top_k: usize,
    pub experts: usize,
}

impl Routing {
    /// `None` for a model without experts.
    pub fn of(program: &Program) -> Option<Self> {
        let shape = |op: &Op| if let Op::Route { logits, top_k, .. } = op { Some((*top_k, *logits)) } else { None };
        let routes: Vec<(usize, Value)> = program.ops().iter().filter_map(shape).collect();
        let &(top_k, logits) = routes.first()?;
        assert!(routes.iter().all(|route| route.0 == top_k), "every layer routes to as many experts");
        Some(Self { layers: routes.len(), top_k, experts: program.width(logits) })
    }

    /// The experts of one token.
    pub fn width(&self) -> usize {
        self.layers * self.top_k
    }

    /// The positions whose experts come with the pick at `position`: a reply's first token brings the whole prompt's.
    pub fn reported(prompt_len: usize, position: usize) -> Range<usize> {
        (if position == prompt_len { 0 } else { (position - 1).max(prompt_len) }).min(position)..position
    }
}
