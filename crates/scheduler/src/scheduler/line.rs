//! The line of prompts that a step serves: those that have begun and those that wait, together in order of rank.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};

use super::leaders::Leaders;
use super::{Blocked, Scheduler};
use crate::sequence::SequenceId;

/// How far the step being planned has come along the line.
pub(super) struct Line {
    /// The running sequences that have a prompt to go on with, and no span in this step.
    pub begun: BTreeSet<SequenceId>,
    /// Cleared at the first waiting sequence that does not fit, so that none overtakes it.
    pub may_admit: bool,
    /// The waiting sequences up to this one were admitted or passed over.
    latest: Option<SequenceId>,
}

impl Line {
    pub fn new(begun: BTreeSet<SequenceId>, may_admit: bool) -> Self {
        Self { begun, may_admit, latest: None }
    }
}

impl Scheduler {
    /// Takes the next sequence from the line, and admits it if it waits.
    pub(super) fn next_in_line(&mut self, line: &mut Line) -> Option<SequenceId> {
        while line.may_admit
            && let Some(id) = self.first_waiting(line)
        {
            if line.begun.remove(&id) {
                return Some(id);
            }
            line.latest = Some(id);
            if self.blocked.is_some_and(|blocked| blocked.id == id) {
                line.may_admit = false;
            } else if !self.admit(id) {
                self.blocked = Some(Blocked { id, free_pages: self.pool.free() });
                line.may_admit = false;
            } else if !self.running[&id].is_parked() {
                return Some(id);
            }
        }
        line.begun.pop_first()
    }

    /// The first waiting sequence that ranks before all that have begun, if there is a row for it. One that is held, lacks
    /// its adapter or has a leader is passed over. But if that leader has begun and ranks later, the leader takes its turn.
    fn first_waiting(&mut self, line: &Line) -> Option<SequenceId> {
        if self.waiting.is_empty() || !self.has_row() {
            return None;
        }
        let leaders = Leaders::new(&self.running, &self.unwritten_snapshots, &self.pool);
        let ranks = (line.latest.map_or(Unbounded, Excluded), line.begun.first().copied().map_or(Unbounded, Excluded));
        let waiting = self.waiting.range_mut(ranks);
        waiting.filter(|(id, sequence)| !sequence.is_held() && self.adapters.admit(**id, sequence)).find_map(
            |(&id, sequence)| {
                sequence.take_cached_scores(&mut self.scores);
                leaders.of(sequence).map_or(Some(id), |leader| line.begun.get(&leader).copied())
            },
        )
    }
}
