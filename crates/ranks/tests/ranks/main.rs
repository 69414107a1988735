//! Ranks on the CPU. Here they are threads, which talk over loopback as processes do. `tests/test_ranks.py` has processes.

mod faults;
mod same_bits;
mod shares;

use std::num::NonZeroUsize;
use std::sync::LazyLock;
use std::thread;

use tokmill_cpu::{CpuWith, Kernels};
use tokmill_ranks::{Layout, Ranks, run_rank};
use tokmill_runtime::Platform;

static CPU: LazyLock<CpuWith> =
    LazyLock::new(|| CpuWith { kernels: Kernels::available()[0], threads: NonZeroUsize::MIN });

fn ranks(platform: &'static dyn Platform, layout: Layout) -> Ranks {
    let launch = move |assignment| {
        thread::spawn(move || run_rank(platform, assignment));
        Ok(None)
    };
    Ranks::new(platform, layout, Box::new(launch), Vec::new()).unwrap()
}
