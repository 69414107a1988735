//! A sequence that holds a row and pages: how much of it is computed, and what its next span is.

use std::collections::VecDeque;
use std::ops::Range;

use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::{AdapterSlot, Admission, Draft, PageId, Row, Span};

use super::page_tables::PageTables;
use super::recurrence::Recurrence;
use super::state::Sequence;
use crate::cache::{CacheGroups, Hit, MissingPage, PageKey, Parking, Place, Pool, ResumePoints};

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
    pub adapter: Option<AdapterSlot>,
    /// It has had no span yet.
    pub is_new: bool,
    /// Present while it waits for pages from the host or from another worker.
    pub parking: Option<Parking>,
    tables: PageTables,
    pub resume_points: ResumePoints,
    recurrence: Option<Box<Recurrence>>,
    keeps_embeddings_whole: bool,
    /// Positions whose KV is there for any step planned from now on, if the drafts in flight are all accepted.
    computed: usize,
    /// The same for a draft model.
    draft_computed: usize,
    /// The position that it resumed at.
    first_computed: usize,
    drafts_in_flight: usize,
    /// Entries that the row's page tables have on the device.
    mapped: usize,
    /// Pages that came from the cache or were offered to it.
    published: usize,
    /// Pages that are marked as holding a draft model's KV.
    draft_marked: usize,
}

impl Running {
    /// Resumes a sequence at a hit. `needed` has the pages that this takes, each with the device's copy if it has one.
    /// It is parked if any is missing. The pool must have room for those, for the full groups' pages up to `end`,
    /// and for a recurrent state.
    pub fn new(
        sequence: Sequence,
        row: Row,
        (hit, needed): (Hit, Vec<(Place, Option<PageId>)>),
        end: usize,
        groups: &CacheGroups,
        pool: &mut Pool,
    ) -> Self {
        // Cached pages are held first, so that taking the others cannot evict them.
        for &(place, cached) in &needed {
            if let Some(page) = cached {
                pool.share(page);
                if !groups.is_snapshot(place) && groups.is_sliding(place.group) {
                    pool.keep(&sequence.key(place));
                }
            }
        }
        let mut missing = VecDeque::new();
        let mut restore = Vec::new();
        let mut pages = Vec::with_capacity(needed.len());
        for (number, (place, cached)) in needed.into_iter().enumerate() {
            let page = cached.unwrap_or_else(|| pool.take().expect("the pages were counted"));
            if cached.is_none() {
                missing.push_back(MissingPage { number, place, page, key: sequence.key(place) });
            }
            if groups.is_snapshot(place) {
                restore.push(page);
            } else {
                pages.push((place, page));
            }
        }
        let working = pool.take_many(groups.state().working);
        Self {
            row,
            adapter: None,
            is_new: true,
            parking: (!missing.is_empty()).then_some(Parking { missing, ticket: None }),
            tables: PageTables::new(groups, hit.resume, pages, end, pool),
            resume_points: ResumePoints::new(groups, sequence.job.prompt_len(), hit),
            recurrence: groups.is_recurrent().then(|| Box::new(Recurrence::new(working, restore, hit.resume))),
            keeps_embeddings_whole: groups.keeps_embeddings_whole(),
            sequence,
            computed: hit.resume * PAGE_TOKENS,
            draft_computed: 0,
            first_computed: hit.resume * PAGE_TOKENS,
            drafts_in_flight: 0,
            mapped: 0,
            published: hit.resume,
            draft_marked: 0,
        }
    }

    /// Gives back all its pages. A page is of no use without those before it, so the last is the first to be evicted.
    pub fn release(mut self, groups: &CacheGroups, pool: &mut Pool) -> Sequence {
        self.resume_points.end_at(self.published);
        let snapshots = self.release_state(groups, pool);
        for index in (0..self.tables.end()).rev() {
            let has_snapshot = snapshots.contains(&(index + 1)) || self.resume_points.is_regular(index + 1);
            if has_snapshot && index < self.published {
                for place in groups.snapshot(index + 1) {
                    pool.keep(&self.sequence.key(place));
                }
            }
            for group in 0..groups.count() {
                let place = Place { group, index };
                // The cache may have a page that it does not hold: one that it gave back, or one that it had to compute
                // again for want of a window. Those count as used now too, or they would leave before the rest.
                if !groups.is_plain() && index < self.published && self.resume_points.need(groups, place) {
                    pool.keep(&self.sequence.key(place));
                }
                if let Some(page) = self.tables.get(place) {
                    pool.release(page);
                }
            }
        }
        self.sequence
    }

