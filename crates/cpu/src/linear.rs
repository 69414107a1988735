//! Linear layers. A task is one strip of a matrix times one block of rows; its segments are added in order.

use std::ops::Range;

use crate::memory::{Matrix, stride};
use crate::multiply::{Product, TILE_ROWS};
use crate::pool::Disjoint;
use crate::simd::{Kernels, LANES};
use crate::weights::{Packed, STRIP};
use crate::workers::Workers;

/// The most rows in a task. More reads the weights less often; fewer keeps the rows in the second-level cache.
const BLOCK_ROWS: usize = 22 * TILE_ROWS;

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

/// Runs projections as one job, so that small ones still fill the threads. `memory` holds their weights.
pub fn project(workers: &mut Workers, memory: &[u8], projections: &[Projection]) {
    let (mut blocks, mut tasks) = (Vec::new(), 0);
    for projection in projections {
        let rows = projection.gather.map_or(projection.x.rows(), <[_]>::len);
        let block_rows = rows.div_ceil(rows.div_ceil(BLOCK_ROWS).max(1)).next_multiple_of(TILE_ROWS);
        for start in (0..rows).step_by(block_rows.max(1)) {
            blocks.push((tasks, projection, start..rows.min(start + block_rows)));
            tasks += projection.weight.strips();
        }
    }
    let kernels = workers.kernels;
    workers.pool.run(tasks, &|task| {
        let (first, projection, rows) = &blocks[blocks.partition_point(|block| block.0 <= task) - 1];
        // SAFETY: no other task has both these rows and this strip.
        unsafe { projection.compute(kernels, memory, rows.clone(), task - first) }
    });
}

impl Projection<'_> {
    /// # Safety
    /// Nothing else may be using the strip's channels of these rows of `out`.
    unsafe fn compute(&self, kernels: Kernels, memory: &[u8], rows: Range<usize>, strip: usize) {
        let (weight, channel) = (self.weight, strip * STRIP);
        let channels = STRIP.min(stride(weight.outputs) - channel);
        assert!(self.x.width >= weight.inputs && channel + channels <= self.out_stride);
        let mut starts = [0; BLOCK_ROWS];
        for (start, row) in starts.iter_mut().zip(rows.clone()) {
            *start = self.gather.map_or(row, |gather| gather[row]) * self.x.stride();
            assert!(*start + weight.inputs <= self.x.values.len());
        }
        let out = self.out.address(rows.start * self.out_stride, rows.len() * self.out_stride).wrapping_add(channel);
        let (matrix, panels) = (&memory[weight.range()], weight.panels(strip));
        for (segment, inputs) in weight.segments().enumerate() {
            let product = Product {
                x: self.x.values[inputs.start..].as_ptr(),
                rows: &starts[..rows.len()],
                weights: matrix.as_ptr(),
                element: weight.element,
                panels: &panels[..channels / LANES],
                runs: &[weight.values_at(segment)],
                depth: inputs.len(),
                scaled: weight.is_scaled(),
                out,
                out_stride: self.out_stride,
                accumulate: segment > 0,
            };
            // SAFETY: the rows and `out` were checked above, and the panels lie within the matrix.
            unsafe { kernels.multiply(&product) };
        }
        if let Some(bias) = self.bias {
            for row in rows {
                // SAFETY: the caller's contract.
                let out = unsafe { self.out.part(row * self.out_stride + channel, channels) };
                out.iter_mut().zip(&bias[channel..]).for_each(|(out, bias)| *out += bias);
            }
        }
    }
}
