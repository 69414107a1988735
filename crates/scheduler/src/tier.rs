//! Pages in host memory: a second prefix cache, through which pages also go to and come from other workers.
//!
//! A slot's key is published when the copy into it is planned. Batches run in order, so no later copy can find it empty.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use tokmill_runtime::{Moves, PageId, Slot};

use crate::SequenceId;
use crate::job::PageKey;
use crate::pool::Pool;
use crate::running::Running;

/// What others must do or hear of. Each `ticket` is answered once, through the scheduler.
#[derive(Clone, Debug, PartialEq)]
pub enum Errand {
    /// Write these pages of a sequence's prompt, from the worker that computed them, to the slots.
    Fetch { ticket: u64, owner: SequenceId, first: usize, slots: Vec<Slot> },
    /// The first pages that a borrower asked for can be read from these slots. There are none if its lease is gone.
    Lend { ticket: u64, slots: Vec<Slot> },
}

/// Pages so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub saved: u64,
    pub loaded: u64,
    pub fetched: u64,
    pub lent: u64,
}

/// What a batch of moves holds until it ends.
#[derive(Default)]
struct Batch {
    pages: Vec<PageId>,
    slots: Vec<PageId>,
    /// Each sequence that it loads for, with its ticket and the number of pages.
    loads: Vec<(SequenceId, u64, usize)>,
    loans: Vec<u64>,
}

struct Fetch {
    owner: SequenceId,
    slots: Vec<PageId>,
    /// Emptied if the weights change meanwhile.
    keys: Vec<PageKey>,
}

pub(crate) struct Tier {
    /// Its pages are slots.
    pub slots: Pool,
    batches: VecDeque<Batch>,
    fetches: BTreeMap<u64, Fetch>,
    /// The prompt pages that each request holds for another worker.
    pub leases: BTreeMap<u64, Vec<(PageId, PageKey)>>,
    /// Borrowers that wait for slots, each with its ticket and lease.
    pub borrowers: VecDeque<(u64, u64, Range<usize>)>,
    loans: BTreeMap<u64, Vec<PageId>>,
    tickets: u64,
    /// A page that may be on its way to a slot has been given up in a way that `evicted` does not show.
    is_urgent: bool,
    pub errands: Vec<Errand>,
    pub traffic: Traffic,
}

fn slots(pages: &[PageId]) -> Vec<Slot> {
    pages.iter().map(|page| Slot(page.0)).collect()
}

impl Tier {
    pub fn new(slots: usize) -> Self {
        Self {
            slots: Pool::new(slots),
            batches: VecDeque::new(),
            fetches: BTreeMap::new(),
            leases: BTreeMap::new(),
            borrowers: VecDeque::new(),
            loans: BTreeMap::new(),
            tickets: 0,
            is_urgent: false,
            errands: Vec::new(),
            traffic: Traffic::default(),
        }
    }

    pub fn ticket(&mut self) -> u64 {
        self.tickets += 1;
        self.tickets
    }

    pub fn is_moving(&self) -> bool {
        !self.batches.is_empty()
    }

    pub fn forget(&mut self, key: &PageKey) {
        self.slots.forget(key);
        self.is_urgent = self.is_moving();
    }

    pub fn forget_all(&mut self) {
        self.slots.forget_all();
        self.fetches.values_mut().for_each(|fetch| fetch.keys.clear());
        self.is_urgent = self.is_moving();
    }

