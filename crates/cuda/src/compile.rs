//! From a program to a runner: takes the memory, and loads weights and kernels side by side.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, ensure};
use tokmill_program::{Format, Program};
use tokmill_runtime::drafts::Lookup;
use tokmill_runtime::{Options, Precision};

use crate::abi::{PatchArgs, ReciteArgs};
use crate::driver::{Gpu, Stream};
use crate::kernels::Kernels;
use crate::launch::{Launch, Target};
use crate::layout::Layout;
use crate::memory::{Arena, Ptr};
use crate::pass::{Placed, Size, bucket};
use crate::residence::{Residence, gib};
use crate::runner::CudaRunner;
use crate::sparse::Summarize;
use crate::{load, patches, recitals};

/// Left free for what the driver itself allocates later: kernels and graphs.
const DRIVER_RESERVE: u64 = 512 << 20;

/// One launch or more of every kernel that any step may need.
fn every_launch(placed: &Placed, options: &Options) -> impl Iterator<Item = Launch> {
    let buckets = |most: usize| (1..=most).map(bucket).collect::<BTreeSet<_>>().into_iter();
    let forward = |tokens| {
        let size = Size { tokens, resumes: false, merges: true, selects: true, summarize: Summarize::AtTheEnd };
        placed.forward(size).into_iter().chain(placed.sources(tokens))
    };
    let logits = buckets(options.batching.picks).flat_map(|picks| placed.logits(picks, picks));
    let look_up = placed.look_up(Lookup::new(1, 1), 1, Ptr::default());
    let sample = placed.sample(1, Ptr::default(), Ptr::default());
    let rest = sample.into_iter().chain([
        look_up,
        patches::launch(0, PatchArgs::default()),
        recitals::launch(0, ReciteArgs::default()),
    ]);
    buckets(options.batching.step_tokens).flat_map(forward).chain(logits).chain(rest)
}

/// The bytes of the weights, of the scratch, and of a page.
pub fn sizes(target: Target, program: &Program, options: &Options) -> Result<[u64; 3]> {
    // This many pages need no padding anywhere.
    let [weight_bytes, scratch_bytes, sample] = Layout::new(program, options, target, [0; 3], 1024)?.ends;
    Ok([weight_bytes, scratch_bytes, (sample - Arena::OVERHANG) / 1024])
}

pub fn compile(gpu: &Arc<Gpu>, target: Target, program: &Program, options: &Options) -> Result<CudaRunner> {
    let [weight_bytes, scratch_bytes, page] = sizes(target, program, options)?;
    let (free, total) = gpu.memory()?;
    let share = ((total as f64 * options.memory_share) as u64).min(free.saturating_sub(DRIVER_RESERVE));
    let fitting = share.saturating_sub(weight_bytes + scratch_bytes) / page;
    // Slots are 32 bits wide.
    let pages = options.pages.map_or(fitting, |pages| pages as u64).min(1 << 28);
    let stream = Stream::new(gpu)?;
    let allocate = || {
        ensure!(pages > 0, "no room is left for KV");
        Residence::new(&stream, [weight_bytes, scratch_bytes, pages * page + Arena::OVERHANG])
    };
    let [weights, scratch, kv] = [weight_bytes, scratch_bytes, pages * page].map(gib);
    let memory = allocate().with_context(|| {
        format!(
            "the weights take {weights}, scratch {scratch} and KV {kv}, but the card has {} free of {}, of which {} \
             may be used; raise --gpu-memory-utilization, free the card, or choose a smaller model",
            gib(free),
            gib(total),
            gib(share)
        )
    })?;
    tracing::info!("device memory: weights {weights}, scratch {scratch}, KV {kv}");

    let layout = Layout::new(program, options, target, memory.addresses(), pages as usize)?;
    if layout.transfers.matrices.iter().any(|transfer| matches!(transfer.weight.format, Format::Blocks(_))) {
        let wide = if options.weights == Precision::Fp8 { "FP8 and bf16" } else { "bf16" };
        tracing::info!("block-quantised weights are expanded to {wide}: the cuda platform has no kernels for them");
    }
    let kernels = thread::scope(|scope| {
        let launches = layout.programs.iter().flat_map(|placed| every_launch(placed, options));
        let kernels = scope.spawn(move || Kernels::load(gpu, target, launches));
        load::load(gpu, target, &layout.transfers.matrices)?;
        kernels.join().expect("a start-up thread panicked")
    })?;
    CudaRunner::new(stream, kernels, layout, memory, options)
}
