//! Cuts linear layers into tasks, and hands each to its kernel.

use std::array::from_fn;
use std::cell::RefCell;

use super::round::round;
use super::rows::{Form, Projection, RowBlock};
use crate::host::disjoint::Disjoint;
use crate::kernels::float_matmul::{FloatMatmul, TILE_ROWS};
use crate::kernels::paths::Kernels;
use crate::kernels::quant_matmul::{QuantMatmul, Sums};
use crate::kernels::vector::{BAND, prefetch};
use crate::layout::matrix::{LANES, Matrix, stride};
use crate::layout::packed::{Packed, Panel, STRIP};
use crate::layout::rounded::RoundedRows;
use crate::layout::segments::Segments;
use crate::ops::workers::Workers;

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

/// A matrix, and the bias that follows it.
pub struct Linear {
    pub weight: Packed,
    pub bias: Option<Vec<f32>>,
}

/// All of `x` times each weight, plus its bias.
pub fn linears(workers: &mut Workers, memory: &[u8], x: Matrix, all: &[Linear], outputs: &mut [&mut [f32]]) {
    let projections = all.iter().zip(outputs).map(|(Linear { weight, bias }, out)| Projection {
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
    let mut blocks = Vec::new();
    let mut tasks = 0;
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
            blocks.push(RowBlock { projection, form, rows: start..start + len, height, runs: 0..0, first_task: tasks });
            tasks += projection.weight.strips();
        }
    }
    round(workers, memory, &mut blocks);
    let Workers { threads, kernels, rounded, .. } = workers;
    threads.run(tasks, &|task| {
        let block = &blocks[blocks.partition_point(|block| block.first_task <= task) - 1];
        // SAFETY: no other task has both these rows and this strip.
        unsafe { block.compute(*kernels, memory, rounded, task - block.first_task) }
    });
}

impl RowBlock<'_> {
    /// # Safety
    /// Nothing else may be using the strip's channels of these rows of `out`.
    unsafe fn compute(&self, kernels: Kernels, memory: &[u8], rounded: &RoundedRows, strip: usize) {
        let Projection { x, weight, bias, out, out_stride, .. } = self.projection;
        let matrix = &memory[weight.range()];
        let panels = weight.panels(strip);
        let channel = strip * STRIP;
        let channels = STRIP.min(stride(weight.outputs) - channel);
        assert!(channel + channels <= *out_stride);
        // SAFETY: the caller's contract. No two of these live at once.
        let out_row = |row: usize| unsafe { out.part(row * out_stride + channel, channels) };
        match weight.panel {
            Panel::Floats(segments) if self.form != Form::PairRuns => {
                let x = match self.form {
                    Form::Pairs => rounded.paired(*x),
                    Form::Integers => rounded.integral(*x),
                    _ => *x,
                };
                let out = out.address(self.rows.start * out_stride, self.rows.len() * out_stride).wrapping_add(channel);
                // SAFETY: the caller's contract, and the panels are the matrix's.
                unsafe { self.add_segments(kernels, x, segments, matrix, &panels[..channels / LANES], out) };
            }
            panel => SUMS.with_borrow_mut(|sums| {
                // The lines that the results are copied to arrive while the kernel runs.
                for row in self.rows.clone() {
                    for line in out_row(row).chunks(LANES) {
                        prefetch(line.as_ptr().cast());
                    }
                }
                sums.clear();
                sums.resize(self.height, Sums([0.0; STRIP]));
                let panels = from_fn(|plane| &matrix[panels[plane]..][..weight.panel_bytes()]);
                if let Panel::Blocks(layout) = panel {
                    kernels.quant_matmul(&mut QuantMatmul {
                        x: &rounded.runs[self.runs.clone()],
                        scheme: layout.0,
                        panels,
                        sums,
                    });
                } else {
                    kernels.tile_matmul(&rounded.pair_runs[self.runs.clone()], panels, sums);
                }
                for (row, sums) in self.rows.clone().zip(sums) {
                    out_row(row).copy_from_slice(&sums.0[..channels]);
                }
            }),
        }
        let integers = (self.form == Form::Integers).then(|| rounded.integral(*x));
        kernels.vectorize(
            #[inline(always)]
            || {
                for row in self.rows.clone() {
                    let out = out_row(row);
                    if let Some(integers) = integers {
                        let scale = integers.row(self.projection.source(row))[x.width / 2];
                        out.iter_mut().for_each(|out| *out *= scale);
                    }
                    if let Some(bias) = bias {
                        out.iter_mut().zip(&bias[channel..]).for_each(|(out, bias)| *out += bias);
                    }
                }
            },
        );
    }

    /// Adds up the segments in order.
    ///
    /// # Safety
    /// The panels must lie within `matrix`, and `out` must be this task's place for their channels.
    unsafe fn add_segments(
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
            let matmul = FloatMatmul {
                x: x.values[inputs.start..].as_ptr(),
                rows: &starts[..self.rows.len()],
                weights: matrix.as_ptr(),
                element: segments.element,
                panels,
                pieces: &[segments.values_at(segment)],
                depth: inputs.len(),
                scaled: segments.is_scaled(),
                out,
                out_stride: self.projection.out_stride,
                accumulate: segment > 0,
            };
            // SAFETY: the rows were checked above, and the caller vouches for the rest.
            unsafe { kernels.float_matmul(&matmul) };
        }
    }
}