    /// Gives back the pages of its recurrent state. They hold a snapshot, which the cache adopts with no copy. Returns the
    /// pages at which it found or left snapshots.
    fn release_state(&mut self, groups: &CacheGroups, pool: &mut Pool) -> Vec<usize> {
        let Some(mut recurrence) = self.recurrence.take() else { return Vec::new() };
        // After a NaN, the state is not to be trusted.
        let is_sound = self.sequence.may_use_cache;
        if let Some(page) = recurrence.resting_page().filter(|&page| is_sound && page <= self.published) {
            for (place, &piece) in groups.snapshot(page).zip(&recurrence.working) {
                pool.publish(piece, self.sequence.key(place));
            }
            recurrence.snapshots.push(page);
        }
        for &page in recurrence.working.iter().chain(&recurrence.restore) {
            pool.release(page);
        }
        recurrence.snapshots
    }

    pub fn note_snapshot(&mut self, page: usize) {
        if let Some(recurrence) = &mut self.recurrence {
            recurrence.snapshots.push(page);
        }
    }

    /// What gives it its row. The caller must release the pages of [`Admission::restore`].
    pub fn admission(&mut self, choice: usize) -> Admission {
        let mut admission = Admission { adapter: self.adapter, ..self.sequence.admission(self.row, choice) };
        if let Some(recurrence) = &mut self.recurrence {
            admission.state = recurrence.working.clone();
            admission.restore = std::mem::take(&mut recurrence.restore);
        }
        admission
    }

    pub fn is_parked(&self) -> bool {
        self.parking.is_some()
    }

    /// The length of its prefill: its known tokens, less those that it found cached.
    pub fn prefill_len(&self) -> usize {
        self.sequence.known() - self.first_computed
    }

    /// The pages that admission counted for the rest of its prompt, and that its sliding groups are yet to take.
    pub fn promised_pages(&self, groups: &CacheGroups) -> usize {
        if groups.is_plain() || self.pending() <= 1 {
            return 0;
        }
        let page = self.computed / PAGE_TOKENS;
        let end = (self.computed + self.pending()).div_ceil(PAGE_TOKENS);
        let lacking = |group| groups.kv_pages_between(group, page, end).saturating_sub(self.tables.held(group));
        (0..groups.count()).map(lacking).sum()
    }

    /// Whether it is yet to fetch or compute a page that a waiting sequence could use, and that the cache lacks.
    pub fn brings_pages_for(&self, other: &Sequence, pool: &Pool) -> bool {
        let limit = other.resume_limit();
        if let Some(parking) = &self.parking {
            return parking.missing.front().is_some_and(|it| it.place.index < limit && other.key(it.place) == it.key);
        }
        let page = |index| Place { group: 0, index };
        let next = page(self.published);
        self.pending() > 1
            && next.index < limit.min(self.sequence.whole_pages())
            && other.key(next) == self.sequence.key(next)
            && pool.find(&other.key(page(other.shared_pages(&self.sequence).min(limit) - 1))).is_none()
    }

    /// Its ticket is answered, and this many of its missing pages hold their KV.
    pub fn receive_pages(&mut self, count: usize, pool: &mut Pool) {
        let Some(parking) = &mut self.parking else { return };
        parking.ticket = None;
        for MissingPage { place, page, key, .. } in parking.missing.drain(..count) {
            if pool.publish(page, key) {
                pool.announce(page, || self.sequence.stored_event(place));
            }
        }
        if parking.missing.is_empty() {
            self.parking = None;
        }
    }

    /// Stops waiting, and computes from its first missing page on. That needs groups that are plain.
    pub fn resume_before_missing_pages(&mut self) {
        if let Some(first) = self.parking.take().and_then(|mut parking| parking.missing.pop_front()) {
            self.published = first.place.index;
            self.computed = self.published * PAGE_TOKENS;
            self.first_computed = self.computed;
        }
    }

