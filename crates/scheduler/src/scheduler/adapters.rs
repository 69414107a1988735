//! Which adapter each of the device's slots holds, and which waiting sequences may use them.
//!
//! Waiting sequences claim slots in order of rank. One whose adapter has none takes a slot that is idle, or else *closes*
//! one that is in use. A closed slot still admits the requests of that priority that had arrived by then, which keeps
//! batches full, and no later one. So it drains, and no adapter waits for ever.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokmill_program::Adapter;
use tokmill_runtime::AdapterSlot;

use super::Scheduler;
use crate::sequence::{Sequence, SequenceId};

type Digest = [u8; 32];

#[derive(Clone, Default)]
struct Slot {
    holds: Option<Digest>,
    /// The running sequences that have it.
    users: usize,
    /// When the last of them ended, in releases.
    last_used: u64,
    /// While it is closed: the last rank that it admits.
    closed_after: Option<SequenceId>,
}

#[derive(Default)]
pub(super) struct AdapterSlots {
    slots: Vec<Slot>,
    /// The slots whose copies are in flight, oldest first.
    loading: Vec<usize>,
    /// Those of the copies that the runner has not been told of.
    unstarted: Vec<(AdapterSlot, Arc<Adapter>)>,
    releases: u64,
    newest_request: u64,
    /// Whether [`AdapterNames`] may have.
    has_changed: bool,
}

/// The names of the adapters that sequences have.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AdapterNames {
    pub running: BTreeSet<Arc<str>>,
    pub waiting: BTreeSet<Arc<str>>,
}

fn weights(sequence: &Sequence) -> Option<&Arc<Adapter>> {
    sequence.job.adapter.as_ref().map(|adapter| &adapter.weights)
}

impl AdapterSlots {
    fn find(&self, adapter: &Adapter) -> Option<usize> {
        self.slots.iter().position(|slot| slot.holds == Some(adapter.digest))
    }

    /// For a sequence that comes, or one that goes without a slot.
    pub fn note(&mut self, id: SequenceId, sequence: &Sequence) {
        self.newest_request = self.newest_request.max(id.request);
        self.has_changed |= weights(sequence).is_some();
    }

    /// Whether a waiting sequence has what it needs of them.
    pub fn admit(&self, id: SequenceId, sequence: &Sequence) -> bool {
        let is_open = |index: usize| {
            !self.loading.contains(&index) && self.slots[index].closed_after.is_none_or(|last| id <= last)
        };
        weights(sequence).is_none_or(|adapter| self.find(adapter).is_some_and(is_open))
    }

    /// For a sequence that they [admit](Self::admit).
    pub fn take(&mut self, sequence: &Sequence) -> Option<AdapterSlot> {
        let index = self.find(weights(sequence)?).expect("its adapter has a slot");
        self.slots[index].users += 1;
        self.has_changed = true;
        Some(AdapterSlot(index as u32))
    }

    pub fn release(&mut self, slot: Option<AdapterSlot>) {
        let Some(AdapterSlot(index)) = slot else { return };
        self.has_changed = true;
        self.releases += 1;
        self.slots[index as usize].users -= 1;
        self.slots[index as usize].last_used = self.releases;
    }

    /// None may be in use.
    pub fn forget_all(&mut self) {
        self.slots.fill(Slot::default());
    }

    /// Gives each of the `wanted` adapters in turn its own slot, or one to wait for, until all slots are claimed.
    fn assign<'a>(&mut self, wanted: impl Iterator<Item = (SequenceId, &'a Arc<Adapter>)>) {
        let mut unclaimed: Vec<usize> = (0..self.slots.len()).collect();
        let mut seen = Vec::new();
        for (id, adapter) in wanted {
            if unclaimed.is_empty() {
                break;
            }
            if seen.contains(&adapter.digest) {
                continue;
            }
            seen.push(adapter.digest);
            if let Some(own) = self.find(adapter) {
                // If it is claimed already, an adapter of better rank has closed it.
                if unclaimed.contains(&own) {
                    self.slots[own].closed_after = None;
                }
                unclaimed.retain(|&index| index != own);
                continue;
            }
            // One that is closed already comes before any other in use, or none might ever drain.
            let cost = |&index: &usize| {
                let Slot { holds, users, last_used, closed_after } = self.slots[index];
                let is_busy = users > 0 || self.loading.contains(&index);
                (is_busy, holds.is_some(), closed_after.is_none(), users, last_used, index)
            };
            let (is_busy, .., index) = unclaimed.iter().map(cost).min().expect("one is unclaimed");
            unclaimed.retain(|&other| other != index);
            if is_busy {
                let newest = SequenceId { request: self.newest_request, choice: usize::MAX, ..id };
                let last = self.slots[index].closed_after.get_or_insert(newest);
                *last = newest.min(*last);
            } else {
                self.slots[index] = Slot { holds: Some(adapter.digest), ..Slot::default() };
                self.loading.push(index);
                self.unstarted.push((AdapterSlot(index as u32), adapter.clone()));
            }
        }
        for index in unclaimed {
            self.slots[index].closed_after = None;
        }
    }
}

impl Scheduler {
    /// Gives it slots for adapters, as many as the runner has.
    pub fn with_adapter_slots(self, count: usize) -> Self {
        Self { adapters: AdapterSlots { slots: vec![Slot::default(); count], ..AdapterSlots::default() }, ..self }
    }

    pub(super) fn assign_adapter_slots(&mut self) {
        if !self.adapters.slots.is_empty() {
            let waiting = self.waiting.iter().filter(|(_, sequence)| !sequence.is_held());
            self.adapters.assign(waiting.filter_map(|(&id, sequence)| Some((id, weights(sequence)?))));
        }
    }

    /// The adapters to start loading after [`Self::plan`]. They must be loaded. Its step uses none of their slots.
    pub fn adapter_loads(&mut self) -> Vec<(AdapterSlot, Arc<Adapter>)> {
        std::mem::take(&mut self.adapters.unstarted)
    }

    pub fn is_loading_adapter(&self) -> bool {
        !self.adapters.loading.is_empty()
    }

    /// The oldest load has ended.
    pub fn adapter_loaded(&mut self) {
        self.adapters.loading.remove(0);
    }

    /// `None` if no sequence with an adapter has come, gone or changed its queue since the last call.
    pub fn changed_adapter_names(&mut self) -> Option<AdapterNames> {
        if !std::mem::take(&mut self.adapters.has_changed) {
            return None;
        }
        let name = |sequence: &Sequence| Some(sequence.job.adapter.as_ref()?.name.clone());
        Some(AdapterNames {
            running: self.running.values().filter_map(|run| name(&run.sequence)).collect(),
            waiting: self.waiting.values().chain(self.suspended.values()).filter_map(name).collect(),
        })
    }
}
