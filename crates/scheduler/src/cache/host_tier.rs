//! Pages in host memory: a second prefix cache, through which pages also go to and come from other workers.
//!
//! A slot's key is published when the copy into it is planned. Batches run in order, so no later copy can find it empty.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use tokmill_runtime::{Moves, PageId, Slot};

use super::groups::Place;
use super::key::PageKey;
use super::pool::Pool;

/// Work for whoever talks to other workers. Each `ticket` is answered once, through the scheduler. A transfer numbers
/// the pages that it takes to resume at the end of its prompt, in an order that both workers know.
#[derive(Clone, Debug, PartialEq)]
pub enum TransferTask {
    /// Write a request's pages from number `first` on, from the worker that computed them, to the slots.
    Fetch { ticket: u64, request: u64, first: usize, slots: Vec<Slot> },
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

/// A page that a sequence holds, and whose contents are still to come.
pub(crate) struct MissingPage {
    /// What a transfer knows it by.
    pub number: usize,
    pub place: Place,
    pub page: PageId,
    pub key: PageKey,
}

/// What a parked sequence waits for.
pub(crate) struct Parking {
    /// In the order in which they come.
    pub missing: VecDeque<MissingPage>,
    /// That of the load or the fetch that is under way.
    pub ticket: Option<u64>,
}

#[derive(PartialEq)]
pub(crate) enum Supply {
    /// Its next pages are on their way, or will be once slots are free.
    Coming,
    Unavailable,
}

/// A batch of moves, and what it holds until it ends.
#[derive(Default)]
struct Batch {
    moves: Moves,
    pages: Vec<PageId>,
    slots: Vec<PageId>,
    /// The ticket of each load, with its number of pages.
    loads: Vec<(u64, usize)>,
    loans: Vec<u64>,
}

struct Fetch {
    slots: Vec<PageId>,
    /// Emptied if the weights change meanwhile.
    keys: Vec<PageKey>,
}

/// Another worker's wish for some pages of a lease.
struct Borrower {
    ticket: u64,
    lease: u64,
    pages: Range<usize>,
}

pub(crate) struct HostTier {
    /// Its pages are slots.
    slots: Pool,
    /// The batch that is being planned.
    next: Batch,
    in_flight: VecDeque<Batch>,
    fetches: BTreeMap<u64, Fetch>,
    /// The prompt pages that each request holds for another worker.
    leases: BTreeMap<u64, Vec<(PageId, PageKey)>>,
    /// Those that wait for slots.
    borrowers: VecDeque<Borrower>,
    loans: BTreeMap<u64, Vec<PageId>>,
    tickets: u64,
    tasks: Vec<TransferTask>,
    traffic: Traffic,
}

fn as_slots(pages: &[PageId]) -> Vec<Slot> {
    pages.iter().map(|page| Slot(page.0)).collect()
}

impl HostTier {
    pub fn new(slots: usize) -> Self {
        Self {
            slots: Pool::new(slots),
            next: Batch::default(),
            in_flight: VecDeque::new(),
            fetches: BTreeMap::new(),
            leases: BTreeMap::new(),
            borrowers: VecDeque::new(),
            loans: BTreeMap::new(),
            tickets: 0,
            tasks: Vec::new(),
            traffic: Traffic::default(),
        }
    }

    fn ticket(&mut self) -> u64 {
        self.tickets += 1;
        self.tickets
    }

    pub fn has_slots(&self) -> bool {
        self.slots.size() > 0
    }

    #[cfg(test)]
    pub fn holds_slots(&self) -> bool {
        self.slots.free() < self.slots.size()
    }

    pub fn has(&self, key: &PageKey) -> bool {
        self.slots.find(key).is_some()
    }

    pub fn is_moving(&self) -> bool {
        !self.in_flight.is_empty()
    }

    pub fn traffic(&self) -> Traffic {
        self.traffic
    }

    pub fn take_tasks(&mut self) -> Vec<TransferTask> {
        std::mem::take(&mut self.tasks)
    }

    /// The device forgets the key too. Its page may be on its way to a slot, so the next step must wait for that.
    pub fn forget(&mut self, key: &PageKey) {
        self.slots.forget(key);
        self.next.moves.urgent = self.is_moving();
    }

    pub fn forget_all(&mut self) {
        self.slots.forget_all();
        for fetch in self.fetches.values_mut() {
            fetch.keys.clear();
        }
        self.next.moves.urgent = self.is_moving();
    }

    /// Loads the next pages that a parked sequence lacks. If the host lacks them too, it asks the worker that computed
    /// the `remote` request. This goes before [`Self::start_batch`], so that no save evicts what a load came for.
    pub fn supply(&mut self, parking: &mut Parking, remote: Option<u64>, pool: &mut Pool) -> Supply {
        parking.ticket = self.load(&parking.missing, pool);
        if parking.ticket.is_none() {
            let Some(request) = remote else { return Supply::Unavailable };
            parking.ticket = self.fetch(&parking.missing, request);
        }
        Supply::Coming
    }

    fn load(&mut self, missing: &VecDeque<MissingPage>, pool: &mut Pool) -> Option<u64> {
        let mut count = 0;
        for &MissingPage { page, key, .. } in missing {
            let Some(slot) = self.slots.find(&key) else { break };
            pool.share(page);
            self.slots.share(slot);
            self.next.pages.push(page);
            self.next.slots.push(slot);
            self.next.moves.loads.push((page, Slot(slot.0)));
            count += 1;
        }
        let ticket = (count > 0).then(|| self.ticket())?;
        self.next.loads.push((ticket, count));
        Some(ticket)
    }

