//! Linear layers. A task is one strip of a matrix times one block of rows.

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;

use crate::dots::{Dots, Sums};
use crate::inputs::{self, Form, Inputs};
use crate::memory::{Matrix, stride};
use crate::multiply::{Product, TILE_ROWS};
use crate::pool::Disjoint;
use crate::segments::Segments;
use crate::simd::{BAND, Kernels, LANES, prefetch};
use crate::weights::{Packed, Panel, STRIP};
use crate::workers::Workers;

/// The most rows in a task. More reads the weights less often; fewer keeps the rows in the second-level cache.
const BLOCK_ROWS: usize = 22 * TILE_ROWS;
/// The same for quantised weights. More unpacks them less often; fewer keeps the sums in the first-level cache.
const ROUNDED_ROWS: usize = 11 * TILE_ROWS;
/// The same for a matrix unit.
const BANDED_ROWS: usize = 8 * BAND;
/// From this many rows, quantised weights are faster on a matrix unit, padding and all.
const PADDED_ROWS: usize = 26;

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

pub struct Block<'a> {
    pub projection: &'a Projection<'a>,
    pub form: Form,
    pub rows: Range<usize>,
    /// The number of those and of the padding after them, which holds anything and whose results are dropped.
    pub height: usize,
    /// Its part of the [`Inputs`], if its form has runs.
    pub runs: Range<usize>,
    first_task: usize,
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
        let form = Form::of(projection.weight.panel, workers.kernels);
        let (most, multiple, padded_from) = match projection.weight.panel {
            Panel::Floats(_) if form == Form::PairRuns => (BANDED_ROWS, BAND, BAND),
            Panel::Floats(_) => (BLOCK_ROWS, TILE_ROWS, usize::MAX),
            Panel::Blocks(layout) if workers.kernels.has_tiles_for(layout.0) => (BANDED_ROWS, BAND, PADDED_ROWS),
            Panel::Blocks(_) => (ROUNDED_ROWS, TILE_ROWS, usize::MAX),
        };
        let rows = projection.gather.map_or(projection.x.rows(), <[_]>::len);
        let block_rows = rows.div_ceil(rows.div_ceil(most).max(1)).next_multiple_of(multiple);
        for start in (0..rows).step_by(block_rows.max(1)) {
            let len = block_rows.min(rows - start);
            let height = if len >= padded_from { len.next_multiple_of(multiple) } else { len };
            blocks.push(Block { projection, form, rows: start..start + len, height, runs: 0..0, first_task: tasks });
            tasks += projection.weight.strips();
        }
    }
    inputs::round(workers, &mut blocks);
    let Workers { pool, kernels, inputs } = workers;
    pool.run(tasks, &|task| {
        let block = &blocks[blocks.partition_point(|block| block.first_task <= task) - 1];
        // SAFETY: no other task has both these rows and this strip.
        unsafe { block.compute(*kernels, memory, inputs, task - block.first_task) }
    });
}

impl Projection<'_> {
    /// The row of `x` behind a row of `out`.
    pub fn source(&self, row: usize) -> usize {
        self.gather.map_or(row, |gather| gather[row])
    }
}

impl Block<'_> {
    /// # Safety
    /// Nothing else may be using the strip's channels of these rows of `out`.
    unsafe fn compute(&self, kernels: Kernels, memory: &[u8], inputs: &Inputs, strip: usize) {
        let Projection { x, weight, bias, out, out_stride, .. } = self.projection;
        let (matrix, panels, channel) = (&memory[weight.range()], weight.panels(strip), strip * STRIP);
        let channels = STRIP.min(stride(weight.outputs) - channel);
        assert!(channel + channels <= *out_stride);
        // SAFETY: the caller's contract. No two of these live at once.
        let out_row = |row: usize| unsafe { out.part(row * out_stride + channel, channels) };
        match weight.panel {
            Panel::Floats(segments) if self.form != Form::PairRuns => {
                let x = if self.form == Form::Pairs { inputs.paired(*x) } else { *x };
                let out = out.address(self.rows.start * out_stride, self.rows.len() * out_stride).wrapping_add(channel);
                // SAFETY: the caller's contract, and the panels are the matrix's.
                unsafe { self.multiply(kernels, x, segments, matrix, &panels[..channels / LANES], out) };
            }
            panel => SUMS.with_borrow_mut(|sums| {
                // The lines that the results are copied to arrive while the kernel runs.
                for row in self.rows.clone() {
                    out_row(row).chunks(LANES).for_each(|line| prefetch(line.as_ptr().cast()));
                }
                sums.clear();
                sums.resize(2 * self.height, Sums([0.0; STRIP]));
                let (sums, open) = sums.split_at_mut(self.height);
                let panels = from_fn(|plane| &matrix[panels[plane]..][..weight.panel_bytes()]);
                if let Panel::Blocks(layout) = panel {
                    kernels.dots(&mut Dots { x: &inputs.runs[self.runs.clone()], quant: layout.0, panels, sums, open });
                } else {
                    kernels.multiply_tiles(&inputs.pair_runs[self.runs.clone()], panels, sums);
                }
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
