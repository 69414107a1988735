//! The experts that each stored token went to. They are a field of its page, so a cache hit has them too.

use std::ops::Range;

use crate::{Op, PAGE_TOKENS, PageId, Pick, Program, Rows, Span, Value};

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

/// The field in host memory: `[page][token][layer][rank]`.
pub struct Routes {
    routing: Routing,
    experts: Vec<u16>,
}

impl Routes {
    pub fn new(routing: Routing, pages: usize) -> Self {
        Self { routing, experts: vec![0; pages * PAGE_TOKENS * routing.width()] }
    }

    /// All pages, one after another.
    pub fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.experts)
    }

    fn start(&self, (page, place): (PageId, usize)) -> usize {
        (page.0 as usize * PAGE_TOKENS + place) * self.routing.width()
    }

    /// `route` is a token's result of the [`Op::Route`] of that layer with experts.
    pub fn record(&mut self, slot: (PageId, usize), layer: usize, route: &[f32]) {
        let start = self.start(slot) + layer * self.routing.top_k;
        self.experts[start..].iter_mut().zip(route.iter().step_by(2)).for_each(|(to, expert)| *to = *expert as u16);
    }

    pub fn report(&self, rows: &Rows, spans: &[Span], picks: &mut [Pick]) {
        for ((row, position), pick) in Rows::picks(spans).zip(picks).filter(|((row, _), _)| rows[*row].sampling.experts)
        {
            for at in Routing::reported(rows[row].prompt_len, position) {
                pick.experts.extend(&self.experts[self.start(rows[row].slot(at))..][..self.routing.width()]);
            }
        }
    }
}