    /// Asks for the first run of missing pages, or for as much of it as there are slots.
    fn fetch(&mut self, missing: &VecDeque<MissingPage>, request: u64) -> Option<u64> {
        // Half the slots stay free of fetches, so that two workers that wait for each other can still lend.
        let fetching: usize = self.fetches.values().map(|fetch| fetch.slots.len()).sum();
        let most = (self.slots.size() / 2).saturating_sub(fetching);
        let first = missing.front()?.number;
        let run = missing.iter().zip(first..).take_while(|(page, number)| page.number == *number);
        let (slots, keys): (Vec<_>, Vec<_>) =
            run.take(most).map_while(|(page, _)| Some((self.slots.take()?, page.key))).unzip();
        let ticket = (!slots.is_empty()).then(|| self.ticket())?;
        self.tasks.push(TransferTask::Fetch { ticket, request, first, slots: as_slots(&slots) });
        self.fetches.insert(ticket, Fetch { slots, keys });
        Some(ticket)
    }

    /// The first `count` slots of a fetch are written. Returns whether that was all of them, if the fetch was open.
    pub fn fetched(&mut self, ticket: u64, count: usize) -> Option<bool> {
        let Fetch { slots, keys } = self.fetches.remove(&ticket)?;
        for (&slot, key) in slots.iter().zip(keys).take(count) {
            self.slots.publish(slot, key);
        }
        for &slot in slots.iter().rev() {
            self.slots.release(slot);
        }
        self.traffic.fetched += count as u64;
        Some(count == slots.len())
    }

    /// The copies that follow from the latest plan, and that go before its step.
    pub fn start_batch(&mut self, pool: &mut Pool) -> Option<Moves> {
        for (page, key) in pool.take_evicted() {
            // A slot that is held may still be waiting for this page, which the next step overwrites.
            let slot = self.save(page, key);
            self.next.moves.urgent |= slot.is_some_and(|slot| self.slots.is_held(slot));
        }
        while let Some(borrower) = self.borrowers.pop_front() {
            if !self.lend(&borrower, pool) {
                self.borrowers.push_front(borrower);
                break;
            }
        }
        // Pages that are soon to be evicted are saved ahead, so that steps seldom wait.
        while self.slots.free() > self.slots.size() / 2
            && let Some((page, key)) = pool.next_to_evict(self.slots.size() / 2)
        {
            self.save(page, key);
        }
        if !self.next.moves.urgent && self.next.slots.is_empty() && self.next.loans.is_empty() {
            return None;
        }
        let moves = std::mem::take(&mut self.next.moves);
        self.traffic.saved += moves.saves.len() as u64;
        self.traffic.loaded += moves.loads.len() as u64;
        self.in_flight.push_back(std::mem::take(&mut self.next));
        Some(moves)
    }

    /// Ends the oldest batch. Gives the ticket of each of its loads, with the number of pages.
    pub fn end_batch(&mut self, pool: &mut Pool) -> Vec<(u64, usize)> {
        let batch = self.in_flight.pop_front().expect("a batch is in flight");
        for page in batch.pages {
            pool.release(page);
        }
        for slot in batch.slots {
            self.slots.release(slot);
        }
        for ticket in batch.loans {
            self.tasks.push(TransferTask::Lend { ticket, slots: as_slots(&self.loans[&ticket]) });
        }
        batch.loads
    }

    /// The slot that has this page or is about to, unless all slots are busy.
    fn save(&mut self, page: PageId, key: PageKey) -> Option<PageId> {
        if let Some(slot) = self.slots.find(&key) {
            self.slots.keep(&key);
            return Some(slot);
        }
        let slot = self.slots.take()?;
        self.slots.publish(slot, key);
        self.next.moves.saves.push((page, Slot(slot.0)));
        self.next.slots.push(slot);
        Some(slot)
    }

    /// Holds a request's pages for another worker, in the order of their numbers.
    pub fn lease(&mut self, request: u64, pages: Vec<(PageId, PageKey)>, pool: &mut Pool) {
        for &(page, _) in &pages {
            pool.share(page);
        }
        let earlier = self.leases.insert(request, pages);
        assert!(earlier.is_none(), "a reply has one first token");
    }

    /// The requests that have one.
    pub fn leases(&self) -> impl ExactSizeIterator<Item = u64> {
        self.leases.keys().copied()
    }

    pub fn end_lease(&mut self, request: u64, pool: &mut Pool) {
        for (page, _) in self.leases.remove(&request).unwrap_or_default().into_iter().rev() {
            pool.release(page);
        }
    }

    /// Returns the ticket of the [`TransferTask::Lend`] that will follow.
    pub fn borrow(&mut self, lease: u64, pages: Range<usize>) -> u64 {
        let ticket = self.ticket();
        self.borrowers.push_back(Borrower { ticket, lease, pages });
        ticket
    }

    /// Returns whether the borrower is served, or else must wait for a slot.
    fn lend(&mut self, borrower: &Borrower, pool: &mut Pool) -> bool {
        let lease = self.leases.get(&borrower.lease);
        let wanted = lease.and_then(|pages| pages.get(borrower.pages.clone())).unwrap_or_default().to_vec();
        let mut loan = Vec::new();
        for &(page, key) in wanted.iter().take(self.slots.size() / 2) {
            let Some(slot) = self.save(page, key) else { break };
            self.slots.share(slot);
            loan.push(slot);
            pool.share(page);
            self.next.pages.push(page);
        }
        let is_served = wanted.is_empty() || !loan.is_empty();
        if is_served {
            self.traffic.lent += loan.len() as u64;
            self.loans.insert(borrower.ticket, loan);
            self.next.loans.push(borrower.ticket);
        }
        is_served
    }

    pub fn end_loan(&mut self, ticket: u64) {
        for slot in self.loans.remove(&ticket).unwrap_or_default() {
            self.slots.release(slot);
        }
    }
}
