//! How much memory there is, and address space that costs memory only where it is touched.

use anyhow::{Context, Result};
use memmap2::{MmapMut, MmapOptions};
use sysinfo::System;

/// Page-aligned zeros. `purpose` completes "cannot reserve 10 bytes for".
pub fn reserve(bytes: usize, purpose: &str) -> Result<MmapMut> {
    let memory = MmapOptions::new().len(bytes).no_reserve_swap().map_anon();
    let memory = memory.with_context(|| format!("cannot reserve {bytes} bytes for {purpose}"))?;
    // Huge pages only save time, so a kernel without them is no error.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}

/// The machine's total and available bytes, or its container's if those are fewer.
pub fn total_and_free() -> (u64, u64) {
    let mut system = System::new();
    system.refresh_memory();
    let free = system.available_memory();
    match system.cgroup_limits() {
        // A group's own count of free memory leaves out the file cache, which is given up on demand.
        Some(group) => (group.total_memory, free.min(group.total_memory.saturating_sub(group.rss))),
        None => (system.total_memory(), free),
    }
}
