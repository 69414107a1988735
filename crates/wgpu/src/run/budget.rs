//! Fits a program to the device: the size of its KV pool, and the limits on buffers and launches.

use anyhow::{Result, bail, ensure};
use tokmill_program::Program;
use tokmill_runtime::{Batching, Options, PoolBudget};
use wgpu::{Adapter, DeviceType};

use crate::device::{adapter, memory};
use crate::kernels::abi::Size;
use crate::lower::{Limits, lower};
use crate::plan::{Buffer, Plan};

pub fn fit(program: &Program, options: &Options, adapter: &Adapter, piece_bytes: usize) -> Result<Plan> {
    let binding_bytes = adapter::binding_bytes(adapter);
    let limits = Limits { binding_bytes, piece_bytes: piece_bytes.min(binding_bytes) };
    let one_page = lower(program, options, limits, 1)?;
    check_limits(&one_page, options.batching, binding_bytes, adapter.limits().max_compute_workgroups_per_dimension)?;
    let budget = PoolBudget {
        memory: memory::of(adapter),
        is_shared: adapter.get_info().device_type != DeviceType::DiscreteGpu,
        fixed_bytes: (one_page.bytes.values().sum::<usize>() - one_page.page_bytes) as u64,
        page_bytes: one_page.page_bytes as u64,
        most_pages: one_page.most_pages,
        groups: one_page.cache_groups,
        remedy: "serve a quantised GGUF file, or use --platform cpu",
    };
    lower(program, options, limits, budget.pages(options)?)
}

fn check_limits(plan: &Plan, batching: Batching, binding_bytes: usize, most_groups: u32) -> Result<()> {
    if let Some((buffer, bytes)) = plan.bytes.iter().find(|(_, bytes)| **bytes > binding_bytes) {
        let flags = match buffer {
            Buffer::Constant(_) => "--max-model-len",
            Buffer::History | Buffer::Tables | Buffer::Biases | Buffer::Masks => "--max-num-seqs or --max-model-len",
            _ => "--max-num-batched-tokens",
        };
        bail!("the model needs a buffer of {bytes} bytes, and this GPU allows {binding_bytes}; lower {flags}");
    }
    let largest = Size::largest(batching);
    let grids = plan.launches().flat_map(|launch| launch.grid.workgroups(&largest));
    let tiles = plan.tilings.iter().map(|tiling| tiling.most_tiles(batching));
    let groups = grids.chain(tiles).max().unwrap_or(0);
    ensure!(
        groups <= most_groups as usize,
        "a step needs {groups} workgroups in a row, and this GPU allows {most_groups}; lower --max-num-batched-tokens"
    );
    Ok(())
}
