//! The host memory that requests share, for whatever takes far more than the bytes that asked for it.
//!
//! A request has some memory of its own, and holds a [`Reservation`] on a [`Budget`] for the rest. A budget has a pool
//! for each size of reservation, so a small one never waits for a large one.
//!
//! Whoever waits for memory holds nothing that a holder of memory may wait for: no other reservation, no worker
//! thread, and no place in a stage. So every wait ends.

use std::sync::{Arc, Mutex};

use futures_util::future::select_all;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::error::{Error, lock};

/// For sizes that are known before the work starts, which can wait: logprobs, pictures, sound and compiled grammars.
pub static PLANNED: Budget = Budget::new();
/// For what grows while tokens are drawn, and cannot wait: grammars' automata, and output that is not read. It is apart
/// so that a queue for the other budget fails no running request.
pub(crate) static GROWING: Budget = Budget::new();

/// They share out the machine, so a process has one of each.
#[derive(Debug)]
pub struct Budget([Pool; 3]);

#[derive(Debug)]
struct Pool {
    /// The largest reservation that it takes. One that is larger than the whole pool has it alone.
    largest: usize,
    capacity: usize,
    /// One permit for each byte.
    free: Semaphore,
}

impl Pool {
    const fn new(largest: usize, capacity: usize) -> Self {
        Self { largest, capacity, free: Semaphore::const_new(capacity) }
    }

    fn permits(&self, bytes: usize) -> u32 {
        bytes.min(self.capacity) as u32
    }
}

impl Budget {
    pub(crate) const fn new() -> Self {
        Self([Pool::new(2 << 20, 16 << 20), Pool::new(48 << 20, 48 << 20), Pool::new(usize::MAX, 160 << 20)])
    }

    /// An empty reservation, whose first `own_bytes` will not count.
    pub fn reservation(&'static self, own_bytes: usize) -> Reservation {
        Reservation { budget: self, own_bytes, held: Arc::default() }
    }

    /// An empty reservation for a request that came in `sent_bytes`.
    pub fn for_request(&'static self, sent_bytes: usize) -> Reservation {
        self.reservation(sent_bytes.saturating_mul(8).saturating_add(256 << 10))
    }

    fn pools_for(&self, bytes: usize) -> impl Iterator<Item = &Pool> {
        self.0.iter().filter(move |pool| bytes <= pool.largest)
    }
}

/// Its clones are the same reservation, which ends with the last of them.
#[derive(Clone, Debug)]
pub struct Reservation {
    budget: &'static Budget,
    own_bytes: usize,
    held: Arc<Mutex<Option<(&'static Pool, SemaphorePermit<'static>)>>>,
}

impl Reservation {
    /// Makes it at least this large, if that needs no wait.
    pub fn try_grow_to(&self, bytes: usize) -> Result<(), Error> {
        let shared = bytes.saturating_sub(self.own_bytes);
        if shared == 0 {
            return Ok(());
        }
        let mut held = lock(&self.held);
        if let Some((pool, permit)) = held.as_mut().filter(|(pool, _)| shared <= pool.largest) {
            let missing = pool.permits(shared).saturating_sub(permit.num_permits() as u32);
            if let Ok(more) = pool.free.try_acquire_many(missing) {
                permit.merge(more);
                return Ok(());
            }
        }
        let take = |pool: &'static Pool| Some((pool, pool.free.try_acquire_many(pool.permits(shared)).ok()?));
        *held = Some(self.budget.pools_for(shared).find_map(take).ok_or(Error::Overloaded)?);
        Ok(())
    }

    /// Makes it at least this large. If it has to wait, it first gives back what it has.
    pub async fn grow_to(&self, bytes: usize) {
        if self.try_grow_to(bytes).is_ok() {
            return;
        }
        self.shrink_to(0);
        let shared = bytes - self.own_bytes;
        let wait = |pool: &'static Pool| {
            Box::pin(
                async move { (pool, pool.free.acquire_many(pool.permits(shared)).await.expect("it is never closed")) },
            )
        };
        let waits: Vec<_> = self.budget.pools_for(shared).map(wait).collect();
        let (first, ..) = select_all(waits).await;
        *lock(&self.held) = Some(first);
    }

    pub fn shrink_to(&self, bytes: usize) {
        if let Some((_, permit)) = &mut *lock(&self.held) {
            let spare = permit.num_permits().saturating_sub(bytes.saturating_sub(self.own_bytes));
            drop(permit.split(spare));
        }
    }

    /// Whether this much needs nothing of the budget.
    pub fn is_own(&self, bytes: usize) -> bool {
        bytes <= self.own_bytes
    }

    /// Whether it has any of the budget.
    pub fn is_shared(&self) -> bool {
        lock(&self.held).as_ref().is_some_and(|(_, permit)| permit.num_permits() > 0)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const MIB: usize = 1 << 20;

    fn take(budget: &'static Budget, bytes: usize) -> Option<Reservation> {
        let reservation = budget.reservation(0);
        reservation.try_grow_to(bytes).ok().map(|()| reservation)
    }

    #[test]
    fn reservations_of_one_size_fill_the_budget_and_leave_room_for_smaller_ones() {
        static BUDGET: Budget = Budget::new();
        for (size, count, smaller) in [(500 * MIB, 1, 48 * MIB), (60 * MIB, 2, 48 * MIB), (4 * MIB, 52, 2 * MIB)] {
            let held: Vec<_> = std::iter::from_fn(|| take(&BUDGET, size)).collect();
            assert_eq!(held.len(), count);
            let late = BUDGET.reservation(0);
            let mut waiting = Box::pin(late.grow_to(size));
            assert!(waiting.as_mut().now_or_never().is_none());
            assert!(take(&BUDGET, smaller).is_some());
            drop(held);
            assert!(waiting.now_or_never().is_some() && late.is_shared());
        }
    }

    #[test]
    fn a_request_needs_no_budget_for_memory_in_proportion_to_its_size() {
        static BUDGET: Budget = Budget::new();
        let _all: Vec<_> = std::iter::from_fn(|| take(&BUDGET, MIB)).collect();
        assert_eq!(BUDGET.for_request(MIB).try_grow_to(8 * MIB), Ok(()));
        assert_eq!(BUDGET.for_request(MIB).try_grow_to(9 * MIB), Err(Error::Overloaded));
    }

    #[test]
    fn a_reservation_grows_from_pool_to_pool_and_gives_back_what_it_no_longer_needs() {
        static BUDGET: Budget = Budget::new();
        let free = || BUDGET.0.each_ref().map(|pool| pool.free.available_permits() / MIB);
        let reservation = BUDGET.reservation(MIB);
        for (bytes, expected) in [(2, [15, 48, 160]), (3, [14, 48, 160]), (11, [16, 38, 160]), (101, [16, 48, 60])] {
            reservation.try_grow_to(bytes * MIB).unwrap();
            assert_eq!(free(), expected);
        }
        let clone = reservation.clone();
        reservation.shrink_to(11 * MIB);
        drop(reservation);
        assert_eq!(free(), [16, 48, 150]);
        drop(clone);
        assert_eq!(free(), [16, 48, 160]);
    }
}
