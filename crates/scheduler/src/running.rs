//! A sequence that holds a row and pages: how much of it is computed, and what its next span is.

use std::ops::Range;

use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::Draft;
use tokmill_runtime::{PageId, Row, Span};

use crate::pool::Pool;
use crate::sequence::Sequence;

/// What a step still has room for.
pub(crate) struct Budget {
    pub tokens: usize,
    /// Positions that pick, or that select their pages.
    pub picks: usize,
    /// Tokens in a draft model's first pass.
    pub catch_up: usize,
}

impl Budget {
    pub fn is_spent(&self) -> bool {
        self.tokens == 0 || self.picks == 0
    }
}

pub(crate) struct Running {
    pub sequence: Sequence,
    pub row: Row,
    pub pages: Vec<PageId>,
    /// Positions whose KV is there for any step planned from now on, if the drafts in flight are all accepted.
    computed: usize,
    /// The same for a draft model.
    drafted: usize,
    /// Those drafts.
    unsure: usize,
    /// Pages that the row's page table has.
    mapped: usize,
    /// Pages that came from the cache or were offered to it.
    published: usize,
    /// Pages that are marked as holding a draft model's KV.
    marked: usize,
    /// While it is parked: the ticket of the load or fetch that is under way for it.
    parked: Option<Option<u64>>,
}

impl Running {
    /// The first `cached` of `pages` already hold its KV.
    pub fn new(sequence: Sequence, row: Row, pages: Vec<PageId>, cached: usize, is_parked: bool) -> Self {
        let computed = cached * PAGE_TOKENS;
        Self {
            sequence,
            row,
            pages,
            computed,
            drafted: 0,
            unsure: 0,
            mapped: 0,
            published: cached,
            marked: 0,
            parked: is_parked.then_some(None),
        }
    }

    /// Whether it has had no span yet.
    pub fn is_new(&self) -> bool {
        self.mapped == 0
    }

    /// Whether it waits for pages from the host or from another worker.
    pub fn is_parked(&self) -> bool {
        self.parked.is_some()
    }

    pub fn ticket(&self) -> Option<u64> {
        self.parked.flatten()
    }

    /// The pages that could still come.
    pub fn awaited(&self) -> Range<usize> {
        self.computed / PAGE_TOKENS..self.sequence.borrowable()
    }

    pub fn await_ticket(&mut self, ticket: u64) {
        self.parked = Some(Some(ticket));
    }

    pub fn stop_awaiting(&mut self) {
        self.parked = None;
    }

    /// Its ticket is answered, and this many more of its pages hold their KV.
    pub fn arrive(&mut self, pages: usize, pool: &mut Pool) {
        self.computed += pages * PAGE_TOKENS;
        self.parked = (!self.awaited().is_empty()).then_some(None);
        self.publish(pool);
    }

    /// How many positions it could compute now. Once all known ones are, the next token is being drawn on the device.
    pub fn pending(&self) -> usize {
        if self.is_parked() {
            return 0;
        }
        let end = self.sequence.known().max(self.computed + 1).min(self.sequence.max_computed());
        end.min(self.sequence.draw_limit.unwrap_or(usize::MAX)).saturating_sub(self.computed)
    }

    /// Whether its next position lies past its pages.
    pub fn needs_page(&self) -> bool {
        self.computed == self.pages.len() * PAGE_TOKENS
    }

    /// Spends as much of the budget as it can use. Its pages must cover what is pending.
    pub fn advance(&mut self, budget: &mut Budget, pool: &mut Pool) -> Span {
        let start = self.computed;
        let picks_from = start.max(self.sequence.next_pick - 1);
        let costly_from = picks_from.min(start.max(self.sequence.sparse_from));
        let end = (start + self.pending().min(budget.tokens)).min(costly_from + budget.picks);
        let (len, picks) = (end - start, end.saturating_sub(picks_from));
        budget.tokens -= len;
        budget.picks -= end.saturating_sub(costly_from);
        self.computed = end;
        self.publish(pool);
        Span { row: self.row, start, len, new_pages: self.map(), picks, ..Span::default() }
    }

    /// The pages that the row's table lacks for what is computed.
    fn map(&mut self) -> Vec<PageId> {
        let new = self.pages[self.mapped..self.computed.div_ceil(PAGE_TOKENS).max(self.mapped)].to_vec();
        self.mapped += new.len();
        new
    }

    /// How many more positions it may compute after its latest span.
    pub fn left(&self) -> usize {
        self.sequence.max_computed() - self.computed
    }

    /// Whether drafts can follow its latest span, of one token: that must draw, and change nothing but KV.
    pub fn may_draft(&self) -> bool {
        let sparse = self.sequence.job.sampling.sparse.as_ref();
        self.computed >= self.sequence.known()
            && self.sequence.draw_limit.is_none()
            && sparse.is_none_or(|sparse| !sparse.stateful && !sparse.report)
    }

    /// How many positions before that span lack a draft model's KV. Pages that came from the cache may have it.
    pub fn behind(&mut self, pool: &Pool) -> usize {
        let whole = &self.pages[self.marked..(self.computed - 1 - self.unsure) / PAGE_TOKENS];
        self.marked += whole.iter().take_while(|&&page| pool.is_drafted(page)).count();
        self.drafted = self.drafted.max(self.marked * PAGE_TOKENS + self.unsure);
        self.computed - 1 - self.drafted
    }

    /// Adds up to `wanted` drafts to that span. No one is preempted for their pages. A model catches up first.
    pub fn draft(&mut self, span: &mut Span, wanted: usize, model: bool, budget: &mut Budget, pool: &mut Pool) {
        let missing = (self.computed + wanted).div_ceil(PAGE_TOKENS).saturating_sub(self.pages.len());
        self.pages.extend((0..missing).map_while(|_| pool.take()));
        let mut draft =
            Draft { tokens: wanted.min(self.pages.len() * PAGE_TOKENS - self.computed), ..Draft::default() };
        if model && draft.tokens > 0 {
            draft.behind = self.behind(pool);
            draft.catch_up = draft.behind.min(budget.catch_up);
            draft.tokens *= usize::from(draft.behind < budget.catch_up);
            budget.catch_up -= draft.catch_up + draft.tokens.min(1);
            self.drafted += draft.catch_up;
            let sure = (self.drafted - self.unsure) / PAGE_TOKENS;
            self.pages[self.marked.min(sure)..sure].iter().for_each(|&page| pool.mark_drafted(page));
            // The model does not compute its last draft, which may be accepted.
            self.drafted += draft.tokens;
        }
        self.computed += draft.tokens;
        self.unsure += draft.tokens;
        (span.len, span.picks, span.draft) = (1 + draft.tokens, 1 + draft.tokens, Some(draft));
        span.new_pages.extend(self.map());
    }

    /// Learns how many of a span's drafts were accepted.
    pub fn settle(&mut self, planned: usize, accepted: usize) {
        self.unsure -= planned;
        self.computed -= planned - accepted;
        self.drafted = self.drafted.saturating_sub(planned - accepted);
    }

    /// Offers the cache each page that is surely computed and whose tokens are all known.
    pub fn publish(&mut self, pool: &mut Pool) {
        let computed = &self.pages[self.published..(self.computed - self.unsure) / PAGE_TOKENS];
        for (&page, &key) in computed.iter().zip(self.sequence.keys(self.published)) {
            if pool.publish(page, key) {
                pool.announce(page, || self.sequence.news(self.published));
            }
            self.published += 1;
        }
    }
}
