//! The record of routed experts, for platforms that compute on the host.

use tokmill_program::PAGE_TOKENS;

use crate::{PageId, Pick, Routing, Rows, Span};

/// `[page][token][layer][rank]`.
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

    /// `route` is a token's result of the `Op::Route` of that layer with experts.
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
