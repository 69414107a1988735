//! Adds adapters' updates to the results of matmuls and tables, a row at a time and in f32.
//!
//! A row without an adapter is not touched. The factors are read where the adapter has them, so loading one copies nothing.

use half::bf16;
use tokmill_program::{Adapter, LowRank, Site, Value};

use super::workers::Workers;
use crate::layout::matrix::{LANES, Matrix};

/// The sums that a dot product keeps apart: enough vectors to hide the latency of an addition.
const SUMS: usize = 4 * LANES;

/// The updates to one op in one pass.
#[derive(Clone, Copy)]
pub struct Updates<'a> {
    /// The adapter of each of the op's rows. It is empty if no row has one.
    pub adapters: &'a [Option<&'a Adapter>],
    pub op: Value,
}

impl<'a> Updates<'a> {
    #[inline(always)]
    pub fn of(&self, row: usize, matrix: usize) -> Option<&'a LowRank> {
        (*self.adapters.get(row)?)?.updates.get(&Site { op: self.op, matrix })
    }

    /// Adds to each row of `out`. `place` gives that row's row in the op, its matrix, and its row in `x`.
    pub fn add(
        &self,
        workers: &mut Workers,
        x: Matrix,
        (out, width): (&mut [f32], usize),
        place: impl Fn(usize) -> [usize; 3] + Sync,
    ) {
        if self.adapters.is_empty() {
            return;
        }
        workers.fill_rows(
            out,
            width,
            #[inline(always)]
            |index, out| {
                let [row, matrix, source] = place(index);
                let Some(update) = self.of(row, matrix) else { return };
                for (a, b) in update.a.vectors().zip(update.b.vectors()) {
                    add_multiple(update.scale * dot(x.row(source), a), b, out);
                }
            },
        );
    }
}

/// For `out`, which is a token's row of a table.
pub fn add_to_table_row(update: &LowRank, token: usize, out: &mut [f32]) {
    for (a, b) in update.a.vectors().zip(update.b.vectors()) {
        add_multiple(update.scale * widen(b[token]), a, out);
    }
}

/// Unlike `to_f32`, it has no branch for NaN, which an adapter never holds.
#[inline(always)]
fn widen(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

#[inline(always)]
fn dot(x: &[f32], vector: &[bf16]) -> f32 {
    let (x, x_rest) = x.as_chunks::<SUMS>();
    let (vector, vector_rest) = vector.as_chunks::<SUMS>();
    let mut sums = [0.0; SUMS];
    for (x, vector) in x.iter().zip(vector) {
        for lane in 0..SUMS {
            sums[lane] += x[lane] * widen(vector[lane]);
        }
    }
    for ((sum, x), &value) in sums.iter_mut().zip(x_rest).zip(vector_rest) {
        *sum += x * widen(value);
    }
    let mut lanes = [0.0; LANES];
    for vector in sums.as_chunks::<LANES>().0 {
        lanes.iter_mut().zip(vector).for_each(|(lane, sum)| *lane += sum);
    }
    lanes.iter().sum()
}

#[inline(always)]
fn add_multiple(factor: f32, vector: &[bf16], out: &mut [f32]) {
    for (out, &value) in out.iter_mut().zip(vector) {
        *out += factor * widen(value);
    }
}
