//! Copies of whole pages between the KV pool and slots in host memory. They run beside the steps.

use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::PageId;

/// Room for one page of the target's, with all its parts and fields, in a layout of the platform's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot(pub u32);

/// A batch starts once the steps and batches before it have ended.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Moves {
    /// To the host. These go first.
    pub saves: Vec<(PageId, Slot)>,
    pub loads: Vec<(PageId, Slot)>,
    /// The next step overwrites a page that is being saved, so it must wait for this batch.
    pub urgent: bool,
}

/// The slots, for any thread. Whoever uses one keeps moves away from it meanwhile.
pub trait Slots: Send + Sync {
    fn count(&self) -> usize;
    fn page_bytes(&self) -> usize;
    fn read(&self, slot: Slot, to: &mut [u8]);
    fn write(&self, slot: Slot, from: &[u8]);
}

/// Slots in ordinary memory, which is taken as they are first written.
pub struct PlainSlots {
    page_bytes: usize,
    pages: Vec<Mutex<Vec<u8>>>,
}

impl PlainSlots {
    /// `each_part` is as for [`Self::run`].
    pub fn new(bytes: usize, each_part: impl FnOnce(PageId, &mut dyn FnMut(&mut [u8]))) -> Arc<Self> {
        let mut page_bytes = 0;
        each_part(PageId(0), &mut |part| page_bytes += part.len());
        Arc::new(Self { page_bytes, pages: (0..bytes / page_bytes).map(|_| Mutex::default()).collect() })
    }

    /// Carries out a batch. `each_part` visits all that a page of the pool holds, always in the same order.
    pub fn run(&self, moves: &Moves, mut each_part: impl FnMut(PageId, &mut dyn FnMut(&mut [u8]))) {
        for (pairs, saving) in [(&moves.saves, true), (&moves.loads, false)] {
            for &(page, slot) in pairs {
                self.with(slot, |mut rest| {
                    each_part(page, &mut |part| {
                        let stored = rest.split_off_mut(..part.len()).expect("a slot holds a page");
                        if saving { stored.copy_from_slice(part) } else { part.copy_from_slice(stored) }
                    });
                });
            }
        }
    }

    /// A page's part of an array that has `pages` equal parts.
    pub fn part(array: &mut [u8], page: PageId, pages: usize) -> &mut [u8] {
        let len = array.len() / pages;
        &mut array[page.0 as usize * len..][..len]
    }

    fn with<T>(&self, slot: Slot, work: impl FnOnce(&mut [u8]) -> T) -> T {
        let mut page = self.pages[slot.0 as usize].lock().expect("no copy panics");
        page.resize(self.page_bytes, 0);
        work(&mut page)
    }
}

impl Slots for PlainSlots {
    fn count(&self) -> usize {
        self.pages.len()
    }

    fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    fn read(&self, slot: Slot, to: &mut [u8]) {
        self.with(slot, |page| to.copy_from_slice(page));
    }

    fn write(&self, slot: Slot, from: &[u8]) {
        self.with(slot, |page| page.copy_from_slice(from));
    }
}
