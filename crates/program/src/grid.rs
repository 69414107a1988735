//! Rows that lie on a grid, and the windows that convolutions slide over it.

use serde::{Deserialize, Serialize};

/// Rows in row-major order. A sequence has a height of 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Grid {
    pub height: usize,
    pub width: usize,
}

impl Grid {
    pub fn line(rows: usize) -> Self {
        Self { height: 1, width: rows }
    }

    pub fn rows(self) -> usize {
        self.height * self.width
    }
}

/// Each pair is for the height, then the width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub size: [usize; 2],
    pub stride: [usize; 2],
    /// Zeros on either side.
    pub padding: [usize; 2],
    /// Each row is first repeated this often, down and across.
    pub zoom: usize,
}

impl Window {
    /// Squares that lie side by side.
    pub fn blocks(side: usize) -> Self {
        Self { size: [side; 2], stride: [side; 2], padding: [0; 2], zoom: 1 }
    }

    /// The rows that it covers at a time.
    pub fn taps(&self) -> usize {
        self.size[0] * self.size[1]
    }

    /// The places that it takes on a grid.
    pub fn over(&self, grid: Grid) -> Grid {
        let along =
            |axis: usize, len| (len * self.zoom + 2 * self.padding[axis] - self.size[axis]) / self.stride[axis] + 1;
        Grid { height: along(0, grid.height), width: along(1, grid.width) }
    }

    /// The rows of `grid` that it covers at one of those places. Padding is `None`.
    pub fn covers(self, grid: Grid, place: usize) -> impl Iterator<Item = Option<usize>> {
        let across = self.over(grid).width;
        let along = move |axis: usize, place: usize, tap: usize, len: usize| {
            let zoomed = (place * self.stride[axis] + tap).checked_sub(self.padding[axis])?;
            Some(zoomed / self.zoom).filter(|&at| at < len)
        };
        (0..self.taps()).map(move |tap| {
            let y = along(0, place / across, tap / self.size[1], grid.height)?;
            Some(y * grid.width + along(1, place % across, tap % self.size[1], grid.width)?)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_sees_padding_strides_and_zoomed_rows() {
        let strided = Window { size: [1, 3], stride: [1, 2], padding: [0, 1], zoom: 1 };
        assert_eq!(strided.over(Grid::line(5)), Grid::line(3));
        assert_eq!(strided.covers(Grid::line(5), 2).collect::<Vec<_>>(), [Some(3), Some(4), None]);

        let (zoomed, grid) =
            (Window { size: [3, 3], stride: [1, 1], padding: [1, 1], zoom: 2 }, Grid { height: 2, width: 3 });
        assert_eq!(zoomed.over(grid), Grid { height: 4, width: 6 });
        let covered: Vec<_> = zoomed.covers(grid, 6 + 5).collect();
        assert_eq!(covered, [Some(2), Some(2), None, Some(2), Some(2), None, Some(5), Some(5), None]);
    }
}
