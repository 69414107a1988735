//! From a program to a runner: takes the memory, and loads weights and kernels side by side.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, ensure};
use tokmill_program::{Attention, Options, Precision, Program};

use crate::abi::{Kv, PatchArgs, RUN_LOGITS};
use crate::driver::{Allocation, Gpu, Stream};
use crate::fuse::{Decoder, fuse};
use crate::kernels::Kernels;
use crate::launch::{Launch, Target};
use crate::memory::{Arena, Ptr};
use crate::model::{self, Model};
use crate::pass::{Placed, Size, bucket};
use crate::runner::CudaRunner;
use crate::scratch::{Scratch, page_bytes};
use crate::sparse::{self, SparseRoom, Summarize};
use crate::{load, patches};

/// Left free for what the driver itself allocates later: kernels and graphs.
const DRIVER_RESERVE: u64 = 512 << 20;

fn recognise<'p>(program: &'p Program, options: &Options, target: Target) -> Result<Decoder<'p>> {
    let decoder = fuse(program)?;
    model::check(&decoder)?;
    sparse::check(options)?;
    let (vocab, most) = (options.vocab, 1024 * RUN_LOGITS as usize);
    ensure!(vocab <= most, "the vocabulary has {vocab} tokens; the cuda platform takes up to {most}");
    for (flag, precision) in [("--quantization", options.weights), ("--kv-cache-dtype", options.kv)] {
        ensure!(
            target.hopper || precision != Precision::Fp8,
            "{flag} fp8 needs a Hopper card (compute capability 9.0)"
        );
    }
    Ok(decoder)
}

/// One launch or more of every kernel that any step may need.
fn every_launch(placed: &Placed, options: &Options) -> impl Iterator<Item = Launch> {
    let buckets = |most: usize| (1..=most).map(bucket).collect::<BTreeSet<_>>().into_iter();
    let forward = |tokens| {
        placed.forward(Size { tokens, resumes: false, merges: true, selects: true, summarize: Summarize::AtTheEnd })
    };
    let logits = buckets(options.batching.rows).flat_map(|picks| placed.logits(picks, picks));
    let rest = placed.sample(1, Ptr::default()).into_iter().chain([patches::launch(0, PatchArgs::default())]);
    buckets(options.batching.step_tokens).flat_map(forward).chain(logits).chain(rest)
}

fn gib(bytes: u64) -> String {
    format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30))
}

pub fn compile(gpu: &Arc<Gpu>, target: Target, program: &Program, options: &Options) -> Result<CudaRunner> {
    let decoder = recognise(program, options, target)?;
    let lay_out_model = |arena: &mut Arena| Model::lay_out(&decoder, target, options.weights, arena);
    let (sizing, _) = lay_out_model(&mut Arena::new(0));
    let tokens = bucket(options.batching.step_tokens);
    let lay_out_scratch = |arena: &mut Arena| {
        (Scratch::lay_out(&sizing, options, tokens, arena), SparseRoom::lay_out(&sizing, options, tokens, arena))
    };
    let (weight_bytes, scratch_bytes) = (Arena::measure(lay_out_model), Arena::measure(lay_out_scratch));
    let fields = lay_out_scratch(&mut Arena::new(0)).1.map_or(0, |sparse| sparse.page_bytes());
    let page = (fields + sizing.attentions().map(|layer| page_bytes(&layer.shape, options.kv)).sum::<usize>()) as u64;

    let (free, total) = gpu.memory()?;
    let share = ((total as f64 * options.memory_share) as u64).min(free.saturating_sub(DRIVER_RESERVE));
    let fitting = share.saturating_sub(weight_bytes + scratch_bytes) / page;
    // Slots are 32 bits wide.
    let pages = options.pages.map_or(fitting, |pages| pages as u64).min(1 << 28);
    let stream = Stream::new(gpu)?;
    let allocate = || {
        ensure!(pages > 0, "no room is left for KV");
        [weight_bytes, scratch_bytes, pages * page]
            .into_iter()
            .map(|bytes| Allocation::zeroed(&stream, bytes))
            .collect()
    };
    let memory: Result<Vec<Allocation>> = allocate();
    let [weights, scratch, kv] = [weight_bytes, scratch_bytes, pages * page].map(gib);
    let memory = memory.with_context(|| {
        format!(
            "the weights take {weights}, scratch {scratch} and KV {kv}, but the card has {} free of {}, of which {} \
             may be used; raise --gpu-memory-utilization, free the card, or choose a smaller model",
            gib(free),
            gib(total),
            gib(share)
        )
    })?;
    tracing::info!("device memory: weights {weights}, scratch {scratch}, KV {kv}");
    stream.wait()?;

    let (model, transfers) = lay_out_model(&mut Arena::new(memory[0].address()));
    let (scratch, mut sparse) = lay_out_scratch(&mut Arena::new(memory[1].address()));
    let (mut pool, pages) = (Arena::new(memory[2].address()), pages as usize);
    let layer =
        |shape: Attention| Kv { data: pool.take(pages * page_bytes(&shape, options.kv)), heads: shape.kv_heads as u32 };
    let kv: Vec<Kv> = program.attentions().map(layer).collect();
    sparse.iter_mut().for_each(|sparse| sparse.place(&kv, pool.take(0), pages));
    let placed = Placed { target, model, scratch, sparse, kv, kv_precision: options.kv, pages };
    let kernels = thread::scope(|scope| {
        let kernels = scope.spawn(|| Kernels::load(gpu, target, every_launch(&placed, options)));
        load::load(gpu, target, &transfers.matrices)?;
        kernels.join().expect("a start-up thread panicked")
    })?;
    CudaRunner::new(stream, kernels, placed, memory, options.batching.rows, &transfers.vectors)
}
