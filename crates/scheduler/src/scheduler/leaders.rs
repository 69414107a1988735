//! Which running sequence a waiting one should wait for, so that what they share is computed or fetched once.

use std::collections::BTreeMap;

use super::snapshots::UnwrittenSnapshot;
use crate::cache::Pool;
use crate::sequence::{Running, Sequence, SequenceId};

/// The running sequences that will soon have more of their prompts to share: pages, scores or snapshots.
pub(super) struct Leaders<'a> {
    runs: Vec<(SequenceId, &'a Running)>,
    snapshots: &'a [UnwrittenSnapshot],
    pool: &'a Pool,
}

impl<'a> Leaders<'a> {
    pub fn new(running: &'a BTreeMap<SequenceId, Running>, snapshots: &'a [UnwrittenSnapshot], pool: &'a Pool) -> Self {
        let leads = |run: &Running| run.is_parked() || run.pending() > 1 || run.sequence.is_scoring();
        let runs = running.iter().filter(|(_, run)| leads(run)).map(|(&id, run)| (id, run)).collect();
        Self { runs, snapshots, pool }
    }

    /// The one that lets a waiting sequence resume further on, if it waits.
    pub fn of(&self, sequence: &Sequence) -> Option<SequenceId> {
        let helps =
            |run: &Running| run.brings_pages_for(sequence, self.pool) || sequence.gets_next_scores_from(&run.sequence);
        let writer = self.snapshots.iter().find(|snapshot| snapshot.serves(sequence)).map(|snapshot| snapshot.owner);
        writer.or_else(|| self.runs.iter().find(|(_, run)| helps(run)).map(|&(id, _)| id))
    }
}
