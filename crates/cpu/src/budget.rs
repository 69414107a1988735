//! How much memory the process may use, and how much of it the KV pool gets.

use anyhow::{Result, ensure};
use sysinfo::System;
use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::Options;

/// The machine's total and available bytes, or its container's if those are fewer.
pub fn memory() -> (u64, u64) {
    let mut system = System::new();
    system.refresh_memory();
    let (total, free) = (system.total_memory(), system.available_memory());
    // A group's own count of free memory leaves out the file cache, which is given up on demand.
    system
        .cgroup_limits()
        .map_or((total, free), |group| (group.total_memory, free.min(group.total_memory.saturating_sub(group.rss))))
}

/// The size of the KV pool, where weights and scratch take `fixed_bytes` of a memory of `total_bytes`.
///
/// The prefix cache fills whatever pool it is given, and this memory is shared with other programs. So the default is a
/// quarter of what the share leaves, or more if one whole context needs it.
pub fn pool_pages(options: &Options, total_bytes: u64, fixed_bytes: usize, page_bytes: usize) -> Result<usize> {
    let gib = |bytes: f64| bytes / f64::from(1 << 30);
    let allowed = total_bytes as f64 * if options.pages.is_some() { 1.0 } else { options.memory_share };
    let fitting = ((allowed - fixed_bytes as f64) / page_bytes.max(1) as f64) as usize;
    ensure!(
        fitting > 0,
        "the model needs {:.2} GiB, but may use {:.2} GiB of this machine's {:.2} GiB; raise --gpu-memory-utilization, \
         add --quantization int8, or serve a smaller model",
        gib((fixed_bytes + page_bytes) as f64),
        gib(allowed),
        gib(total_bytes as f64),
    );
    let one_context = options.context.div_ceil(PAGE_TOKENS);
    let Some(pages) = options.pages else {
        return Ok((fitting / 4).clamp(one_context, one_context * options.batching.rows).min(fitting));
    };
    ensure!(pages <= fitting, "{pages} KV pages do not fit in memory, {fitting} do; lower --num-gpu-blocks-override");
    Ok(pages)
}

#[cfg(test)]
mod tests {
    use tokmill_runtime::Batching;

    use super::*;

    /// With 1,000 bytes of memory, half of them allowed, and pages of one byte.
    fn pool(context_pages: usize, pages: Option<usize>, fixed_bytes: usize) -> Result<usize> {
        let batching = Batching::new(8, 8, 64);
        let options = Options { pages, memory_share: 0.5, ..Options::new(batching, context_pages * PAGE_TOKENS, 1) };
        pool_pages(&options, 1000, fixed_bytes, 1)
    }

    #[test]
    fn the_default_pool_leaves_room_for_other_programs_but_holds_a_context() {
        assert_eq!([2, 50, 300, 900].map(|context| pool(context, None, 100).unwrap()), [16, 100, 300, 400]);
    }

    #[test]
    fn what_cannot_fit_is_refused_with_the_flag_to_change() {
        assert_eq!(pool(2, Some(900), 100).unwrap(), 900);
        assert!(pool(2, Some(901), 100).unwrap_err().to_string().contains("--num-gpu-blocks-override"));
        assert!(pool(2, None, 600).unwrap_err().to_string().contains("--gpu-memory-utilization"));
    }
}