    /// The copies that follow from the latest plan, and that go before its step.
    pub fn moves<'a>(
        &mut self,
        pool: &mut Pool,
        parked: impl Iterator<Item = (&'a SequenceId, &'a mut Running)>,
    ) -> Option<Moves> {
        let (mut moves, mut batch) =
            (Moves { urgent: std::mem::take(&mut self.is_urgent), ..Moves::default() }, Batch::default());
        // Loads take their slots first, so that no save evicts what they came for.
        parked.for_each(|(&id, run)| self.supply(id, run, pool, &mut moves, &mut batch));
        for (page, key) in pool.take_evicted() {
            let slot = self.save(page, key, &mut moves, &mut batch);
            moves.urgent |= slot.is_some_and(|slot| self.slots.is_held(slot));
        }
        while let Some((ticket, lease, wanted)) = self.borrowers.pop_front() {
            if !self.lend(ticket, lease, wanted.clone(), pool, &mut moves, &mut batch) {
                self.borrowers.push_front((ticket, lease, wanted));
                break;
            }
        }
        // Pages that are soon to be evicted are saved ahead, so that steps seldom wait.
        while self.slots.free() > self.slots.size() / 2
            && let Some((page, key)) = pool.next_to_go(self.slots.size() / 2)
        {
            self.save(page, key, &mut moves, &mut batch);
        }
        self.traffic.saved += moves.saves.len() as u64;
        self.traffic.loaded += moves.loads.len() as u64;
        let is_needed = moves.urgent || !batch.slots.is_empty() || !batch.loans.is_empty();
        is_needed.then(|| self.batches.push_back(batch)).map(|()| moves)
    }

    /// The slot that has this page or is about to, unless all slots are busy.
    fn save(&mut self, page: PageId, key: PageKey, moves: &mut Moves, batch: &mut Batch) -> Option<PageId> {
        if let Some(slot) = self.slots.find(&key) {
            self.slots.share(slot);
            self.slots.release(slot);
            return Some(slot);
        }
        let slot = self.slots.take()?;
        self.slots.publish(slot, key);
        moves.saves.push((page, Slot(slot.0)));
        batch.slots.push(slot);
        Some(slot)
    }

    /// Loads the next pages that a parked sequence awaits, or else asks for them.
    fn supply(&mut self, id: SequenceId, run: &mut Running, pool: &mut Pool, moves: &mut Moves, batch: &mut Batch) {
        let (wanted, ticket) = (run.awaited(), self.ticket());
        let keys: Vec<_> = run.sequence.keys(wanted.start).take(wanted.len()).copied().collect();
        let found: Vec<_> = keys.iter().map_while(|key| self.slots.find(key)).collect();
        for (&page, &slot) in run.pages[wanted.clone()].iter().zip(&found) {
            pool.share(page);
            self.slots.share(slot);
            batch.pages.push(page);
            batch.slots.push(slot);
            moves.loads.push((page, Slot(slot.0)));
        }
        if !found.is_empty() {
            batch.loads.push((id, ticket, found.len()));
            return run.await_ticket(ticket);
        }
        if !run.sequence.is_remote {
            return run.stop_awaiting();
        }
        // Half the slots stay free of fetches, so that two workers that wait for each other can still lend.
        let fetching: usize = self.fetches.values().map(|fetch| fetch.slots.len()).sum();
        let most = keys.len().min((self.slots.size() / 2).saturating_sub(fetching));
        let taken: Vec<_> = (0..most).map_while(|_| self.slots.take()).collect();
        if !taken.is_empty() {
            self.errands.push(Errand::Fetch { ticket, owner: id, first: wanted.start, slots: slots(&taken) });
            self.fetches.insert(ticket, Fetch { owner: id, slots: taken, keys });
            run.await_ticket(ticket);
        }
    }

    /// Returns whether the borrower is served, or else must wait for a slot.
    fn lend(
        &mut self,
        ticket: u64,
        lease: u64,
        wanted: Range<usize>,
        pool: &mut Pool,
        moves: &mut Moves,
        batch: &mut Batch,
    ) -> bool {
        let leased = self.leases.get(&lease).and_then(|pages| pages.get(wanted)).unwrap_or_default().to_vec();
        let mut loan = Vec::new();
        for &(page, key) in leased.iter().take(self.slots.size() / 2) {
            let Some(slot) = self.save(page, key, moves, batch) else { break };
            self.slots.share(slot);
            loan.push(slot);
            pool.share(page);
            batch.pages.push(page);
        }
        let is_served = leased.is_empty() || !loan.is_empty();
        if is_served {
            self.traffic.lent += loan.len() as u64;
            self.loans.insert(ticket, loan);
            batch.loans.push(ticket);
        }
        is_served
    }

    /// Ends the oldest batch. Gives each sequence that it loaded for, with its ticket and the number of pages.
    pub fn moved(&mut self, pool: &mut Pool) -> Vec<(SequenceId, u64, usize)> {
        let batch = self.batches.pop_front().expect("a batch is in flight");
        batch.pages.into_iter().for_each(|page| pool.release(page));
        batch.slots.into_iter().for_each(|slot| self.slots.release(slot));
        let lend = |ticket| Errand::Lend { ticket, slots: slots(&self.loans[&ticket]) };
        self.errands.extend(batch.loans.into_iter().map(lend));
        batch.loads
    }

    /// The first `count` slots of a fetch are written. Gives its owner, and whether that was all of them.
    pub fn fetched(&mut self, ticket: u64, count: usize) -> Option<(SequenceId, bool)> {
        let Fetch { owner, slots, keys } = self.fetches.remove(&ticket)?;
        slots.iter().zip(keys).take(count).for_each(|(&slot, key)| _ = self.slots.publish(slot, key));
        slots.iter().rev().for_each(|&slot| self.slots.release(slot));
        self.traffic.fetched += count as u64;
        Some((owner, count == slots.len()))
    }

    pub fn repaid(&mut self, ticket: u64) {
        self.loans.remove(&ticket).into_iter().flatten().for_each(|slot| self.slots.release(slot));
    }
}
