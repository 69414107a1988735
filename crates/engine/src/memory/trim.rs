//! Gives the memory of ended reservations back to the system.
//!
//! glibc keeps what a thread has freed for the threads that share its arena. Large requests that take turns on different
//! threads would each leave their peak behind, though the budget has only one of them at a time.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;

/// Less would keep less, and make later requests fault more pages in again.
const TRIM_EVERY_BYTES: usize = 24 << 20;

static FREED_BYTES: AtomicUsize = AtomicUsize::new(0);
/// A trim takes milliseconds, and the step loop ends reservations too. So it has a thread.
static TRIMS: LazyLock<SyncSender<()>> = LazyLock::new(|| {
    let (sender, requests) = sync_channel(1);
    let work = move || requests.iter().for_each(|()| trim());
    thread::Builder::new().name("trim".into()).spawn(work).expect("a thread can be started");
    sender
});

pub fn count_freed(bytes: usize) {
    if bytes > 0 && FREED_BYTES.fetch_add(bytes, Relaxed) + bytes >= TRIM_EVERY_BYTES {
        FREED_BYTES.store(0, Relaxed);
        // If the channel is full, a trim has yet to start.
        TRIMS.try_send(()).ok();
    }
}

/// Gives back now all that can be, as when a model has been dropped.
#[allow(unsafe_code)]
pub fn give_back_freed() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: It takes no pointers, locks each arena, and releases only pages that hold no allocation.
    unsafe {
        libc::malloc_trim(0);
    }
}

#[allow(unsafe_code)]
fn trim() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: They take no pointers. The settings are two that `free` itself changes.
    unsafe {
        // A trim leaves the end of each thread's arena, where glibc would keep up to 64 MiB.
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
        // That setting stops this one from rising by itself, so it is put where it would end.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
    }
    give_back_freed();
}
