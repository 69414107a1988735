//! From a program to a runner: takes the memory, and loads weights and kernels side by side.

use std::sync::Arc;

use anyhow::{Context, Result};
use tokmill_program::Program;
use tokmill_runtime::{Options, PoolBudget, Precision, gib};

use super::runner::CudaRunner;
use super::{patches, routes};
use crate::abi::{PatchArgs, ReadRoutesArgs, Target};
use crate::driver::{Gpu, Stream};
use crate::launch::{Decoder, Layout};
use crate::lower::Arena;
use crate::memory::{Residence, load_with_kernels};

/// Left free for what the driver itself allocates later: kernels and graphs.
const DRIVER_RESERVE: u64 = 512 << 20;

/// The bytes of the weights, of the scratch, and of a page.
pub fn sizes(target: Target, program: &Program, options: &Options) -> Result<[u64; 3]> {
    // This many pages need no padding anywhere.
    let [weight_bytes, scratch_bytes, sample] = Layout::new(program, options, target, [0; 3], 1024)?.ends;
    Ok([weight_bytes, scratch_bytes, (sample - Arena::OVERHANG) / 1024])
}

pub fn compile(gpu: &Arc<Gpu>, target: Target, program: &Program, options: &Options) -> Result<CudaRunner> {
    let [weight_bytes, scratch_bytes, page] = sizes(target, program, options)?;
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
        remedy: "free the card, or choose a smaller model",
    };
    let pages = budget.pages(options)?;
    let pool_bytes = pages as u64 * page;
    let stream = Stream::new(gpu)?;
    let [weights, scratch, kv] = [weight_bytes, scratch_bytes, pool_bytes].map(gib);
    let memory = Residence::new(&stream, [weight_bytes, scratch_bytes, pool_bytes + Arena::OVERHANG])
        .with_context(|| format!("the weights take {weights}, scratch {scratch} and KV {kv}; {}", budget.remedy))?;
    tracing::info!("device memory: weights {weights}, scratch {scratch}, KV {kv}");

    let layout = Layout::new(program, options, target, memory.addresses(), pages)?;
    if layout.transfers.matrices.iter().any(|transfer| transfer.weight.format.scheme().is_some()) {
        let wide = if options.weights == Precision::Fp8 { "FP8 and bf16" } else { "bf16" };
        tracing::info!("low-bit weights are expanded to {wide}: the cuda platform has no kernels for them");
    }
    let between_passes = [patches::launch(0, PatchArgs::default()), routes::launch(0, ReadRoutesArgs::default())];
    let launches = layout.decoders.iter().flat_map(Decoder::every_launch).chain(between_passes);
    let kernels = load_with_kernels(gpu, target, &layout.transfers.matrices, launches)?;
    CudaRunner::new(stream, kernels, layout, memory, (program, options))
}
