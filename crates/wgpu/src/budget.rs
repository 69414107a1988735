//! Fits a program to the device: the size of its KV pool, and the limits on buffers and launches.

use anyhow::{Result, bail, ensure};
use tokmill_program::Program;
use tokmill_runtime::{Batching, Options};
use wgpu::{Adapter, DeviceType};

use crate::abi::Size;
use crate::lower::lower;
use crate::plan::{Buffer, Plan};
use crate::{adapter, memory, rows};

pub fn fit(program: &Program, options: &Options, adapter: &Adapter, piece_bytes: usize) -> Result<Plan> {
    let binding_bytes = adapter::binding_bytes(adapter);
    let limits = [binding_bytes, binding_bytes.min(piece_bytes)];
    let least = lower(program, options, limits, 1)?;
    check_limits(&least, options.batching, binding_bytes, adapter.limits().max_compute_workgroups_per_dimension)?;
    let is_shared = adapter.get_info().device_type != DeviceType::DiscreteGpu;
    lower(program, options, limits, pool_pages(&least, options, memory::of(adapter), is_shared)?)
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
    let [spans, tokens, picks] = [batching.rows, batching.step_tokens, batching.picks].map(|count| count as u32);
    let largest = Size { spans, tokens, picks, ..Size::default() };
    let grids = plan.forward.iter().chain(&plan.sample).flat_map(|launch| launch.grid.workgroups(&largest));
    let groups = grids.fold(plan.tiling.most_tiles(batching.rows, batching.step_tokens), usize::max);
    ensure!(
        groups <= most_groups as usize,
        "a step needs {groups} workgroups in a row, and this GPU allows {most_groups}; lower --max-num-batched-tokens"
    );
    Ok(())
}

/// `least` has a pool of one page. `memory` is the device's total and free bytes, which other programs need too if it
/// `is_shared`.
fn pool_pages(least: &Plan, options: &Options, memory: Option<(u64, u64)>, is_shared: bool) -> Result<usize> {
    let (one_context, mut most) = (rows::table_stride(options), least.most_pages);
    let mut usual = one_context;
    if let Some((total, free)) = memory {
        let share = if options.pages.is_some() { 1.0 } else { options.memory_share };
        let (allowed, needed) = (free.min((total as f64 * share) as u64) as usize, least.bytes.values().sum::<usize>());
        let [needs, may, has] = [needed, allowed, total as usize].map(|bytes| bytes as f64 / f64::from(1 << 30));
        ensure!(
            needed <= allowed,
            "the model needs {needs:.2} GiB, but may use {may:.2} GiB of the GPU's {has:.2} GiB; raise \
             --gpu-memory-utilization, serve a quantised GGUF file, or use --platform cpu"
        );
        let fitting = 1 + (allowed - needed) / least.page_bytes.max(1);
        most = most.min(fitting);
        usual = (fitting / if is_shared { 4 } else { 1 }).clamp(one_context, one_context * options.batching.rows);
    }
    let pages = options.pages.unwrap_or(usual.min(most));
    ensure!(pages <= most, "{pages} KV pages do not fit on the GPU, {most} do; lower --num-gpu-blocks-override");
    Ok(pages)
}

#[cfg(test)]
mod tests {
    use tokmill_program::PAGE_TOKENS;

    use super::*;

    const BATCHING: Batching = Batching::new(8, 8, 64);

    /// Weights take 100 bytes and a page one. Half of the memory is allowed, and a context is 60 pages.
    fn pool(memory: Option<(u64, u64)>, is_shared: bool, most_pages: usize, pages: Option<usize>) -> Result<usize> {
        let least = Plan { page_bytes: 1, most_pages, bytes: [(Buffer::Wide, 101)].into(), ..Plan::default() };
        let options = Options { pages, memory_share: 0.5, ..Options::new(BATCHING, 60 * PAGE_TOKENS, 1) };
        pool_pages(&least, &options, memory, is_shared)
    }

    #[test]
    fn the_default_pool_follows_the_memory_that_is_known_free_and_not_shared() {
        assert_eq!(pool(Some((1000, 1000)), false, 999, None).unwrap(), 400);
        assert_eq!(pool(Some((1000, 300)), false, 999, None).unwrap(), 200);
        assert_eq!(pool(Some((1000, 1000)), true, 999, None).unwrap(), 100);
        assert_eq!(pool(Some((1000, 1000)), false, 70, None).unwrap(), 70);
        assert_eq!(pool(None, false, 999, None).unwrap(), 60);
    }

    #[test]
    fn what_cannot_fit_is_refused_with_the_flag_to_change() {
        let refusal = |memory, pages| pool(memory, false, 999, pages).unwrap_err().to_string();
        assert!(refusal(Some((1000, 1000)), Some(901)).contains("900 do; lower --num-gpu-blocks-override"));
        assert!(refusal(None, Some(1000)).contains("999 do"));
        assert!(refusal(Some((150, 150)), None).contains("--gpu-memory-utilization"));
    }
}
