//! Rounds the rows of a job of [linear layers](crate::linear) into the form that each one's kernel reads.

use std::collections::HashMap;
use std::mem::take;
use std::ops::Range;

use tokmill_program::quant::RUN;

use crate::element::Element;
use crate::linear::Block;
use crate::memory::{Matrix, stride};
use crate::pool::{Disjoint, Pool};
use crate::rounded::{PairRun, Rounded, Run, in_pairs};
use crate::simd::{Kernels, LANES, prefetch};
use crate::weights::Panel;
use crate::workers::{TASK_VALUES, Workers};

/// A task reads too little of a row for the processor to see what comes next, so it prefetches this many rows ahead.
const AHEAD: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// As they are.
    Floats,
    /// The whole matrix in bf16.
    Pairs,
    /// A block's rows in bf16, by run and then by row.
    PairRuns,
    /// The same in 8 bits, with a scale for this many runs.
    Runs(usize),
}

impl Form {
    pub fn of(panel: Panel, kernels: Kernels) -> Self {
        match panel {
            Panel::Blocks(layout) => Self::Runs(layout.scale_runs()),
            Panel::Floats(segments) if segments.element != Element::Bf16Pair => Self::Floats,
            Panel::Floats(_) if kernels.has_tiles() => Self::PairRuns,
            Panel::Floats(_) => Self::Pairs,
        }
    }
}

/// Scratch for each form.
#[derive(Default)]
pub struct Inputs {
    pub pairs: Vec<f32>,
    pub pair_runs: Vec<PairRun>,
    pub runs: Vec<Run>,
}

impl Inputs {
    /// The place of `x` in pairs.
    pub fn paired(&self, x: Matrix) -> Matrix<'_> {
        Matrix { values: &self.pairs[..x.rows() * stride(x.width / 2)], width: x.width / 2 }
    }
}

/// Fills [`Workers::inputs`] for blocks of one `x`, and tells each where its runs are.
pub fn round(workers: &mut Workers, blocks: &mut [Block]) {
    if let Some(block) = blocks.iter().find(|block| block.form == Form::Pairs) {
        pair(workers, block.projection.x);
    }
    let Workers { pool, kernels, inputs } = workers;
    let in_bf16 = blocks.iter_mut().filter(|block| block.form == Form::PairRuns);
    cut_runs(pool, *kernels, &mut inputs.pair_runs, in_bf16.map(|block| (block, 1)));
    let in_bytes = blocks
        .iter_mut()
        .filter_map(|block| if let Form::Runs(runs) = block.form { Some((block, runs)) } else { None });
    cut_runs(pool, *kernels, &mut inputs.runs, in_bytes);
}

fn pair(workers: &mut Workers, x: Matrix) {
    let (mut pairs, width) = (take(&mut workers.inputs.pairs), x.width / 2);
    let len = x.rows() * stride(width);
    pairs.resize(len.max(pairs.len()), 0.0);
    workers.fill_rows(
        &mut pairs[..len],
        width,
        #[inline(always)]
        |row, out| in_pairs(x.row(row), out),
    );
    workers.inputs.pairs = pairs;
}

/// Rounds once for all the blocks that have the same rows. Each comes with its runs that share a scale.
fn cut_runs<'a, 'b: 'a, T: Rounded>(
    pool: &mut Pool,
    kernels: Kernels,
    scratch: &mut Vec<T>,
    blocks: impl Iterator<Item = (&'a mut Block<'b>, usize)>,
) {
    let (mut tasks, mut ungathered, mut len) = (Vec::new(), HashMap::<_, Range<usize>>::new(), 0);
    for (block, scale_runs) in blocks {
        let (height, runs) = (block.height, block.projection.weight.inputs.div_ceil(RUN));
        let key = (block.rows.clone(), height, scale_runs);
        if let Some(done) = ungathered.get(&key) {
            block.runs = done.clone();
            continue;
        }
        (block.runs, len) = (len..len + height * runs, len + height * runs);
        if block.projection.gather.is_none() {
            ungathered.insert(key, block.runs.clone());
        }
        let (block, step) = (&*block, TASK_VALUES.div_ceil(height * RUN).next_multiple_of(scale_runs));
        tasks.extend((0..runs).step_by(step).map(|first| (block, scale_runs, first..runs.min(first + step))));
    }
    scratch.resize(len.max(scratch.len()), T::zeroed());
    let scratch = Disjoint::new(scratch);
    pool.run(tasks.len(), &|task| {
        let (Block { projection, rows, height, runs: place, .. }, scale_runs, runs) = &tasks[task];
        // SAFETY: no other task has both this block and these runs.
        let out = unsafe { scratch.part(place.start + runs.start * height, runs.len() * height) };
        kernels.vectorize(
            #[inline(always)]
            || {
                let inputs = runs.start * RUN..projection.weight.inputs.min(runs.end * RUN);
                let piece = |row| &projection.x.row(projection.source(row))[inputs.clone()];
                for (index, row) in rows.clone().enumerate() {
                    if row + AHEAD < rows.end {
                        piece(row + AHEAD).chunks(LANES).for_each(|line| prefetch(line.as_ptr().cast()));
                    }
                    let x = piece(row);
                    for (out, values) in out.chunks_mut(scale_runs * height).zip(x.chunks(scale_runs * RUN)) {
                        T::fill(values, out[index..].iter_mut().step_by(*height));
                    }
                }
            },
        );
    });
}
