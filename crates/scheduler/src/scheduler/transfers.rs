//! The scheduler's side of moving pages: sequences park until theirs have come, and leases hold those that are to go.

use std::ops::Range;

use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::Moves;

use super::Scheduler;
use crate::running::Running;
use crate::sequence::Sequence;
use crate::tier::Tier;
use crate::{CacheChange, Errand, SequenceId, Traffic};

impl Scheduler {
    /// Gives it slots in host memory. With `offload`, pages that leave the cache go there.
    pub fn add_slots(&mut self, slots: usize, offload: bool) {
        assert!(slots >= 2, "fetches and loans each need a slot");
        self.tier = Tier::new(slots);
        self.pool.evicted = offload.then(Vec::new);
    }

    /// From now on, [`Self::cache_changes`] tells what enters and leaves the cache.
    pub fn watch_cache(&mut self) {
        self.pool.changes = Some(Vec::new());
    }

    pub fn cache_changes(&mut self) -> Vec<CacheChange> {
        self.pool.changes.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// The copies to start after [`Self::plan`], before its step. They must be run.
    pub fn moves(&mut self) -> Option<Moves> {
        let parked = self.running.iter_mut().filter(|(_, run)| run.is_parked() && run.ticket().is_none());
        self.tier.moves(&mut self.pool, parked)
    }

    /// Whether a batch of moves is in flight.
    pub fn is_moving(&self) -> bool {
        self.tier.is_moving()
    }

    /// Whether it has a step to plan that the latest plan did not know of.
    pub fn has_arrivals(&self) -> bool {
        self.running.values().any(|run| run.is_new() && run.pending() > 0)
    }

    /// The oldest batch of moves has ended.
    pub fn moved(&mut self) {
        self.blocked = None;
        for (id, ticket, pages) in self.tier.moved(&mut self.pool) {
            if let Some(run) = self.running.get_mut(&id).filter(|run| run.ticket() == Some(ticket)) {
                run.arrive(pages, &mut self.pool);
            }
        }
    }

    pub fn errands(&mut self) -> Vec<Errand> {
        std::mem::take(&mut self.tier.errands)
    }

    /// Answers an [`Errand::Fetch`]: this many of its slots are written. If that is not all, the rest is computed here.
    pub fn fetched(&mut self, ticket: u64, pages: usize) {
        let Some((id, is_whole)) = self.tier.fetched(ticket, pages) else { return };
        if let Some(run) = self.running.get_mut(&id).filter(|run| run.ticket() == Some(ticket)) {
            run.sequence.is_remote &= is_whole;
            run.arrive(0, &mut self.pool);
        }
    }

    /// Asks for some pages of a request's lease. An [`Errand::Lend`] with the ticket that it returns will follow.
    pub fn borrow(&mut self, request: u64, pages: Range<usize>) -> u64 {
        let ticket = self.tier.ticket();
        self.tier.borrowers.push_back((ticket, request, pages));
        ticket
    }

    /// Answers an [`Errand::Lend`].
    pub fn repaid(&mut self, ticket: u64) {
        self.tier.repaid(ticket);
    }

    pub fn end_lease(&mut self, request: u64) {
        let pages = self.tier.leases.remove(&request).into_iter().flatten();
        pages.rev().for_each(|(page, _)| self.pool.release(page));
        self.blocked = None;
    }

    pub fn leases(&self) -> usize {
        self.tier.leases.len()
    }

    #[cfg(test)]
    pub(crate) fn holds_slots(&self) -> bool {
        self.tier.slots.free() < self.tier.slots.size()
    }

    pub fn traffic(&self) -> Traffic {
        self.tier.traffic
    }

    /// Holds the whole pages of a prompt that has just been computed.
    pub(super) fn lease(&mut self, id: SequenceId) {
        let Some(Running { sequence, pages, .. }) = self.running.get(&id) else { return };
        let whole = sequence.job.prompt.tokens.len() / PAGE_TOKENS;
        let leased: Vec<_> = pages.iter().copied().zip(sequence.keys(0).copied()).take(whole).collect();
        leased.iter().for_each(|(page, _)| self.pool.share(*page));
        assert!(self.tier.leases.insert(id.request, leased).is_none(), "a reply has one first token");
    }

    /// Whether pages that it could start from, after the `cached` ones, are on the host or at another worker.
    pub(super) fn can_await(&self, sequence: &Sequence, cached: usize) -> bool {
        let is_on_host = || sequence.keys(cached).next().is_some_and(|key| self.tier.slots.find(key).is_some());
        cached < sequence.borrowable() && (sequence.is_remote || is_on_host())
    }

    /// The first waiting sequence, but for those that are held, or can soon share what a parked one awaits.
    pub(super) fn next_in_line(&self) -> Option<SequenceId> {
        let parked = self.running.values().filter(|run| run.is_parked());
        let awaited: Vec<_> =
            parked.map(|run| (run.awaited().start, run.sequence.keys(run.awaited().start).next())).collect();
        let follows =
            |it: &Sequence| awaited.iter().any(|&(page, key)| page < it.borrowable() && it.keys(page).next() == key);
        self.waiting.iter().find(|(_, sequence)| !sequence.is_held() && !follows(sequence)).map(|(&id, _)| id)
    }
}
