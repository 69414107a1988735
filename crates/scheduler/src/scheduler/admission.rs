//! Where a waiting sequence resumes, and whether there is a row and room for it.

use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::PageId;

use super::Scheduler;
use crate::cache::{Hit, Place};
use crate::sequence::{Running, Sequence, SequenceId};

/// Where a sequence's pages end once it has the next one that it may need.
fn next_end(sequence: &Sequence, end: usize) -> usize {
    end + usize::from(sequence.may_outgrow(end))
}

impl Scheduler {
    /// A sequence that waits for its mask gives up its row, if there is no other.
    fn displaceable(&self) -> Option<SequenceId> {
        self.running.iter().rfind(|(_, run)| run.sequence.is_held()).map(|(&id, _)| id)
    }

    pub(super) fn has_row(&self) -> bool {
        !self.free_rows.is_empty() || self.displaceable().is_some()
    }

    /// Gives a waiting sequence a row and pages, if there is room to compute all its known tokens. Returns whether it runs.
    pub(super) fn admit(&mut self, id: SequenceId) -> bool {
        if self.free_rows.is_empty() {
            let Some(held) = self.displaceable() else { return false };
            self.requeue(held);
        }
        let sequence = &self.waiting[&id];
        let end = sequence.known().min(sequence.max_computed()).div_ceil(PAGE_TOKENS);
        let (mut hit, mut needed) = self.look_up(sequence);
        if self.groups.pages_between(hit.resume, next_end(sequence, end)) > self.pool.size() {
            // Even the whole pool has no room for a snapshot beside it.
            hit.resume = 0;
            needed.clear();
        }
        if !self.has_room(sequence, hit.resume, &needed, end) {
            return false;
        }
        let sequence = self.waiting.remove(&id).expect("it was just looked up");
        let row = self.free_rows.pop().expect("a row was freed");
        let mut run = Running::new(sequence, row, (hit, needed), end, &self.groups, &mut self.pool);
        run.adapter = self.adapters.take(&run.sequence);
        // Other spans may be planned before its first, and take all the free pages.
        if run.needs_page() && !run.is_parked() {
            assert!(run.grow(&mut self.pool), "the pages were counted");
        }
        self.running.insert(id, run);
        true
    }

    /// Where a sequence is to resume, and the pages that this takes. Those that the device has come with their ids. The
    /// others are on the host or at another worker.
    fn look_up(&self, sequence: &Sequence) -> (Hit, Vec<(Place, Option<PageId>)>) {
        let limit = sequence.resume_limit();
        let on_device = |place| self.pool.find(&sequence.key(place));
        let on_host = |place| self.host_tier.has(&sequence.key(place));
        let everything = Hit { resume: limit, matched: limit };

        if self.groups.is_plain() {
            // It can resume wherever its pages stop coming, so it need not know beforehand where that is.
            let places = || (0..limit).map(|index| Place { group: 0, index });
            let mut needed: Vec<_> = places().map_while(|place| Some((place, Some(on_device(place)?)))).collect();
            let cached = needed.len();
            if cached < limit && (sequence.is_remote || on_host(Place { group: 0, index: cached })) {
                needed.extend(places().skip(cached).map(|place| (place, None)));
                return (everything, needed);
            }
            return (Hit { resume: cached, matched: cached }, needed);
        }
        let hit = if sequence.is_remote {
            everything
        } else {
            self.groups.longest_hit(limit, |place| on_device(place).is_some() || on_host(place))
        };
        (hit, self.groups.needed(hit.resume).into_iter().map(|place| (place, on_device(place))).collect())
    }

    /// Whether the pool can take a sequence from page `resume` to page `end`, and still leave everyone their next
    /// pages. That keeps a newcomer from being preempted as soon as it is computed.
    fn has_room(&self, sequence: &Sequence, resume: usize, needed: &[(Place, Option<PageId>)], end: usize) -> bool {
        // A page that others hold costs nothing, unless the window passes it and a page of its own takes its place.
        let is_shared = |&&(place, page): &&(Place, Option<PageId>)| {
            page.is_some_and(|page| self.pool.is_held(page))
                && (self.groups.is_snapshot(place) || place.index >= self.groups.first_read(place.group, end - 1))
        };
        let taken =
            self.groups.pages_between(resume, next_end(sequence, end)) - needed.iter().filter(is_shared).count();
        let promised: usize = self.running.values().map(|run| run.promised_pages(&self.groups)).sum();
        let Some(spare) = self.pool.free().checked_sub(taken + promised) else { return false };
        let next_pages = spare / self.groups.count();
        next_pages >= self.running.len() || next_pages >= self.running.values().filter(|run| run.may_grow()).count()
    }
}