    /// The pages that another worker needs to resume at the end of the prompt, as far as they are here.
    pub fn prompt_pages(&self, groups: &CacheGroups, pool: &Pool) -> Vec<(PageId, PageKey)> {
        let needed = groups.needed((self.sequence.job.prompt_len() - 1) / PAGE_TOKENS);
        let find = |place| {
            let key = self.sequence.key(place);
            let page = if groups.is_snapshot(place) { pool.find(&key) } else { self.tables.get(place) };
            Some((page?, key))
        };
        needed.into_iter().map_while(find).collect()
    }

    /// How many positions it could compute now. Once all known ones are, the next token is being drawn on the device.
    pub fn pending(&self) -> usize {
        if self.is_parked() {
            return 0;
        }
        let end = self.sequence.known().max(self.computed + 1).min(self.sequence.max_computed());
        end.min(self.sequence.draw_limit.unwrap_or(usize::MAX)).saturating_sub(self.computed)
    }

    /// The positions of the embedding that a span would split by ending at `end`, unless it may.
    fn split_embedding(&self, end: usize) -> Option<Range<usize>> {
        let embeddings = if self.keeps_embeddings_whole { &self.sequence.job.prompt.embeddings[..] } else { &[] };
        embeddings.iter().map(|it| it.positions.clone()).find(|it| it.start < end && end < it.end)
    }

    /// The pages up to the end of its shortest next span.
    fn next_pages(&self) -> usize {
        let end = self.computed + 1;
        self.split_embedding(end).map_or(end, |embedding| embedding.end).div_ceil(PAGE_TOKENS)
    }

    /// Whether that span reaches past its pages.
    pub fn needs_page(&self) -> bool {
        self.next_pages() > self.tables.covered()
    }

    /// Whether a later position may.
    pub fn may_grow(&self) -> bool {
        self.sequence.may_outgrow(self.tables.covered())
    }

    /// Takes the pages that its shortest next span lacks. Returns whether the pool had them all.
    pub fn grow(&mut self, pool: &mut Pool) -> bool {
        self.tables.cover(self.next_pages(), pool)
    }

    /// Gives back the pages that its windows have passed. Steps run in order, so those in flight can still read them,
    /// but the step that is planned next may overwrite them.
    ///
    /// The windows are those of the newest known token. No span moves back past that when drafts are rejected, and that
    /// is where the sequence resumes if it is preempted.
    pub fn slide_windows(&mut self, groups: &CacheGroups, pool: &mut Pool) {
        let position = self.computed.min(self.sequence.known() - 1);
        self.tables.slide_to(position / PAGE_TOKENS, groups, pool);
    }

    /// Spends as much of the budget as it can use and the pool has pages for. It must be able to get its next page.
    /// It gets no span if it is at an embedding that must stay whole, and does not fit.
    pub fn advance(&mut self, budget: &mut Budget, groups: &CacheGroups, pool: &mut Pool) -> Option<Span> {
        let start = self.computed;
        let picks_from = start.max(self.sequence.next_pick - 1);
        let costly_from = picks_from.min(start.max(self.sequence.sparse_from));
        let wanted_end = (start + self.pending().min(budget.tokens)).min(costly_from + budget.picks);
        let mut end = self.cover(wanted_end, pool);
        budget.tokens -= end - start;
        if let Some(embedding) = self.split_embedding(end) {
            end = embedding.start.max(start);
            // What is left goes to no later prompt, as after any span that stops short.
            budget.tokens = 0;
        }
        if end == start {
            return None;
        }
        budget.picks -= end.saturating_sub(costly_from);
        self.computed = end;
        if let Some(recurrence) = &mut self.recurrence {
            recurrence.span_planned(end, self.drafts_in_flight);
        }
        self.publish(groups, pool);
        let picks = end.saturating_sub(picks_from);
        Some(Span { row: self.row, start, len: end - start, new_pages: self.map(), picks, ..Span::default() })
    }

    /// Takes pages for the positions before `end`, without preempting anyone. Returns how far they reach.
    fn cover(&mut self, end: usize, pool: &mut Pool) -> usize {
        self.tables.cover(end.div_ceil(PAGE_TOKENS), pool);
        end.min(self.tables.covered() * PAGE_TOKENS)
    }

    /// The entries that the row's tables lack for what is computed.
    fn map(&mut self) -> Vec<PageId> {
        let first = self.mapped;
        self.mapped = self.computed.div_ceil(PAGE_TOKENS).max(first);
        if first == self.mapped { Vec::new() } else { self.tables.entries(first..self.mapped) }
    }

