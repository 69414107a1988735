//! How [`Op::Pool`](crate::Op::Pool) makes one row of several.

use std::ops::Range;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reduction {
    First,
    Last,
    /// Of each channel. A NaN wins.
    Max,
    Mean,
    /// The sum, divided by the root of the count.
    RootMean,
    /// Each row counts as often as its position, from 1.
    WeightedMean,
}

impl Reduction {
    /// The rows that it reads, of an item that has `len`. `range` is the op's start and end, which may hold anything.
    pub fn rows(self, range: &[f32], len: usize) -> Range<usize> {
        let end = (range[1] as usize).min(len);
        let start = (range[0] as usize).min(end);
        match self {
            Self::First => start..end.min(start + 1),
            Self::Last => start.max(end.saturating_sub(1))..end,
            _ => start..end,
        }
    }

    /// Folds those rows into `out`, in order. `row` gives the one at a position.
    #[inline(always)]
    pub fn fold<'a>(self, rows: Range<usize>, row: impl Fn(usize) -> &'a [f32], out: &mut [f32]) {
        out.fill(if self == Self::Max { f32::NEG_INFINITY } else { 0.0 });
        let mut total = 0.0;
        for position in rows {
            let weight = if self == Self::WeightedMean { (position + 1) as f32 } else { 1.0 };
            total += weight;
            for (out, &x) in out.iter_mut().zip(row(position)) {
                *out = match self {
                    Self::Max if x > *out || x.is_nan() => x,
                    Self::Max => *out,
                    _ => *out + x * weight,
                };
            }
        }
        let divisor = match self {
            Self::Max => 1.0,
            Self::RootMean => total.sqrt(),
            _ => total,
        };
        out.iter_mut().for_each(|out| *out /= divisor);
    }
}

#[cfg(test)]
mod tests {
    use super::Reduction::*;

    #[test]
    fn each_reduction_takes_its_part_of_a_range_that_is_cut_to_the_item() {
        let rows = [[100.0], [1.0], [8.0], [3.0], [4.0]];
        let reduced = [First, Last, Max, Mean, RootMean, WeightedMean].map(|reduction| {
            let mut out = [f32::NAN];
            reduction.fold(reduction.rows(&[1.0, 9.0], rows.len()), |position| &rows[position], &mut out);
            out[0]
        });
        assert_eq!(reduced, [1.0, 4.0, 8.0, 4.0, 8.0, 58.0 / 14.0]);
    }
}
