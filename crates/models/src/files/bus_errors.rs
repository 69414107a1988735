//! Keeps the process alive when a mapped file is truncated, as it is by a save over it, or its disk fails.
//!
//! A read of the missing pages raises SIGBUS. The handler puts zeros in place of the whole map and notes that, so the
//! reader goes on and its load ends with an error. A SIGBUS anywhere else goes to the handler that was there before.

#![allow(unsafe_code)]

use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{io, mem, ptr};

use libc::{c_int, c_void, siginfo_t};
use memmap2::Mmap;

/// The files that can be mapped at once. A handler may take no lock, so they are in a table of fixed size.
const MAX_MAPS: usize = 4096;

static SLOTS: [Slot; MAX_MAPS] = [const { Slot::new() }; MAX_MAPS];
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

struct Slot {
    /// The map's address, or 0 if the slot is free.
    start: AtomicUsize,
    /// Set after `start`, and cleared before it.
    len: AtomicUsize,
    has_faulted: AtomicBool,
}

impl Slot {
    const fn new() -> Self {
        Self { start: AtomicUsize::new(0), len: AtomicUsize::new(0), has_faulted: AtomicBool::new(false) }
    }

    fn contains(&self, address: usize) -> bool {
        let start = self.start.load(SeqCst);
        let is_inside = address.wrapping_sub(start) < self.len.load(SeqCst);
        // Another map may have taken the slot between the two loads.
        is_inside && start != 0 && self.start.load(SeqCst) == start
    }
}

/// Covers one map, and must be dropped before it.
pub struct Guard(&'static Slot);

impl Guard {
    pub fn new(map: &Mmap) -> io::Result<Self> {
        PREVIOUS.get_or_init(install);
        let take = |slot: &&Slot| slot.start.compare_exchange(0, map.as_ptr().addr(), SeqCst, SeqCst).is_ok();
        let slot = SLOTS.iter().find(take);
        let slot = slot.ok_or_else(|| io::Error::other(format!("more than {MAX_MAPS} files are being loaded")))?;
        slot.has_faulted.store(false, SeqCst);
        slot.len.store(map.len(), SeqCst);
        Ok(Self(slot))
    }

    pub fn has_faulted(&self) -> bool {
        self.0.has_faulted.load(SeqCst)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.len.store(0, SeqCst);
        self.0.start.store(0, SeqCst);
    }
}

type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// Returns the action that it replaces.
fn install() -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, and the handler has the signature that `SA_SIGINFO` calls for.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        let mut previous = mem::zeroed();
        action.sa_sigaction = handle as Handler as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    }
}

extern "C" fn handle(signal: c_int, info: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`.
    let address = unsafe { (*info).si_addr() }.addr();
    if SLOTS.iter().find(|slot| slot.contains(address)).is_some_and(fill_with_zeros) {
        return;
    }
    // SAFETY: both calls may be made in a handler, and the action is one that the process had, or the default.
    unsafe {
        let previous = PREVIOUS.get().copied().unwrap_or(mem::zeroed());
        libc::sigaction(signal, &previous, ptr::null_mut());
        libc::raise(signal);
    }
}

fn fill_with_zeros(slot: &Slot) -> bool {
    slot.has_faulted.store(true, SeqCst);
    let start = ptr::without_provenance_mut(slot.start.load(SeqCst));
    let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the pages are those of a read-only map, which the thread that faulted has borrowed and so keeps alive.
    let mapped = unsafe { libc::mmap(start, slot.len.load(SeqCst), libc::PROT_READ, flags, -1, 0) };
    mapped != libc::MAP_FAILED
}
