//! Linear layers. A task is one strip of a matrix times one block of rows.

use std::array::from_fn;
use std::cell::RefCell;
use std::collections::HashMap;
use std::mem::take;
use std::ops::Range;

use bytemuck::Zeroable;
use tokmill_program::quant::RUN;

use crate::dots::{Dots, Sums};
use crate::element::Element;
use crate::memory::{Matrix, stride};
use crate::multiply::{Product, TILE_ROWS};
use crate::pool::Disjoint;
use crate::rounded::{Run, in_pairs, in_runs};
use crate::segments::Segments;
use crate::simd::{Kernels, LANES};
use crate::weights::{Packed, Panel, STRIP};
use crate::workers::{TASK_VALUES, Workers};

/// The most rows in a task. More reads the weights less often; fewer keeps the rows in the second-level cache.
const BLOCK_ROWS: usize = 22 * TILE_ROWS;
/// The same for quantised weights. More unpacks them less often; fewer keeps the sums in the first-level cache.
const ROUNDED_ROWS: usize = 11 * TILE_ROWS;

thread_local! {
    static SUMS: RefCell<Vec<Sums>> = const { RefCell::new(Vec::new()) };
}

/// `out = x * weight^T + bias`.
pub struct Projection<'a> {
    pub x: Matrix<'a>,
    /// The row of `x` behind each row of `out`. `None` is all of them, in order.
    pub gather: Option<&'a [usize]>,
    pub weight: &'a Packed,
    pub bias: Option<&'a [f32]>,
    pub out: Disjoint<'a, f32>,
    pub out_stride: usize,
}

struct Block<'a> {
    projection: &'a Projection<'a>,
    rows: Range<usize>,
    first_task: usize,
    /// Its part of [`Workers::rounded`], if its weights are quantised.
    rounded: Range<usize>,
}

/// All of `x` times each weight, plus its bias.
pub fn linears(
    workers: &mut Workers,
    memory: &[u8],
    x: Matrix,
    all: &[(Packed, Option<Vec<f32>>)],
    outputs: Vec<&mut [f32]>,
) {
    let projections = all.iter().zip(outputs).map(|((weight, bias), out)| Projection {
        x,
        gather: None,
        weight,
        bias: bias.as_deref(),
        out: Disjoint::new(out),
        out_stride: stride(weight.outputs),
    });
    project(workers, memory, &projections.collect::<Vec<_>>());
}

/// Runs projections of one `x` as one job, so that small ones still fill the threads. `memory` holds their weights.
pub fn project(workers: &mut Workers, memory: &[u8], projections: &[Projection]) {
    let (mut blocks, mut tasks) = (Vec::new(), 0);
    for projection in projections {
        let most = if projection.scale_runs().is_some() { ROUNDED_ROWS } else { BLOCK_ROWS };
        let rows = projection.gather.map_or(projection.x.rows(), <[_]>::len);
        let block_rows = rows.div_ceil(rows.div_ceil(most).max(1)).next_multiple_of(TILE_ROWS);
        for start in (0..rows).step_by(block_rows.max(1)) {
            blocks.push(Block {
                projection,
                rows: start..rows.min(start + block_rows),
                first_task: tasks,
                rounded: 0..0,
            });
            tasks += projection.weight.strips();
        }
    }
    round(workers, &mut blocks);
    let paired = projections.iter().find(|projection| projection.is_paired()).map(|first| pair(workers, first.x));
    let Workers { pool, kernels, rounded, pairs } = workers;
    let pairs = paired.map(|(len, width)| Matrix { values: &pairs[..len], width });
    pool.run(tasks, &|task| {
        let block = &blocks[blocks.partition_point(|block| block.first_task <= task) - 1];
        let x = pairs.filter(|_| block.projection.is_paired()).unwrap_or(block.projection.x);
        // SAFETY: no other task has both these rows and this strip.
        unsafe { block.compute(*kernels, memory, x, &rounded[block.rounded.clone()], task - block.first_task) }
    });
}

/// Rounds the rows that quantised weights multiply, once for all the blocks that have the same ones.
fn round(Workers { pool, kernels, rounded, .. }: &mut Workers, blocks: &mut [Block]) {
    let (mut tasks, mut ungathered, mut len) = (Vec::new(), HashMap::<_, Range<usize>>::new(), 0);
    for block in blocks {
        let Some(scale_runs) = block.projection.scale_runs() else { continue };
        let (rows, runs) = (block.rows.len(), block.projection.weight.inputs.div_ceil(RUN));
        if let Some(done) = ungathered.get(&(block.rows.start, scale_runs)) {
            block.rounded = done.clone();
            continue;
        }
        (block.rounded, len) = (len..len + rows * runs, len + rows * runs);
        if block.projection.gather.is_none() {
            ungathered.insert((block.rows.start, scale_runs), block.rounded.clone());
        }
        let (block, step) = (&*block, TASK_VALUES.div_ceil(rows * RUN).next_multiple_of(scale_runs));
        tasks.extend((0..runs).step_by(step).map(|first| (block, scale_runs, first..runs.min(first + step))));
    }
    rounded.resize(len.max(rounded.len()), Run::zeroed());
    let rounded = Disjoint::new(rounded);
    pool.run(tasks.len(), &|task| {
        let (Block { projection, rows, rounded: place, .. }, scale_runs, runs) = &tasks[task];
        // SAFETY: no other task has both this block and these runs.
        let out = unsafe { rounded.part(place.start + runs.start * rows.len(), runs.len() * rows.len()) };
        kernels.vectorize(
            #[inline(always)]
            || {
                for (index, row) in rows.clone().enumerate() {
                    let x = &projection.x.row(projection.source(row))[runs.start * RUN..projection.weight.inputs];
                    for (out, values) in out.chunks_mut(scale_runs * rows.len()).zip(x.chunks(scale_runs * RUN)) {
                        in_runs(values, out[index..].iter_mut().step_by(rows.len()));
                    }
                }
            },
        );
    });
}

