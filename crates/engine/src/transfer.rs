//! The engine's end of handing a prompt's pages to another worker. What carries them is up to the caller.
//!
//! Each handle here tells the step loop when it is dropped, so nothing stays held whatever becomes of a transfer.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Sender, SyncSender, sync_channel};
use std::time::Duration;

use tokmill_runtime::{Slot, Slots};
use tokmill_scheduler::{Scheduler, TransferTask};

use crate::identity::Identity;

/// Where a request's prompt is computed, and for whom.
#[derive(Clone, Debug, Default)]
pub enum Prefill {
    #[default]
    Here,
    /// Its pages are held under a [`Lease`], from its first token on.
    ForAnother,
    /// What the cache lacks is asked for through this. It hangs up once nothing more is needed.
    Elsewhere(Sender<Fetch>),
}

/// What a handle tells the step loop.
pub(crate) enum Transfer {
    Fetched { ticket: u64, pages: usize },
    Borrow { request: u64, pages: Range<usize>, answer: SyncSender<Loan> },
    EndLoan { ticket: u64 },
    EndLease { request: u64 },
}

/// A way to one replica's step loop, and to its slots.
#[derive(Clone)]
pub(crate) struct Link {
    pub to_step_loop: Arc<dyn Fn(Transfer) + Send + Sync>,
    pub slots: Arc<dyn Slots>,
    pub identity: Arc<Identity>,
}

impl Link {
    fn send(&self, transfer: Transfer) {
        (self.to_step_loop)(transfer);
    }
}

/// Room for some pages of a prompt. If it is dropped before it is full, the engine computes the rest of the prompt.
pub struct Fetch {
    /// By the numbers that [`Lease::borrow`] takes.
    pub pages: Range<usize>,
    /// For each, and whether it has been written.
    slots: Vec<(Slot, AtomicBool)>,
    ticket: u64,
    link: Link,
}

impl Fetch {
    /// That of the replica that wants the pages.
    pub fn identity(&self) -> &Identity {
        &self.link.identity
    }

    /// In any order, and from any thread. Only the pages before the first gap count.
    pub fn write(&self, number: usize, page: &[u8]) {
        let (slot, is_written) = &self.slots[number - self.pages.start];
        self.link.slots.write(*slot, page);
        is_written.store(true, Relaxed);
    }
}

impl Drop for Fetch {
    fn drop(&mut self) {
        let pages = self.slots.iter().take_while(|(_, is_written)| is_written.load(Relaxed)).count();
        self.link.send(Transfer::Fetched { ticket: self.ticket, pages });
    }
}

/// Holds the pages of a request's prompt. Dropping it also ends the request.
pub struct Lease {
    pub(crate) request: u64,
    pub(crate) link: Link,
}

impl Lease {
    /// That of the replica that holds the pages.
    pub fn identity(&self) -> &Identity {
        &self.link.identity
    }

    /// Blocks until the first of `pages`, or more, can be read. `None` if they are gone, or that takes too long.
    pub fn borrow(&self, pages: Range<usize>, timeout: Duration) -> Option<Loan> {
        let (answer, loan) = sync_channel(1);
        self.link.send(Transfer::Borrow { request: self.request, pages, answer });
        loan.recv_timeout(timeout).ok().filter(|loan| loan.pages() > 0)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.link.send(Transfer::EndLease { request: self.request });
    }
}

pub struct Loan {
    slots: Vec<Slot>,
    ticket: u64,
    link: Link,
}

impl Loan {
    pub fn pages(&self) -> usize {
        self.slots.len()
    }

    pub fn read(&self, index: usize, to: &mut [u8]) {
        self.link.slots.read(self.slots[index], to);
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.link.send(Transfer::EndLoan { ticket: self.ticket });
    }
}

/// The step loop's record of who waits for what.
pub(crate) struct Transfers {
    pub link: Link,
    borrowers: BTreeMap<u64, SyncSender<Loan>>,
}

impl Transfers {
    pub fn new(link: Link) -> Self {
        Self { link, borrowers: BTreeMap::new() }
    }

    pub fn handle(&mut self, transfer: Transfer, scheduler: &mut Scheduler) {
        match transfer {
            Transfer::Fetched { ticket, pages } => scheduler.fetched(ticket, pages),
            Transfer::Borrow { request, pages, answer } => {
                self.borrowers.insert(scheduler.borrow(request, pages), answer);
            }
            Transfer::EndLoan { ticket } => scheduler.end_loan(ticket),
            Transfer::EndLease { request } => scheduler.end_lease(request),
        }
    }

    /// A handle that no one takes is dropped, which answers its task. `source` gives a request's way to fetch.
    pub fn run<'a>(&mut self, task: TransferTask, source: impl FnOnce(u64) -> Option<&'a Sender<Fetch>>) {
        let link = self.link.clone();
        match task {
            TransferTask::Fetch { ticket, request, first, slots } => {
                let slots: Vec<_> = slots.into_iter().map(|slot| (slot, AtomicBool::new(false))).collect();
                let fetch = Fetch { pages: first..first + slots.len(), slots, ticket, link };
                if let Some(source) = source(request) {
                    source.send(fetch).ok();
                }
            }
            TransferTask::Lend { ticket, slots } => {
                let loan = Loan { slots, ticket, link };
                if let Some(answer) = self.borrowers.remove(&ticket) {
                    answer.try_send(loan).ok();
                }
            }
        }
    }
}
