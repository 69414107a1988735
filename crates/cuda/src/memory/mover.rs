//! Copies pages between the pool and pinned host memory, on a stream of its own. The card's copy engines do the work,
//! so steps keep every multiprocessor.

use std::collections::VecDeque;
use std::sync::{Arc, RwLock};

use anyhow::{Context, Result};
use tokmill_runtime::{Moves, PageId, Slot, Slots};

use crate::abi::Ptr;
use crate::driver::{Event, Pinned, Stream};

struct PinnedSlots {
    memory: Pinned<u8>,
    /// One for each slot, so that the streams of a transfer write side by side.
    locks: Vec<RwLock<()>>,
    page_bytes: usize,
}

impl Slots for PinnedSlots {
    fn count(&self) -> usize {
        self.locks.len()
    }

    fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    fn read(&self, slot: Slot, to: &mut [u8]) {
        assert!(to.len() <= self.page_bytes);
        let _lock = self.locks[slot.0 as usize].read().expect("no copy panics");
        self.memory.read_into(slot.0 as usize * self.page_bytes, to);
    }

    fn write(&self, slot: Slot, from: &[u8]) {
        assert!(from.len() <= self.page_bytes);
        let _lock = self.locks[slot.0 as usize].write().expect("no copy panics");
        // SAFETY: the bytes are within the slot, whose lock is held.
        unsafe { self.memory.write_shared(slot.0 as usize * self.page_bytes, from) }
    }
}

pub struct Mover {
    stream: Stream,
    /// Each array of the pool, with the bytes that a page has in it. A slot has them in this order.
    arrays: Vec<(Ptr<u8>, usize)>,
    first_slot: Ptr<u8>,
    slots: Arc<PinnedSlots>,
    steps_done: Event,
    batches: VecDeque<Event>,
}

impl Mover {
    pub fn new(steps: &Stream, arrays: Vec<(Ptr<u8>, usize)>, bytes: usize) -> Result<(Self, Arc<dyn Slots>)> {
        let (gpu, page_bytes) = (steps.gpu(), arrays.iter().map(|array| array.1).sum::<usize>());
        let (stream, count) = (Stream::new(gpu)?, bytes / page_bytes);
        let memory = Pinned::new(gpu, bytes).context("the host has no room to pin them")?;
        let locks = (0..count).map(|_| RwLock::default()).collect();
        let (first_slot, slots) = (memory.ptr(), Arc::new(PinnedSlots { memory, locks, page_bytes }));
        let (steps_done, batches) = (Event::new(gpu)?, VecDeque::new());
        Ok((Self { stream, arrays, first_slot, slots: slots.clone(), steps_done, batches }, slots))
    }

    pub fn start(&mut self, moves: &Moves, steps: &Stream) -> Result<()> {
        steps.record(&self.steps_done)?;
        self.stream.follow(&self.steps_done)?;
        let [pool, host] = self.addresses(&moves.saves);
        self.stream.copy_all(host, pool, self.sizes(moves.saves.len()))?;
        let done = Event::new(self.stream.gpu())?;
        if moves.urgent {
            self.stream.record(&done)?;
            steps.follow(&done)?;
        }
        let [pool, host] = self.addresses(&moves.loads);
        self.stream.copy_all(pool, host, self.sizes(moves.loads.len()))?;
        self.stream.record(&done)?;
        self.batches.push_back(done);
        Ok(())
    }

    /// Of each page's part of each array: in the pool, and in its slot.
    fn addresses(&self, pairs: &[(PageId, Slot)]) -> [Vec<u64>; 2] {
        let (mut pool, mut host) = (Vec::new(), Vec::new());
        for (page, slot) in pairs {
            let mut next = self.first_slot.at(slot.0 as usize * self.slots.page_bytes);
            for &(array, bytes) in &self.arrays {
                pool.push(array.at(page.0 as usize * bytes).0);
                host.push(next.0);
                next = next.at(bytes);
            }
        }
        [pool, host]
    }

    fn sizes(&self, pages: usize) -> Vec<usize> {
        (0..pages).flat_map(|_| &self.arrays).map(|array| array.1).collect()
    }

    pub fn has_moved(&mut self) -> Result<bool> {
        let is_done = self.batches.front().context("no batch is in flight")?.is_done()?;
        Ok(self.batches.pop_front_if(|_| is_done).is_some())
    }
}

impl Drop for Mover {
    fn drop(&mut self) {
        // Copies in flight still use the memory.
        let _ = self.stream.wait();
    }
}
