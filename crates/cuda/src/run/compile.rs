//! From a program to a runner: takes the memory, and loads weights and kernels side by side.

use std::sync::Arc;

use anyhow::{Context, Result};
use tokmill_program::Program;
use tokmill_runtime::{Options, PoolBudget, gib};

use super::runner::CudaRunner;
use super::{patches, routes};
use crate::abi::{PatchArgs, ReadRoutesArgs, Target};
use crate::driver::{Gpu, Stream};
use crate::launch::{Decoder, Layout};
use crate::lower::Arena;
use crate::memory::{Offloaded, Residence, load_with_kernels};

/// Left free for what the driver itself allocates later: kernels and graphs.
const DRIVER_RESERVE: u64 = 512 << 20;

/// In bytes.
pub struct Sizes {
    /// On the device.
    pub weights: u64,
    pub offloaded: Option<u64>,
    pub scratch: u64,
    pub page: u64,
}

impl Sizes {
    pub fn of(target: Target, program: &Program, options: &Options) -> Result<Self> {
        // No address is null, and this many pages need no padding anywhere.
        const START: u64 = Arena::ALIGNMENT as u64;
        let layout = Layout::new(program, options, target, [START; 4], 1024)?;
        let [weights, scratch, pool] = layout.ends.map(|end| end - START);
        let offloaded = layout.offloaded_end.map(|end| end - START);
        Ok(Self { weights, offloaded, scratch, page: (pool - Arena::OVERHANG) / 1024 })
    }
}

pub fn compile(gpu: &Arc<Gpu>, target: Target, program: &Program, options: &Options) -> Result<CudaRunner> {
    let Sizes { weights: weight_bytes, offloaded, scratch: scratch_bytes, page } = Sizes::of(target, program, options)?;
    let (free, total) = gpu.memory()?;
    let reserve = if options.pages.is_some() { 0 } else { DRIVER_RESERVE };
    let budget = PoolBudget {
        memory: Some((total, free.saturating_sub(reserve))),
        is_shared: false,
        fixed_bytes: weight_bytes + scratch_bytes,
        page_bytes: page,
        // Slots are 32 bits wide.
        most_pages: 1 << 28,
        groups: options.caches(program).groups.len(),
        remedy: "free the card, keep some weights in host memory with --cpu-offload-gb, or serve a 4-bit checkpoint",
    };
    let pages = budget.pages(options)?;
    let pool_bytes = pages as u64 * page;
    let stream = Stream::new(gpu)?;
    let [weights, scratch, kv] = [weight_bytes, scratch_bytes, pool_bytes].map(gib);
    let mut memory = Residence::new(&stream, [weight_bytes, scratch_bytes, pool_bytes + Arena::OVERHANG])
        .with_context(|| format!("the weights take {weights}, scratch {scratch} and KV {kv}; {}", budget.remedy))?;
    tracing::info!("device memory: weights {weights}, scratch {scratch}, KV {kv}");

    let offloaded = offloaded.map(|bytes| Offloaded::new(&stream, bytes)).transpose()?;

    let layout = Layout::new(program, options, target, memory.addresses_with(offloaded.as_ref()), pages)?;
    let between_passes = [patches::launch(0, PatchArgs::default()), routes::launch(0, ReadRoutesArgs::default())];
    let launches = layout.decoders.iter().flat_map(Decoder::every_launch).chain(between_passes);
    let (wide_bits, kernels) = load_with_kernels(gpu, target, &layout.transfers.matrices, launches)?;
    memory.keep(wide_bits);
    CudaRunner::new(stream, kernels, layout, (memory, offloaded), (program, options))
}
