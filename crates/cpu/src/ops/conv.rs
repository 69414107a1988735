//! A convolution is a linear layer over the rows that its window covers, laid end to end.

use std::slice;

use tokmill_program::{Grid, Window};

use super::linear::{Linear, linears};
use super::workers::Workers;
use crate::layout::matrix::{Matrix, stride};

/// The places of a window that are gathered and multiplied at a time. More fills more threads; fewer stays in the cache.
const BAND: usize = 1056;

pub struct Conv {
    pub linear: Linear,
    pub window: Window,
}

impl Conv {
    /// Of one item, whose rows lie on `grid`. `gathered` is scratch.
    pub fn run(
        &self,
        workers: &mut Workers,
        memory: &[u8],
        x: Matrix,
        grid: Grid,
        gathered: &mut Vec<f32>,
        out: &mut [f32],
    ) {
        let width = x.width * self.window.taps();
        let out_stride = stride(self.linear.weight.outputs);
        for (band, out) in out.chunks_mut(BAND * out_stride).enumerate() {
            gathered.resize(out.len() / out_stride * stride(width), 0.0);
            workers.fill_rows(gathered, width, |place, out| {
                for (row, out) in self.window.covers(grid, band * BAND + place).zip(out.chunks_mut(x.width)) {
                    match row {
                        Some(row) => out.copy_from_slice(x.row(row)),
                        None => out.fill(0.0),
                    }
                }
            });
            linears(workers, memory, Matrix { values: gathered, width }, slice::from_ref(&self.linear), &mut [out]);
        }
    }
}
