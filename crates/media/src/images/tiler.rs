//! Cuts a picture into a vision encoder's square tiles, as transformers' Idefics3 processor does.

use super::picture::Picture;
use super::resample::{Filter, resize};

/// The processor caps `longest_edge` at this, in a step of its own.
const MAX_EDGE: usize = 4096;

#[derive(Clone, Debug)]
pub struct Tiler {
    /// What the longer side is first scaled to, up or down.
    pub longest_edge: Option<usize>,
    /// The side of a tile.
    pub tile: usize,
    pub splits: bool,
}

impl Tiler {
    /// The rows and columns of tiles, or zeros if the picture is not split.
    pub fn grid(&self, width: usize, height: usize) -> [usize; 2] {
        match self.covering(self.scaled([width, height])).map(|side| side / self.tile) {
            [1, 1] => [0, 0],
            [columns, rows] => [rows, columns],
        }
    }

    /// The tiles of the grid, row by row, and then one of the whole picture.
    pub fn tiles(&self, picture: &Picture) -> Vec<Picture> {
        let size = self.scaled([picture.width, picture.height]);
        let resize = |picture: &Picture, size| resize(picture, size, Filter::Lanczos);
        let whole = resize(&resize(picture, size), self.covering(size));
        let [rows, columns] = self.grid(picture.width, picture.height);
        let tiles = (0..rows * columns).map(|at| self.crop(&whole, at / columns, at % columns));
        tiles.chain([resize(&whole, [self.tile; 2])]).collect()
    }

    fn scaled(&self, size: [usize; 2]) -> [usize; 2] {
        let Some(edge) = self.longest_edge else { return size };
        let size = fit(size, edge, 2);
        if edge > MAX_EDGE { fit(size, MAX_EDGE, 1) } else { size }
    }

    /// The size that is stretched to a whole number of tiles.
    fn covering(&self, size: [usize; 2]) -> [usize; 2] {
        if !self.splits {
            return [self.tile; 2];
        }
        let edge = size[0].max(size[1]).next_multiple_of(self.tile);
        fit(size, edge, 1).map(|side| side.next_multiple_of(self.tile))
    }

    fn crop(&self, whole: &Picture, row: usize, column: usize) -> Picture {
        let corner = (row * whole.width + column) * self.tile;
        let rows = whole.rgb[3 * corner..].chunks(3 * whole.width).take(self.tile);
        let rgb = rows.map(|row| &row[..3 * self.tile]).collect::<Vec<_>>().concat();
        Picture { width: self.tile, height: self.tile, rgb }
    }
}

/// Makes the longer side `edge`, and the other a multiple. The floats' roundings can decide the number of tiles.
fn fit([width, height]: [usize; 2], edge: usize, multiple: usize) -> [usize; 2] {
    let aspect = width as f64 / height as f64;
    let shorter = |side: f64| (side as usize).next_multiple_of(multiple).max(1);
    if width >= height { [edge, shorter(edge as f64 / aspect)] } else { [shorter(edge as f64 * aspect), edge] }
}
