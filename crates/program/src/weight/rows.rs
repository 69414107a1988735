//! A weight of some of another's rows. None of the others' codes are ever read for it.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use super::{BlockScales, Format, Weight};
use crate::quant::{Groups, Packing};

/// The rows whose codes share a word in [`Packing::Awq`].
const AWQ_ROWS: usize = 8;

/// The same runs of bytes from each line of a matrix. They are copied together when they are first read.
#[derive(Serialize, Deserialize)]
pub(super) struct Excerpt {
    line_bytes: usize,
    runs: Vec<Range<usize>>,
    #[serde(skip)]
    copy: OnceLock<Vec<u8>>,
}

impl Excerpt {
    /// `copied` is called once `matrix` is needed no longer.
    pub fn of(&self, matrix: &[u8], copied: impl FnOnce()) -> &[u8] {
        self.copy.get_or_init(|| {
            let lines = matrix.chunks(self.line_bytes);
            let runs: Vec<&[u8]> = lines.flat_map(|line| self.runs.iter().map(|run| &line[run.clone()])).collect();
            let copy = runs.concat();
            copied();
            copy
        })
    }
}

impl Weight {
    /// These runs of its rows, in its own format. It borrows the same storage, unless it parts the rows of a word.
    pub fn select_rows(&self, runs: &[Range<usize>]) -> Self {
        let rows: Vec<usize> = runs.iter().cloned().flatten().collect();
        if rows.iter().copied().eq(0..self.rows) {
            return self.clone();
        }
        let name = format!("{}{runs:?}", self.name);
        let shape = [rows.len(), self.cols];
        let row_bytes = self.format.bytes(self.cols);
        let (format, row_bits) = match &self.format {
            Format::Fp8(scales) => (Format::Fp8(scales.of_rows(self.cols, &rows)), 8 * row_bytes),
            Format::Groups(groups) => {
                let own = groups.of_rows(self.rows, &rows);
                let parts_words = |run: &Range<usize>| !(run.start | run.end).is_multiple_of(AWQ_ROWS);
                if groups.packing == Packing::Awq && runs.iter().any(parts_words) {
                    let mut bytes = vec![0; rows.len() * row_bytes];
                    for (out, &row) in bytes.chunks_mut(row_bytes).zip(&rows) {
                        groups.copy_row(self.bytes(), [self.rows, self.cols], row, out);
                    }
                    return Self::new(&name, shape, Format::Groups(Arc::new(own)), Arc::new(bytes), 0);
                }
                let row_bits = match groups.packing {
                    Packing::Rows => 8 * row_bytes,
                    Packing::Gptq => 32,
                    Packing::Awq => groups.scheme.codes.bits(),
                };
                (Format::Groups(Arc::new(Groups { packing: groups.packing, ..own })), row_bits)
            }
            other => (other.clone(), 8 * row_bytes),
        };

        // The bytes are lines, each of which has `row_bits` of every row. Where rows lie together, there is one line.
        let Self { storage, range, .. } = if self.excerpt.is_some() { self.detached() } else { self.clone() };
        let runs: Vec<_> = runs.iter().map(|run| run.start * row_bits / 8..run.end * row_bits / 8).collect();
        if runs.len() == 1 && format.is_row_major() {
            return Self::new(&name, shape, format, storage, range.start + runs[0].start);
        }
        let excerpt = Some(Arc::new(Excerpt { line_bytes: self.rows * row_bits / 8, runs, copy: OnceLock::new() }));
        Self { name: name.into(), rows: rows.len(), cols: self.cols, format, storage, range, excerpt }
    }

    /// These runs of a vector's values.
    pub fn select_values(&self, runs: &[Range<usize>]) -> Self {
        let all = self.row(0);
        let values: Vec<f32> = runs.iter().flat_map(|run| &all[run.clone()]).copied().collect();
        Self::from_values(&format!("{}{runs:?}", self.name), [1, values.len()], values)
    }
}

impl BlockScales {
    /// For some rows of a matrix of `cols` columns, in the tallest blocks whose rows all come from one of its blocks.
    pub fn of_rows(&self, cols: usize, rows: &[usize]) -> Self {
        let changes = (1..rows.len()).filter(|&at| rows[at] / self.rows != rows[at - 1] / self.rows);
        let height = changes.fold(self.rows, gcd);
        let across = cols.div_ceil(self.cols);
        let lines = rows.iter().step_by(height).map(|row| &self.values[row / self.rows * across..][..across]);
        Self::new([height, self.cols], lines.flatten().copied().collect())
    }
}

/// The greatest common divisor.
pub fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
