//! From a program to a runner: takes the memory, and loads weights and kernels side by side.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, ensure};
use tokmill_program::drafts::Lookup;
use tokmill_program::{Options, Precision, Program};

use crate::abi::{Kv, PatchArgs, RUN_LOGITS, RowTables};
use crate::driver::{Allocation, Gpu, Stream};
use crate::fuse::{Decoder, fuse};
use crate::kernels::Kernels;
use crate::launch::{Launch, Target};
use crate::memory::{Arena, Ptr};
use crate::model::{self, AttentionWeights, Model, Transfers};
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
    let logits = buckets(options.batching.picks).flat_map(|picks| placed.logits(picks, picks));
    let look_up = placed.look_up(Lookup { shortest: 1, longest: 1 }, 1, Ptr::default());
    let sample = placed.sample(1, Ptr::default(), Ptr::default());
    let rest = sample.into_iter().chain([look_up, patches::launch(0, PatchArgs::default())]);
    buckets(options.batching.step_tokens).flat_map(forward).chain(logits).chain(rest)
}

fn gib(bytes: u64) -> String {
    format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30))
}

/// Gives programs their addresses, in ranges that start at these for weights, scratch and a pool of `pages`.
/// Also returns what fills the weights, and where each range ends.
fn lay_out(
    programs: &[(Decoder, Options)],
    target: Target,
    starts: [u64; 3],
    pages: usize,
) -> (Vec<Placed>, Transfers, [u64; 3]) {
    let [mut weights, mut room, mut pool] = starts.map(Arena::new);
    let (mut all, mut transfers, mut tables) = (Vec::new(), Transfers::default(), None);
    for (decoder, options) in programs {
        let model = Model::lay_out(decoder, target, options.weights, &mut weights, &mut transfers);
        let sparse_heads = model.sparse_shape(&options.sparsity).map(|shape| shape.kv_heads);
        let tables = *tables.get_or_insert_with(|| RowTables::lay_out(options, sparse_heads, &mut room));
        let tokens = bucket(options.batching.step_tokens);
        let scratch = Scratch::lay_out(&model, options, tokens, tables, &mut room);
        let layer = |AttentionWeights { shape, .. }: &_| Kv {
            data: pool.take(pages * page_bytes(shape, options.kv)),
            heads: shape.kv_heads as u32,
        };
        let kv: Vec<Kv> = model.attentions().map(layer).collect();
        let mut sparse = SparseRoom::lay_out(&model, options, tokens, &mut room);
        sparse.iter_mut().for_each(|sparse| sparse.place(&kv, pages, &mut pool));
        all.push(Placed { target, model, scratch, sparse, kv, kv_precision: options.kv, pages });
    }
    (all, transfers, [weights, room, pool].map(|arena| arena.end()))
}

pub fn compile(gpu: &Arc<Gpu>, target: Target, program: &Program, options: &Options) -> Result<CudaRunner> {
    let recognise = |(program, options)| Ok((recognise(program, &options, target)?, options));
    let programs = options.programs(program).into_iter().map(recognise).collect::<Result<Vec<_>>>()?;
    // This many pages need no padding anywhere.
    let [weight_bytes, scratch_bytes, sample] = lay_out(&programs, target, [0; 3], 1024).2;
    let page = (sample - Arena::OVERHANG) / 1024;

    let (free, total) = gpu.memory()?;
    let share = ((total as f64 * options.memory_share) as u64).min(free.saturating_sub(DRIVER_RESERVE));
    let fitting = share.saturating_sub(weight_bytes + scratch_bytes) / page;
    // Slots are 32 bits wide.
    let pages = options.pages.map_or(fitting, |pages| pages as u64).min(1 << 28);
    let stream = Stream::new(gpu)?;
    let allocate = || {
        ensure!(pages > 0, "no room is left for KV");
        [weight_bytes, scratch_bytes, pages * page + Arena::OVERHANG]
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

    let (placed, transfers, _) = lay_out(&programs, target, [0, 1, 2].map(|i| memory[i].address()), pages as usize);
    let kernels = thread::scope(|scope| {
        let launches = || placed.iter().flat_map(|placed| every_launch(placed, options));
        let kernels = scope.spawn(move || Kernels::load(gpu, target, launches()));
        load::load(gpu, target, &transfers.matrices)?;
        kernels.join().expect("a start-up thread panicked")
    })?;
    CudaRunner::new(stream, kernels, placed, memory, options, &transfers.vectors)
}
