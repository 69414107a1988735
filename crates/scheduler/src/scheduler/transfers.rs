//! The scheduler's side of moving pages: sequences park until theirs have come, and leases hold those that are to go.

use std::ops::Range;

use tokmill_runtime::Moves;

use super::Scheduler;
use crate::cache::{HostTier, Supply, Traffic, TransferTask};
use crate::sequence::Running;

fn awaits(run: &Running, ticket: u64) -> bool {
    run.parking.as_ref().is_some_and(|parking| parking.ticket == Some(ticket))
}

impl Scheduler {
    /// Gives it slots in host memory. With `offload`, pages that leave the cache go there.
    pub fn add_slots(&mut self, slots: usize, offload: bool) {
        assert!(slots >= 2, "fetches and loans each need a slot");
        self.host_tier = HostTier::new(slots);
        if offload {
            self.pool.watch_evictions();
        }
    }

    /// The copies to start after [`Self::plan`], before its step. They must be run.
    pub fn moves(&mut self) -> Option<Moves> {
        if !self.host_tier.has_slots() {
            return None;
        }
        let mut stranded = Vec::new();
        for (&id, run) in &mut self.running {
            let Some(parking) = run.parking.as_mut().filter(|parking| parking.ticket.is_none()) else { continue };
            let remote = run.sequence.is_remote.then_some(id.request);
            match self.host_tier.supply(parking, remote, &mut self.pool) {
                Supply::Coming => {}
                Supply::Unavailable if self.groups.is_plain() => run.resume_before_missing_pages(),
                Supply::Unavailable => stranded.push(id),
            }
        }
        // They lack a window or a snapshot wherever their pages stop. What has come is cached, so a new lookup makes the most of it.
        for id in stranded {
            self.has_unparked |= self.requeue(id);
        }
        self.host_tier.start_batch(&mut self.pool)
    }

    /// Whether a batch of moves is in flight.
    pub fn is_moving(&self) -> bool {
        self.host_tier.is_moving()
    }

    /// Whether it has a step to plan that the latest plan did not know of.
    pub fn has_arrivals(&self) -> bool {
        self.has_unparked || self.running.values().any(|run| run.is_new && run.pending() > 0)
    }

    /// The oldest batch of moves has ended.
    pub fn moved(&mut self) {
        self.blocked = None;
        for (ticket, pages) in self.host_tier.end_batch(&mut self.pool) {
            if let Some(run) = self.running.values_mut().find(|run| awaits(run, ticket)) {
                run.receive_pages(pages, &mut self.pool);
            }
        }
    }

    /// What is to be fetched or lent, since the last call.
    pub fn transfer_tasks(&mut self) -> Vec<TransferTask> {
        self.host_tier.take_tasks()
    }

    /// Answers a [`TransferTask::Fetch`]: this many of its slots are written. If that is not all, the rest is computed
    /// here.
    pub fn fetched(&mut self, ticket: u64, pages: usize) {
        let Some(is_whole) = self.host_tier.fetched(ticket, pages) else { return };
        if let Some(run) = self.running.values_mut().find(|run| awaits(run, ticket)) {
            run.sequence.is_remote &= is_whole;
            run.receive_pages(0, &mut self.pool);
        }
    }

    /// Asks for some pages of a request's lease. A [`TransferTask::Lend`] with the ticket that it returns will follow.
    pub fn borrow(&mut self, request: u64, pages: Range<usize>) -> u64 {
        self.host_tier.borrow(request, pages)
    }

    /// Answers a [`TransferTask::Lend`].
    pub fn end_loan(&mut self, ticket: u64) {
        self.host_tier.end_loan(ticket);
    }

    pub fn end_lease(&mut self, request: u64) {
        self.host_tier.end_lease(request, &mut self.pool);
        self.blocked = None;
    }

    pub fn leases(&self) -> usize {
        self.host_tier.leases().len()
    }

    pub fn traffic(&self) -> Traffic {
        self.host_tier.traffic()
    }

    #[cfg(test)]
    pub(crate) fn holds_slots(&self) -> bool {
        self.host_tier.holds_slots()
    }
}
