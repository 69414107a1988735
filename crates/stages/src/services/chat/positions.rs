//! The inputs that tell a tower where each patch lies, in a crop of any size.

use tokmill_models::parts::PatchPositions;
use tokmill_program::{Grid, Rope};
use tokmill_runtime::Tensor;

pub struct Positions {
    /// The lines of the square of learned embeddings.
    lines: Vec<Vec<f32>>,
    /// Of one embedding.
    width: usize,
    rope: Rope,
}

impl Positions {
    pub fn new(PatchPositions { table, rope }: PatchPositions) -> Self {
        let side = table.rows.isqrt();
        let lines = (0..side).map(|line| table.values(line * side..(line + 1) * side)).collect();
        Self { lines, width: table.cols, rope }
    }

    /// The learned embeddings, and the cosines and sines of the rope.
    pub fn inputs(&self, grid: Grid) -> [Tensor; 2] {
        [self.stretched(grid), self.cos_sin(grid)].map(|values| Tensor::new(grid, values))
    }

    /// Bilinear, with the table's corners on the crop's.
    fn stretched(&self, grid: Grid) -> Vec<f32> {
        let side = self.lines.len();
        // The two lines of the table around a line of patches, and how far it is from the first to the second.
        let between = |index: usize, count: usize| {
            let place = (index * (side - 1)) as f32 / (count - 1).max(1) as f32;
            (place as usize, (place as usize + 1).min(side - 1), place.fract())
        };
        let blend = |a: &f32, b: &f32, share: f32| a * (1.0 - share) + b * share;

        let mut values = Vec::with_capacity(grid.rows() * self.width);
        for (above, below, share) in (0..grid.height).map(|y| between(y, grid.height)) {
            let line: Vec<_> =
                self.lines[above].iter().zip(&self.lines[below]).map(|(a, b)| blend(a, b, share)).collect();
            for (left, right, share) in (0..grid.width).map(|x| between(x, grid.width)) {
                let [left, right] = [left, right].map(|column| &line[column * self.width..][..self.width]);
                values.extend(left.iter().zip(right).map(|(a, b)| blend(a, b, share)));
            }
        }
        values
    }

    fn cos_sin(&self, grid: Grid) -> Vec<f32> {
        let pairs = self.rope.frequencies.len();
        let mut values = vec![0.0; grid.rows() * 2 * pairs];
        for (patch, row) in values.chunks_mut(2 * pairs).enumerate() {
            for pair in 0..pairs {
                let position = if pair < pairs / 2 { patch / grid.width } else { patch % grid.width };
                (row[pair], row[pairs + pair]) = self.rope.turn(position, pair);
            }
        }
        values
    }
}
