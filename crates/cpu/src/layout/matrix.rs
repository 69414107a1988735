//! Activations: rows of f32, each padded to whole vectors.

use std::ops::Range;

/// The values in a vector, on every kernel path.
pub const LANES: usize = 16;

/// The distance between rows of this width: whole vectors, so that kernels need no tail.
pub fn stride(width: usize) -> usize {
    width.next_multiple_of(LANES)
}

/// One row for each token. The padding after a row holds anything.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub values: &'a [f32],
    pub width: usize,
}

impl<'a> Matrix<'a> {
    pub fn stride(&self) -> usize {
        stride(self.width)
    }

    pub fn rows(&self) -> usize {
        self.values.len() / self.stride()
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        Self { values: &self.values[rows.start * self.stride()..rows.end * self.stride()], width: self.width }
    }

    pub fn row(&self, row: usize) -> &'a [f32] {
        &self.values[row * self.stride()..][..self.width]
    }
}
