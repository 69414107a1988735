//! What a job of linear layers consists of: projections, each cut into blocks of rows.

use std::ops::Range;

use crate::host::disjoint::Disjoint;
use crate::kernels::paths::Kernels;
use crate::layout::element::Element;
use crate::layout::matrix::Matrix;
use crate::layout::packed::{Packed, Panel};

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

impl Projection<'_> {
    /// The row of `x` behind a row of `out`.
    pub fn source(&self, row: usize) -> usize {
        self.gather.map_or(row, |gather| gather[row])
    }
}

/// The rows of a projection that one task multiplies by one strip.
pub struct RowBlock<'a> {
    pub projection: &'a Projection<'a>,
    pub form: Form,
    pub rows: Range<usize>,
    /// The number of those and of the padding after them, which holds anything and whose results are dropped.
    pub height: usize,
    /// Its part of the rounded rows, if its form has runs.
    pub runs: Range<usize>,
    pub first_task: usize,
}

/// How a matmul reads its input's rows.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// As they are.
    Floats,
    /// The whole matrix in bf16.
    Pairs,
    /// The whole matrix in 16-bit integers, with a scale for each row.
    Integers,
    /// A block's rows in bf16, by run and then by row.
    PairRuns,
    /// The same in 8 bits, with a scale for each run.
    Runs,
}

impl Form {
    pub fn of(panel: Panel, kernels: Kernels) -> Self {
        match panel {
            Panel::Blocks(_) => Self::Runs,
            Panel::Floats(segments) if segments.element == Element::IntegerPair => Self::Integers,
            Panel::Floats(segments) if segments.element != Element::Bf16Pair => Self::Floats,
            Panel::Floats(_) if kernels.has_tiles() => Self::PairRuns,
            Panel::Floats(_) => Self::Pairs,
        }
    }
}
