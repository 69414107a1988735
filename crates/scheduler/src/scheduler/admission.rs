//! Which waiting sequence runs next, where it resumes, and whether the pool has room for it.

use std::ops::Bound::{Excluded, Unbounded};

use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::PageId;

use super::leaders::Leaders;
use super::{Blocked, Scheduler};
use crate::cache::{Hit, Place};
use crate::sequence::{Running, Sequence, SequenceId};

/// Where a sequence's pages end once it has the next one that it may need.
fn next_end(sequence: &Sequence, end: usize) -> usize {
    end + usize::from(sequence.may_outgrow(end))
}

impl Scheduler {
    /// Gives the first waiting sequence a row and pages, if there is room to compute all its known tokens. Those that
    /// rank before `latest`, which this step has admitted, were passed over already.
    pub(super) fn admit(&mut self, latest: Option<SequenceId>) -> Option<(SequenceId, Running)> {
        if self.waiting.is_empty() {
            return None;
        }
        // A sequence that waits for its mask gives up its row, if there is no other.
        let mut displaced = None;
        if self.free_rows.is_empty() {
            displaced = Some(*self.running.iter().rfind(|(_, run)| run.sequence.is_held())?.0);
        }
        let id = self.next_in_line(latest).filter(|&id| self.blocked.is_none_or(|blocked| blocked.id != id))?;
        if let Some(held) = displaced {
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
            self.blocked = Some(Blocked { id, free_pages: self.pool.free() });
            return None;
        }
        let sequence = self.waiting.remove(&id)?;
        let row = self.free_rows.pop()?;
        Some((id, Running::new(sequence, row, (hit, needed), end, &self.groups, &mut self.pool)))
    }

    /// The first waiting sequence, but for those that are held or have a leader.
    fn next_in_line(&mut self, latest: Option<SequenceId>) -> Option<SequenceId> {
        let leaders = Leaders::new(&self.running, &self.unwritten_snapshots, &self.pool);
        self.waiting.range_mut((latest.map_or(Unbounded, Excluded), Unbounded)).find_map(|(&id, sequence)| {
            sequence.take_cached_scores(&mut self.scores);
            (!sequence.is_held() && leaders.of(sequence).is_none()).then_some(id)
        })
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
        let Some(spare) = self.pool.free().checked_sub(taken) else { return false };
        let next_pages = spare / self.groups.count();
        next_pages >= self.running.len() || next_pages >= self.running.values().filter(|run| run.may_grow()).count()
    }
}
