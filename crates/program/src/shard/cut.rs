//! Which channels of a value each rank has.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Each rank's *piece* is some runs of channels, end to end. Pieces may overlap, and may differ in length.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cut {
    width: usize,
    /// No run starts where the one before it ends, so equal cuts compare as equal.
    pieces: Arc<[Vec<Range<usize>>]>,
}

impl Cut {
    /// `piece` gives a rank's runs.
    pub fn new<I: IntoIterator<Item = Range<usize>>>(width: usize, ranks: usize, piece: impl Fn(usize) -> I) -> Self {
        let joined = |rank| {
            let mut runs: Vec<Range<usize>> = Vec::new();
            for run in piece(rank) {
                match runs.last_mut() {
                    Some(last) if last.end == run.start => last.end = run.end,
                    _ => runs.push(run),
                }
            }
            runs
        };
        Self { width, pieces: (0..ranks).map(joined).collect() }
    }

    /// Every rank has all of it.
    pub fn whole(width: usize, ranks: usize) -> Self {
        Self::new(width, ranks, |_| Some(0..width))
    }

    /// One run for each rank, in order. It is whole if there are too few channels for that.
    pub fn even(width: usize, ranks: usize) -> Self {
        if width < ranks {
            return Self::whole(width, ranks);
        }
        Self::new(width, ranks, |rank| Some(rank * width / ranks..(rank + 1) * width / ranks))
    }

    /// That of a product's outputs. It keeps each four together if it can, since a device may round their squares together.
    pub fn of_channels(width: usize, ranks: usize) -> Self {
        let fours = Self::even(width.div_ceil(4), ranks);
        if fours.is_whole() {
            return Self::even(width, ranks);
        }
        Self::new(width, ranks, |rank| fours.piece(rank).iter().map(|run| 4 * run.start..width.min(4 * run.end)))
    }

    /// That of values that lie end to end.
    pub fn join(cuts: &[Self]) -> Self {
        let start = |index: usize| cuts[..index].iter().map(Self::width).sum::<usize>();
        Self::new(start(cuts.len()), cuts[0].ranks(), |rank| {
            let runs = move |index: usize| cuts[index].piece(rank).iter().map(move |run| (start(index), run));
            (0..cuts.len()).flat_map(runs).map(|(start, run)| start + run.start..start + run.end)
        })
    }

    /// From a cut of heads, that of their channels.
    pub fn times(&self, head_width: usize) -> Self {
        let widen = |run: &Range<usize>| run.start * head_width..run.end * head_width;
        Self::new(self.width * head_width, self.ranks(), |rank| self.piece(rank).iter().map(widen))
    }

    /// The reverse, unless it parts a head.
    pub fn in_heads(&self, head_width: usize) -> Option<Self> {
        let narrow = |run: &Range<usize>| run.start / head_width..run.end / head_width;
        let heads = Self::new(self.width / head_width, self.ranks(), |rank| self.piece(rank).iter().map(narrow));
        (heads.times(head_width) == *self).then_some(heads)
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn ranks(&self) -> usize {
        self.pieces.len()
    }

    pub fn piece(&self, rank: usize) -> &[Range<usize>] {
        &self.pieces[rank]
    }

    pub fn channels(&self, rank: usize) -> impl Iterator<Item = usize> {
        self.piece(rank).iter().cloned().flatten()
    }

    /// The length of a rank's piece.
    pub fn len(&self, rank: usize) -> usize {
        self.piece(rank).iter().map(Range::len).sum()
    }

    pub fn is_whole(&self) -> bool {
        *self == Self::whole(self.width, self.ranks())
    }

    pub fn has_equal_pieces(&self) -> bool {
        (0..self.ranks()).all(|rank| self.len(rank) == self.len(0))
    }
}
