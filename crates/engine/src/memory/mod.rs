//! The host memory that requests share, for whatever takes far more than the bytes that asked for it.
//!
//! A request has some memory of its own, and holds a [`Reservation`] on a [`Budget`] for the rest. A budget has a pool
//! for each size of reservation, so a small one never waits for a large one.
//!
//! Whoever waits for memory holds nothing that a holder of that memory may wait for: no other reservation on the budget,
//! no worker thread, and no place in a stage. So every wait ends.

mod trim;

use std::sync::{Arc, LazyLock, Mutex};

use futures_util::future::select_all;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokmill_program::PAGE_TOKENS;

pub use self::trim::give_back_freed;
use crate::error::{Error, lock};
use crate::settings::Info;

const SHARED_BYTES: usize = 208 << 20;
/// The most that the embeddings of one model's pictures take.
const EMBEDDING_BYTES: usize = 4 << 30;

/// For logprobs, pixels, sound, grammars, long words and unread output. It shares out the machine, so a process has one.
pub static SHARED: LazyLock<Budget> = LazyLock::new(Budget::default);

/// Its clones are the same budget.
#[derive(Clone, Debug)]
pub struct Budget {
    small: Pool,
    medium: Pool,
    large: Pool,
    /// Whether what reservations give back has been freed, so that the system can have it.
    is_freed: bool,
}

#[derive(Clone, Debug)]
struct Pool {
    /// The largest reservation that it takes.
    largest: usize,
    capacity: usize,
    /// One permit for each byte.
    free: Arc<Semaphore>,
}

impl Pool {
    fn new(largest: usize, capacity: usize) -> Self {
        Self { largest, capacity, free: Semaphore::new(capacity).into() }
    }

    /// Takes at most the whole pool, with the permits that the caller has already.
    fn try_take(&self, bytes: usize, held: usize) -> Option<OwnedSemaphorePermit> {
        self.free.clone().try_acquire_many_owned(bytes.min(self.capacity).saturating_sub(held) as u32).ok()
    }

    async fn take(&self, bytes: usize) -> OwnedSemaphorePermit {
        self.free.clone().acquire_many_owned(bytes.min(self.capacity) as u32).await.expect("it is never closed")
    }

    fn gave(&self, permit: &OwnedSemaphorePermit) -> bool {
        Arc::ptr_eq(&self.free, permit.semaphore())
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self::new(SHARED_BYTES)
    }
}

impl Budget {
    /// It has `bytes` for reservations of any size, and a thirteenth more that only small ones get.
    fn new(bytes: usize) -> Self {
        let part = bytes / 13;
        Self {
            small: Pool::new(part / 8, part),
            medium: Pool::new(3 * part, 3 * part),
            large: Pool::new(usize::MAX, bytes - 3 * part),
            is_freed: true,
        }
    }

    /// For the embeddings of an engine's open requests, which keep them in case they are preempted. One picture of a
    /// large model can outgrow [`SHARED`]. So like KV they are sized with the model: for the tokens that the engine holds.
    pub fn for_embeddings(info: &Info, token_bytes: usize) -> Self {
        let tokens = (info.pages * PAGE_TOKENS).max(info.max_model_len);
        // Embeddings stay in the cache of pictures.
        Self { is_freed: false, ..Self::new(tokens.saturating_mul(token_bytes).min(EMBEDDING_BYTES)) }
    }

    /// The most that one reservation takes of it, however large that is.
    pub fn most_bytes(&self) -> usize {
        self.medium.capacity + self.large.capacity
    }

    /// An empty reservation, whose first `own_bytes` will not count.
    pub fn reservation(&self, own_bytes: usize) -> Reservation {
        Reservation(Arc::new(Inner { budget: self.clone(), own_bytes, held: Mutex::default() }))
    }

    /// An empty reservation for a request that came in `sent_bytes`.
    pub fn for_request(&self, sent_bytes: usize) -> Reservation {
        self.reservation(sent_bytes.saturating_mul(8).saturating_add(256 << 10))
    }

    fn pools_for(&self, bytes: usize) -> impl Iterator<Item = &Pool> {
        [&self.small, &self.medium, &self.large].into_iter().filter(move |pool| bytes <= pool.largest)
    }

    /// What the large pool has no room for. It comes from the medium one.
    fn overflow(&self, bytes: usize) -> usize {
        bytes.saturating_sub(self.large.capacity)
    }
}

/// Its clones are the same reservation, which ends with the last of them.
#[derive(Clone, Debug)]
pub struct Reservation(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    budget: Budget,
    own_bytes: usize,
    held: Mutex<Option<Held>>,
}

#[derive(Debug)]
struct Held {
    main: OwnedSemaphorePermit,
    overflow: OwnedSemaphorePermit,
}