/// Fills [`Workers::pairs`], and returns its length and its width.
fn pair(workers: &mut Workers, x: Matrix) -> (usize, usize) {
    let (mut pairs, width) = (take(&mut workers.pairs), x.width / 2);
    let len = x.rows() * stride(width);
    pairs.resize(len.max(pairs.len()), 0.0);
    workers.fill_rows(
        &mut pairs[..len],
        width,
        #[inline(always)]
        |row, out| in_pairs(x.row(row), out),
    );
    workers.pairs = pairs;
    (len, width)
}

impl Projection<'_> {
    fn is_paired(&self) -> bool {
        matches!(self.weight.panel, Panel::Floats(segments) if segments.element == Element::Bf16Pair)
    }

    /// The runs of a row that share a scale, if the weights are quantised.
    fn scale_runs(&self) -> Option<usize> {
        if let Panel::Blocks(layout) = self.weight.panel { Some(layout.scale_runs()) } else { None }
    }

    /// The row of `x` behind a row of `out`.
    fn source(&self, row: usize) -> usize {
        self.gather.map_or(row, |gather| gather[row])
    }
}

impl Block<'_> {
    /// Floats multiply `x`, and quantised weights `rounded`.
    ///
    /// # Safety
    /// Nothing else may be using the strip's channels of these rows of `out`.
    unsafe fn compute(&self, kernels: Kernels, memory: &[u8], x: Matrix, rounded: &[Run], strip: usize) {
        let Projection { weight, bias, out, out_stride, .. } = self.projection;
        let (matrix, panels, channel) = (&memory[weight.range()], weight.panels(strip), strip * STRIP);
        let channels = STRIP.min(stride(weight.outputs) - channel);
        assert!(channel + channels <= *out_stride);
        // SAFETY: the caller's contract. No two of these live at once.
        let out_row = |row: usize| unsafe { out.part(row * out_stride + channel, channels) };
        match weight.panel {
            Panel::Floats(segments) => {
                let out = out.address(self.rows.start * out_stride, self.rows.len() * out_stride).wrapping_add(channel);
                // SAFETY: the caller's contract, and the panels are the matrix's.
                unsafe { self.multiply(kernels, x, segments, matrix, &panels[..channels / LANES], out) };
            }
            Panel::Blocks(layout) => SUMS.with_borrow_mut(|sums| {
                sums.clear();
                sums.resize(2 * self.rows.len(), Sums([0.0; STRIP]));
                let (sums, open) = sums.split_at_mut(self.rows.len());
                let panels = from_fn(|plane| &matrix[panels[plane]..][..weight.panel_bytes()]);
                kernels.dots(&mut Dots { x: rounded, quant: layout.0, panels, sums, open });
                self.rows.clone().zip(sums).for_each(|(row, sums)| out_row(row).copy_from_slice(&sums.0[..channels]));
            }),
        }
        if let Some(bias) = bias {
            for row in self.rows.clone() {
                out_row(row).iter_mut().zip(&bias[channel..]).for_each(|(out, bias)| *out += bias);
            }
        }
    }

    /// Adds up the segments in order.
    ///
    /// # Safety
    /// The panels must lie within `matrix`, and `out` must be this task's place for their channels.
    unsafe fn multiply(
        &self,
        kernels: Kernels,
        x: Matrix,
        segments: Segments,
        matrix: &[u8],
        panels: &[usize],
        out: *mut f32,
    ) {
        let mut starts = [0; BLOCK_ROWS];
        for (start, row) in starts.iter_mut().zip(self.rows.clone()) {
            *start = self.projection.source(row) * x.stride();
            assert!(*start + segments.inputs <= x.values.len());
        }
        for (segment, inputs) in segments.iter().enumerate() {
            let product = Product {
                x: x.values[inputs.start..].as_ptr(),
                rows: &starts[..self.rows.len()],
                weights: matrix.as_ptr(),
                element: segments.element,
                panels,
                runs: &[segments.values_at(segment)],
                depth: inputs.len(),
                scaled: segments.is_scaled(),
                out,
                out_stride: self.projection.out_stride,
                accumulate: segment > 0,
            };
            // SAFETY: the rows were checked above, and the caller vouches for the rest.
            unsafe { kernels.multiply(&product) };
        }
    }
}
