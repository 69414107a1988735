//! Rounds the rows of a job of linear layers into the form that each one's kernel reads.

use std::collections::HashMap;
use std::mem::take;
use std::ops::Range;

use tokmill_program::quant::RUN;

use super::rows::{Form, RowBlock};
use crate::host::disjoint::Disjoint;
use crate::host::threads::ThreadPool;
use crate::kernels::paths::Kernels;
use crate::kernels::vector::prefetch;
use crate::layout::matrix::{LANES, stride};
use crate::layout::rounded::{Rounded, in_integers, in_ordered_runs, in_pairs, in_runs};
use crate::ops::workers::{TASK_VALUES, Workers};

/// A task reads too little of a row for the processor to see what comes next, so it prefetches this many rows ahead.
const AHEAD: usize = 8;

/// Fills [`Workers::rounded`] for blocks of one `x`, and tells each where its runs are.
pub fn round(workers: &mut Workers, memory: &[u8], blocks: &mut [RowBlock]) {
    if let Some(block) = blocks.iter().find(|block| block.form == Form::Pairs) {
        let (x, scratch) = (block.projection.x, take(&mut workers.rounded.pairs));
        workers.rounded.pairs = whole_matrix(
            workers,
            scratch,
            [x.rows(), x.width / 2],
            #[inline(always)]
            |row, out| in_pairs(x.row(row), out),
        );
    }
    if let Some(block) = blocks.iter().find(|block| block.form == Form::Integers) {
        let (x, scratch) = (block.projection.x, take(&mut workers.rounded.integers));
        workers.rounded.integers = whole_matrix(
            workers,
            scratch,
            [x.rows(), x.width / 2 + 1],
            #[inline(always)]
            |row, out| out[x.width / 2] = in_integers(x.row(row), bytemuck::cast_slice_mut(out)),
        );
    }
    let Workers { threads, kernels, rounded, .. } = workers;
    cut_runs(
        threads,
        *kernels,
        memory,
        &mut rounded.pair_runs,
        blocks.iter_mut().filter(|it| it.form == Form::PairRuns),
    );
    cut_runs(threads, *kernels, memory, &mut rounded.runs, blocks.iter_mut().filter(|it| it.form == Form::Runs));
}

fn whole_matrix(
    workers: &mut Workers,
    mut scratch: Vec<f32>,
    [rows, width]: [usize; 2],
    fill: impl Fn(usize, &mut [f32]) + Sync,
) -> Vec<f32> {
    let len = rows * stride(width);
    scratch.resize(len.max(scratch.len()), 0.0);
    workers.fill_rows(&mut scratch[..len], width, fill);
    scratch
}

/// Rounds once for all the blocks that have the same rows, and the same order of inputs.
fn cut_runs<'a, 'b: 'a, T: Rounded>(
    threads: &mut ThreadPool,
    kernels: Kernels,
    memory: &[u8],
    scratch: &mut Vec<T>,
    blocks: impl Iterator<Item = &'a mut RowBlock<'b>>,
) {
    let mut tasks = Vec::new();
    let mut ungathered = HashMap::<_, Range<usize>>::new();
    let mut len = 0;
    for block in blocks {
        let height = block.height;
        let runs = block.projection.weight.inputs.div_ceil(RUN);
        let key = (block.rows.clone(), height, block.projection.weight.order(memory).map(<[u32]>::as_ptr));
        if let Some(done) = ungathered.get(&key) {
            block.runs = done.clone();
            continue;
        }
        block.runs = len..len + height * runs;
        len = block.runs.end;
        if block.projection.gather.is_none() {
            ungathered.insert(key, block.runs.clone());
        }
        let block = &*block;
        let step = TASK_VALUES.div_ceil(height * RUN);
        tasks.extend((0..runs).step_by(step).map(|first| (block, first..runs.min(first + step))));
    }
    scratch.resize(len.max(scratch.len()), T::zeroed());
    let scratch = Disjoint::new(scratch);
    threads.run(tasks.len(), &|task| {
        let (RowBlock { projection, rows, height, runs: place, .. }, runs) = &tasks[task];
        // SAFETY: no other task has both this block and these runs.
        let out = unsafe { scratch.part(place.start + runs.start * height, runs.len() * height) };
        kernels.vectorize(
            #[inline(always)]
            || {
                let inputs = runs.start * RUN..projection.weight.inputs.min(runs.end * RUN);
                if let Some(order) = projection.weight.order(memory) {
                    for (index, row) in rows.clone().enumerate() {
                        let values = projection.x.row(projection.source(row));
                        in_ordered_runs(values, &order[inputs.clone()], out[index..].iter_mut().step_by(*height));
                    }
                    return;
                }
                let piece = |row| &projection.x.row(projection.source(row))[inputs.clone()];
                for (index, row) in rows.clone().enumerate() {
                    if row + AHEAD < rows.end {
                        for line in piece(row + AHEAD).chunks(LANES) {
                            prefetch(line.as_ptr().cast());
                        }
                    }
                    in_runs(piece(row), out[index..].iter_mut().step_by(*height));
                }
            },
        );
    });
}