impl Inner {
    fn shrink_to(&self, bytes: usize) {
        let shared = bytes.saturating_sub(self.own_bytes);
        if let Some(Held { main, overflow }) = &mut *lock(&self.held) {
            for (permit, kept) in [(main, shared), (overflow, self.budget.overflow(shared))] {
                let spare = permit.num_permits().saturating_sub(kept);
                if self.budget.is_freed {
                    trim::count_freed(spare);
                }
                drop(permit.split(spare));
            }
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

impl Reservation {
    /// Makes it at least this large, if that needs no wait.
    pub fn try_grow_to(&self, bytes: usize) -> Result<(), Error> {
        let Inner { budget, own_bytes, held } = &*self.0;
        let shared = bytes.saturating_sub(*own_bytes);
        if shared == 0 {
            return Ok(());
        }
        let mut held = lock(held);
        let overflow = |held| budget.medium.try_take(budget.overflow(shared), held).ok_or(Error::Overloaded);
        if let Some(held) = &mut *held
            && let Some(pool) = budget.pools_for(shared).find(|pool| pool.gave(&held.main))
            && let Some(more) = pool.try_take(shared, held.main.num_permits())
        {
            held.overflow.merge(overflow(held.overflow.num_permits())?);
            held.main.merge(more);
            return Ok(());
        }
        let main = budget.pools_for(shared).find_map(|pool| pool.try_take(shared, 0)).ok_or(Error::Overloaded)?;
        *held = Some(Held { main, overflow: overflow(0)? });
        Ok(())
    }

    /// Makes it at least this large. If it has to wait, it first gives back what it has.
    pub async fn grow_to(&self, bytes: usize) {
        if self.try_grow_to(bytes).is_ok() {
            return;
        }
        self.shrink_to(0);
        let Inner { budget, own_bytes, held } = &*self.0;
        let shared = bytes - own_bytes;
        let waits: Vec<_> = budget.pools_for(shared).map(|pool| Box::pin(pool.take(shared))).collect();
        let (main, ..) = select_all(waits).await;
        // No holder of the medium pool waits for the large one, so this wait ends too.
        let overflow = budget.medium.take(budget.overflow(shared)).await;
        *lock(held) = Some(Held { main, overflow });
    }

    pub fn shrink_to(&self, bytes: usize) {
        self.0.shrink_to(bytes);
    }

    /// Whether this much needs nothing of the budget.
    pub fn is_own(&self, bytes: usize) -> bool {
        bytes <= self.0.own_bytes
    }

    /// Whether it has any of the budget.
    pub fn is_shared(&self) -> bool {
        lock(&self.0.held).as_ref().is_some_and(|held| held.main.num_permits() > 0)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const MIB: usize = 1 << 20;

    fn take(budget: &Budget, bytes: usize) -> Option<Reservation> {
        let reservation = budget.reservation(0);
        reservation.try_grow_to(bytes).ok().map(|()| reservation)
    }

    #[test]
    fn reservations_of_one_size_fill_the_budget_and_leave_room_for_smaller_ones() {
        let budget = Budget::default();
        for (size, count, smaller) in
            [(500 * MIB, 1, 2 * MIB), (180 * MIB, 1, 28 * MIB), (60 * MIB, 2, 48 * MIB), (4 * MIB, 52, 2 * MIB)]
        {
            let held: Vec<_> = std::iter::from_fn(|| take(&budget, size)).collect();
            assert_eq!(held.len(), count);
            let late = budget.reservation(0);
            let mut waiting = Box::pin(late.grow_to(size));
            assert!(waiting.as_mut().now_or_never().is_none());
            assert!(take(&budget, smaller).is_some());
            drop(held);
            assert!(waiting.now_or_never().is_some() && late.is_shared());
        }
    }

    #[test]
    fn a_reservation_that_outgrows_the_large_pool_waits_for_the_medium_one_too() {
        let budget = Budget::default();
        let medium = take(&budget, 40 * MIB);
        let late = budget.reservation(0);
        let mut waiting = Box::pin(late.grow_to(192 * MIB));
        assert!(waiting.as_mut().now_or_never().is_none());
        drop(medium);
        assert!(waiting.now_or_never().is_some());
        assert!(take(&budget, 17 * MIB).is_none() && take(&budget, 16 * MIB).is_some());
    }

    #[test]
    fn embeddings_get_memory_for_the_tokens_that_the_engine_holds_up_to_a_limit() {
        let budget = |pages, token_bytes| {
            let info = Info {
                replicas: 1,
                device: String::new(),
                max_model_len: 8192,
                max_num_seqs: 1,
                max_num_batched_tokens: 1,
                pages,
                vocab: 1,
                eos: Vec::new(),
                generation: Default::default(),
                sparse_layers: Vec::new(),
                sleep_mode: false,
                routing: None,
            };
            Budget::for_embeddings(&info, token_bytes)
        };
        assert_eq!(budget(2048, 2048).most_bytes(), 64 * MIB);
        assert_eq!(budget(100, 2048).most_bytes(), 16 * MIB);

        // Qwen3-VL-8B on a large card. Its largest picture takes 1 GiB, and one of 1024x1024 takes 64 MiB.
        let large = budget(25_000, 64 << 10);
        assert_eq!(large.most_bytes(), 4096 * MIB);
        let largest: Vec<_> = std::iter::from_fn(|| take(&large, 1024 * MIB)).collect();
        assert_eq!(largest.len(), 3);
        assert!(take(&large, 64 * MIB).is_some());
    }

    #[test]
    fn a_request_needs_no_budget_for_memory_in_proportion_to_its_size() {
        let budget = Budget::default();
        let _all: Vec<_> = std::iter::from_fn(|| take(&budget, MIB)).collect();
        assert_eq!(budget.for_request(MIB).try_grow_to(8 * MIB), Ok(()));
        assert_eq!(budget.for_request(MIB).try_grow_to(9 * MIB), Err(Error::Overloaded));
    }

    #[test]
    fn a_reservation_grows_from_pool_to_pool_and_gives_back_what_it_no_longer_needs() {
        let budget = Budget::default();
        let free = || [&budget.small, &budget.medium, &budget.large].map(|pool| pool.free.available_permits() / MIB);
        let reservation = budget.reservation(MIB);
        let steps =
            [(2, [15, 48, 160]), (3, [14, 48, 160]), (11, [16, 38, 160]), (101, [16, 48, 60]), (171, [16, 38, 0])];
        for (bytes, expected) in steps {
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
