//! From a program to a runner: takes the memory, and loads weights and kernels side by side.

use std::sync::Arc;

use anyhow::{Context, Result};
use tokmill_program::Program;
use tokmill_runtime::{Options, PoolBudget, gib};

use super::runner::CudaRunner;
use super::{patches, routes};
use crate::abi::{PatchArgs, ReadRoutesArgs, Target};
use crate::driver::{Collectives, Gpu, Stream};
use crate::launch::{Addresses, Decoder, DraftHead, Layout};
use crate::lower::Arena;
use crate::memory::{Offloaded, Residence, load_with_kernels};

/// Left free for what the driver itself allocates later: kernels and graphs.
const DRIVER_RESERVE: u64 = 512 << 20;

/// In bytes.
pub struct Sizes {
    /// On the device.
    pub weights: u64,
    pub head: Option<u64>,
    pub offloaded: Option<u64>,
    pub scratch: u64,
    pub page: u64,
}

impl Sizes {
    pub fn of(target: Target, program: &Program, options: &Options) -> Result<Self> {
        // This many pages need no padding anywhere.
        let starts = Addresses::UNPLACED;
        let ends = Layout::new(program, options, target, starts, 1024)?.ends;
        Ok(Self {
            weights: ends.weights - starts.weights,
            head: options.head().map(|_| ends.head - starts.head),
            offloaded: (options.offloaded_bytes > 0).then(|| ends.offloaded - starts.offloaded),
            scratch: ends.scratch - starts.scratch,
            page: (ends.pool - starts.pool - Arena::OVERHANG) / 1024,
        })
    }

    /// All on the device but the pool.
    pub fn fixed(&self) -> u64 {
        self.weights + self.head.unwrap_or(0) + self.scratch
    }
}

/// A shard needs `collectives`.
pub fn compile(
    gpu: &Arc<Gpu>,
    target: Target,
    program: &Program,
    options: &Options,
    collectives: Option<Box<dyn Collectives>>,
) -> Result<CudaRunner> {
    let sizes = Sizes::of(target, program, options)?;
    let Sizes { weights: weight_bytes, head, offloaded, scratch: scratch_bytes, page } = sizes;
    let (free, total) = gpu.memory()?;
    let reserve = if options.pages.is_some() { 0 } else { DRIVER_RESERVE };
    let budget = PoolBudget {
        memory: Some((total, free.saturating_sub(reserve))),
        is_shared: false,
        fixed_bytes: sizes.fixed(),
        page_bytes: page,
        // Slots are 32 bits wide.
        most_pages: 1 << 28,
        groups: options.caches(program).groups.len(),
        remedy: "free the card, keep some weights in host memory with --cpu-offload-gb, or serve a 4-bit checkpoint",
    };
    let pages = budget.pages(options)?;
    let pool_bytes = pages as u64 * page;
    let stream = Stream::new(gpu)?;
    let [weights, scratch, kv] = [weight_bytes + head.unwrap_or(0), scratch_bytes, pool_bytes].map(gib);
    let mut memory = Residence::new(&stream, [weight_bytes, scratch_bytes, pool_bytes + Arena::OVERHANG], head)
        .with_context(|| format!("the weights take {weights}, scratch {scratch} and KV {kv}; {}", budget.remedy))?;
    tracing::info!("device memory: weights {weights}, scratch {scratch}, KV {kv}");

    let offloaded = offloaded.map(|bytes| Offloaded::new(&stream, bytes)).transpose()?;

    let mut layout = Layout::new(program, options, target, memory.addresses_with(offloaded.as_ref()), pages)?;
    layout.transfers.matrices.append(&mut layout.head_transfers.matrices);
    layout.transfers.vectors.append(&mut layout.head_transfers.vectors);
    let between_passes = [patches::launch(0, PatchArgs::default()), routes::launch(0, ReadRoutesArgs::default())];
    let of_head = layout.head.iter().flat_map(DraftHead::every_launch);
    let launches = layout.decoders.iter().flat_map(Decoder::every_launch).chain(of_head).chain(between_passes);
    let (wide_bits, mut kernels) = load_with_kernels(gpu, target, &layout.transfers.matrices, launches)?;
    memory.keep(wide_bits);
    kernels.collectives = collectives;
    CudaRunner::new(stream, kernels, layout, (memory, offloaded), (program, options))
}