    /// Offers the cache each page that is surely computed and whose tokens are all known.
    pub fn publish(&mut self, groups: &CacheGroups, pool: &mut Pool) {
        let end = ((self.computed - self.drafts_in_flight) / PAGE_TOKENS).min(self.sequence.whole_pages());
        while self.published < end {
            for group in 0..groups.count() {
                self.publish_page(Place { group, index: self.published }, groups, pool);
            }
            self.published += 1;
        }
    }

    fn publish_page(&self, place: Place, groups: &CacheGroups, pool: &mut Pool) {
        let page = self.tables.get(place).expect("a page is published before it is given back");
        let key = self.sequence.key(place);
        let is_needed = self.resume_points.need(groups, place);
        if pool.publish(page, key) {
            pool.announce(page, || self.sequence.stored_event(place));
            if !is_needed {
                pool.mark_transient(page);
            }
        } else if is_needed && groups.is_sliding(place.group) {
            pool.keep(&key);
        }
    }

    /// How many more positions it may compute after its latest span.
    pub fn remaining(&self) -> usize {
        self.sequence.max_computed() - self.computed
    }

    /// Whether drafts can follow its latest span, of one token: that must draw, and change nothing but KV.
    pub fn may_draft(&self) -> bool {
        let sparse = self.sequence.job.sampling.sparse.as_ref();
        self.computed >= self.sequence.known()
            && self.sequence.draw_limit.is_none()
            && sparse.is_none_or(|sparse| !sparse.stateful && !sparse.report)
    }

    /// A draft model keeps its KV in the first group, which is then a full one.
    fn draft_page(&self, index: usize) -> PageId {
        self.tables.get(Place { group: 0, index }).expect("a full group holds all its pages")
    }

    /// How many positions before that span lack a draft model's KV. Pages that came from the cache may have it.
    pub fn draft_lag(&mut self, pool: &Pool) -> usize {
        let whole_pages = (self.computed - 1 - self.drafts_in_flight) / PAGE_TOKENS;
        while self.draft_marked < whole_pages && pool.is_drafted(self.draft_page(self.draft_marked)) {
            self.draft_marked += 1;
        }
        self.draft_computed = self.draft_computed.max(self.draft_marked * PAGE_TOKENS + self.drafts_in_flight);
        self.computed - 1 - self.draft_computed
    }

    /// Adds up to `wanted` drafts to that span. No one is preempted for their pages.
    pub fn draft(&mut self, span: &mut Span, wanted: usize, uses_model: bool, budget: &mut Budget, pool: &mut Pool) {
        let tokens = self.cover(self.computed + wanted, pool) - self.computed;
        let mut draft = Draft { tokens, ..Draft::default() };
        if uses_model && tokens > 0 {
            self.catch_up(&mut draft, budget, pool);
        }
        self.computed += draft.tokens;
        self.drafts_in_flight += draft.tokens;
        span.len = 1 + draft.tokens;
        span.picks = span.len;
        span.draft = Some(draft);
        span.new_pages.extend(self.map());
    }

    /// A draft model first computes the positions that it lacks, and drafts only if the budget covers them all.
    fn catch_up(&mut self, draft: &mut Draft, budget: &mut Budget, pool: &mut Pool) {
        draft.behind = self.draft_lag(pool);
        draft.catch_up = draft.behind.min(budget.catch_up);
        if draft.behind >= budget.catch_up {
            draft.tokens = 0;
        }
        budget.catch_up -= draft.catch_up + draft.tokens.min(1);
        self.draft_computed += draft.catch_up;
        for index in self.draft_marked..(self.draft_computed - self.drafts_in_flight) / PAGE_TOKENS {
            pool.mark_drafted(self.draft_page(index));
        }
        // The model does not compute its last draft, which may be accepted.
        self.draft_computed += draft.tokens;
    }

    /// Learns how many of a span's drafts were accepted.
    pub fn settle_drafts(&mut self, planned: usize, accepted: usize) {
        let rejected = planned - accepted;
        self.drafts_in_flight -= planned;
        self.computed -= rejected;
        if let Some(recurrence) = &mut self.recurrence {
            recurrence.drafts_settled(rejected);
        }
        self.draft_computed = self.draft_computed.saturating_sub(rejected);
    }
}
