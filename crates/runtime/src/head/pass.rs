//! What a platform that computes on the host does for a head.

use std::ops::Range;

use anyhow::Result;
use tokmill_program::HeadPart;
use tokmill_program::interpreter::Matrix;

use crate::{Rows, Span};

/// Which keys the queries of a pass see.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Keys {
    /// Those that the attention's shape says.
    #[default]
    Usual,
    /// The same, without position 0.
    AfterFirst,
    /// Also the later ones of their span.
    WholeSpan,
    /// The usual ones, without the query's own, which the target has yet to compute.
    Earlier,
}

impl Keys {
    /// For a query that usually sees `seen`, in a span that ends at `end`.
    pub fn of(self, seen: Range<usize>, end: usize) -> Range<usize> {
        match self {
            Self::Usual => seen,
            Self::AfterFirst => seen.start.max(1)..seen.end,
            Self::WholeSpan => seen.start..end,
            Self::Earlier => seen.start..seen.end - 1,
        }
    }
}

/// One run of one of a head's programs.
#[derive(Clone, Copy)]
pub struct HeadPass<'a> {
    pub part: HeadPart,
    pub rows: &'a Rows,
    pub spans: &'a [Span],
    /// For each `Op::Input`, a row for each token of the spans.
    pub inputs: &'a [Matrix],
    pub keys: Keys,
}

pub trait HeadCompute {
    /// The head's taps, from the target's latest forward pass.
    fn taps(&self) -> Vec<Matrix>;

    /// Returns the values that [`Head::parts`](tokmill_program::Head::parts) lists. Those of [`HeadPart::Context`] are stored
    /// in the decoder's cache instead.
    fn run(&mut self, pass: HeadPass) -> Result<Vec<Matrix>>;
}
