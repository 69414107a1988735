//! The inputs that tell a tower where each patch lies, in a crop of any size.

use tokmill_models::parts::{LearnedPositions, PatchPositions};
use tokmill_program::{Grid, Rope, Weight};
use tokmill_runtime::Tensor;

/// The learned embeddings, and the cosines and sines of the rope.
pub fn inputs(PatchPositions { learned, rope }: &PatchPositions, grid: Grid) -> [Tensor; 2] {
    let learned = match learned {
        LearnedPositions::Stretched(table) => stretched(table, grid),
        LearnedPositions::Summed { rows, columns } => summed(rows, columns, grid),
    };
    [learned, cos_sin(rope, grid)].map(|values| Tensor::new(grid, values))
}

fn summed(rows: &Weight, columns: &Weight, grid: Grid) -> Vec<f32> {
    let line = columns.values(0..grid.width);
    let mut values = Vec::with_capacity(grid.height * line.len());
    for y in 0..grid.height {
        values.extend(line.iter().zip(rows.row(y).iter().cycle()).map(|(of_column, of_row)| of_column + of_row));
    }
    values
}

/// Bilinear, with the table's corners on the crop's.
fn stretched(table: &Weight, grid: Grid) -> Vec<f32> {
    let (side, width) = (table.rows.isqrt(), table.cols);
    let lines: Vec<_> = (0..side).map(|line| table.values(line * side..(line + 1) * side)).collect();
    // The two lines of the table around a line of patches, and how far it is from the first to the second.
    let between = |index: usize, count: usize| {
        let place = (index * (side - 1)) as f32 / (count - 1).max(1) as f32;
        (place as usize, (place as usize + 1).min(side - 1), place.fract())
    };
    let blend = |a: &f32, b: &f32, share: f32| a * (1.0 - share) + b * share;

    let mut values = Vec::with_capacity(grid.rows() * width);
    for (above, below, share) in (0..grid.height).map(|y| between(y, grid.height)) {
        let line: Vec<_> = lines[above].iter().zip(&lines[below]).map(|(a, b)| blend(a, b, share)).collect();
        for (left, right, share) in (0..grid.width).map(|x| between(x, grid.width)) {
            let [left, right] = [left, right].map(|column| &line[column * width..][..width]);
            values.extend(left.iter().zip(right).map(|(a, b)| blend(a, b, share)));
        }
    }
    values
}

fn cos_sin(rope: &Rope, grid: Grid) -> Vec<f32> {
    let pairs = rope.frequencies.len();
    let mut values = vec![0.0; grid.rows() * 2 * pairs];
    for (patch, row) in values.chunks_mut(2 * pairs).enumerate() {
        for pair in 0..pairs {
            let position = if pair < pairs / 2 { patch / grid.width } else { patch % grid.width };
            (row[pair], row[pairs + pair]) = rope.turn(position, pair);
        }
    }
    values
}
