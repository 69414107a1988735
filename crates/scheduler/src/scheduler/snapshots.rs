//! Where a prefill leaves snapshots of its recurrent state.
//!
//! A snapshot takes only pages that no one holds, and gives them to the cache before the next step is planned. So it
//! never causes a preemption.

use std::ops::RangeInclusive;

use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::{MAX_SNAPSHOTS, Snapshot, Span};

use super::Scheduler;
use crate::cache::{PageKey, Place};
use crate::sequence::{Running, Sequence, SequenceId};

/// How many waiting sequences a prefill looks at on each side of its rank, to see where they branch off from it.
const LOOKAHEAD: usize = 64;

/// A snapshot that the step being planned writes. A sequence that could resume from it must wait for the next step.
pub(super) struct UnwrittenSnapshot {
    pub owner: SequenceId,
    page: usize,
    /// That of the KV page before it.
    key: PageKey,
}

impl UnwrittenSnapshot {
    pub fn serves(&self, sequence: &Sequence) -> bool {
        self.page <= sequence.resume_limit() && sequence.key(Place { group: 0, index: self.page - 1 }) == self.key
    }
}

impl Scheduler {
    /// Adds the snapshots that are worth taking to a span that has just been planned.
    pub(super) fn add_snapshots(&mut self, id: SequenceId, span: &mut Span) {
        let run = &self.running[&id];
        // A span that ends before the newest known token gets no drafts, and none can move it back.
        let last = span.end().min(run.sequence.known() - 1) / PAGE_TOKENS;
        let reached = span.start / PAGE_TOKENS + 1..=last;
        if reached.is_empty() {
            return;
        }
        let pages = self.snapshot_pages(id, run, reached);
        let run = self.running.get_mut(&id).expect("a span's owner runs");
        for page in pages {
            let keys: Vec<_> = self.groups.snapshot(page).map(|place| run.sequence.key(place)).collect();
            let is_cached = keys.iter().all(|key| self.pool.find(key).is_some());
            if !is_cached && span.snapshots.len() < MAX_SNAPSHOTS && self.pool.free() >= keys.len() {
                let pages = self.pool.take_many(keys.len());
                for (&piece, &key) in pages.iter().zip(&keys) {
                    self.pool.publish(piece, key);
                }
                self.held_for_step.extend(&pages);
                let key = run.sequence.key(Place { group: 0, index: page - 1 });
                self.unwritten_snapshots.push(UnwrittenSnapshot { owner: id, page, key });
                span.snapshots.push(Snapshot { position: page * PAGE_TOKENS, pages });
            }
            for key in &keys {
                self.pool.keep(key);
            }
            run.note_snapshot(page);
        }
        span.snapshots.sort_by_key(|snapshot| snapshot.position);
    }

    /// Those of the `reached` pages that deserve a snapshot, the most useful first.
    fn snapshot_pages(&self, id: SequenceId, run: &Running, reached: RangeInclusive<usize>) -> Vec<usize> {
        let job = &run.sequence.job;
        let mut wanted = Vec::new();
        if job.lends {
            wanted.push((job.prompt_len() - 1) / PAGE_TOKENS);
        }
        wanted.push(run.resume_points.before_generation_prompt());
        wanted.push(run.resume_points.matched());
        let overtaken = self.waiting.range(..id).take(LOOKAHEAD);
        let waiting = overtaken.chain(self.waiting.range(id..).take(LOOKAHEAD));
        wanted.extend(waiting.map(|(_, other)| other.branch_page(&run.sequence)));
        wanted.extend(reached.clone().rev().filter(|&page| run.resume_points.is_regular(page)));

        let mut pages = Vec::new();
        for page in wanted {
            if reached.contains(&page) && !pages.contains(&page) {
                pages.push(page);
            }
        }
        pages
    }

    /// Lets go of the snapshots that the latest step reads or writes. Whatever overwrites them runs after it.
    pub(super) fn release_snapshots(&mut self) {
        self.unwritten_snapshots.clear();
        for page in self.held_for_step.drain(..) {
            self.pool.release(page);
        }
    }
}
