//! Fits a program to the device: the size of a decoder's KV pool or of an encoder's pass, and the limits on buffers.

use anyhow::{Result, bail, ensure};
use tokmill_program::{Extent, Program};
use tokmill_runtime::{Fusion, Options, PoolBudget};
use wgpu::Adapter;

use crate::device::{adapter, memory};
use crate::kernels::abi::Size;
use crate::lower::{self, Limits};
use crate::plan::{Buffer, Capacity, Plan};

pub fn fit_decoder(program: &Program, options: &Options, adapter: &Adapter, wanted: Limits) -> Result<Plan> {
    let limits = within_device(wanted, adapter);
    let one_page = lower::decoder(program, options, limits, 1)?;
    if let Some((buffer, bytes)) = oversized(&one_page, limits) {
        let flags = match buffer {
            Buffer::Constant(_) => "--max-model-len",
            Buffer::History | Buffer::Tables | Buffer::Biases | Buffer::Masks => "--max-num-seqs or --max-model-len",
            _ => "--max-num-batched-tokens",
        };
        bail!("the model needs a buffer of {bytes} bytes, and this GPU allows {}; lower {flags}", limits.binding_bytes);
    }
    check_row_workgroups(&one_page, adapter)?;
    let budget = PoolBudget {
        memory: memory::of(adapter),
        is_shared: adapter::uses_host_memory(adapter),
        fixed_bytes: one_page.total_bytes() - one_page.page_bytes as u64,
        page_bytes: one_page.page_bytes as u64,
        most_pages: one_page.most_pages,
        groups: one_page.cache_groups,
        remedy: "serve a smaller or more quantised model, or use --platform cpu",
    };
    lower::decoder(program, options, limits, budget.pages(options)?)
}

/// A pass takes the largest share of a batch whose buffers the device allows.
pub fn fit_encoder(
    program: &Program,
    largest: &Extent,
    fusion: Fusion,
    adapter: &Adapter,
    wanted: Limits,
) -> Result<(Plan, Capacity)> {
    let limits = within_device(wanted, adapter);
    let mut shares = 1;
    loop {
        let capacity = Capacity::new(program, largest, shares);
        let plan = lower::encoder(program, &capacity, fusion, limits)?;
        let Some((_, bytes)) = oversized(&plan, limits) else {
            check_row_workgroups(&plan, adapter)?;
            return Ok((plan, capacity));
        };
        ensure!(
            shares < largest.items(),
            "one item needs a buffer of {bytes} bytes, and this GPU allows {}; use --platform cpu, or lower \
             --max-generated-image-size if the model makes pictures",
            limits.binding_bytes
        );
        shares += 1;
    }
}

fn most_workgroups(adapter: &Adapter) -> usize {
    adapter.limits().max_compute_workgroups_per_dimension as usize
}

fn within_device(wanted: Limits, adapter: &Adapter) -> Limits {
    let binding_bytes = wanted.binding_bytes.min(adapter::binding_bytes(adapter));
    let workgroups = wanted.workgroups.min(most_workgroups(adapter));
    Limits { binding_bytes, piece_bytes: wanted.piece_bytes.min(binding_bytes), workgroups }
}

/// The largest buffer, if a kernel could not see all of it.
fn oversized(plan: &Plan, limits: Limits) -> Option<(Buffer, usize)> {
    let (&buffer, &bytes) = plan.bytes.iter().max_by_key(|(_, bytes)| **bytes)?;
    (bytes > limits.binding_bytes).then_some((buffer, bytes))
}

/// A launch's rows may take several dispatches, but one row's workgroups may not.
fn check_row_workgroups(plan: &Plan, adapter: &Adapter) -> Result<()> {
    let groups = plan.launches().map(|launch| launch.grid.workgroups(&Size::default())[1]).max().unwrap_or(0);
    let most = most_workgroups(adapter);
    ensure!(groups <= most, "one row needs {groups} workgroups, and this GPU allows {most}; use --platform cpu");
    Ok(())
}
