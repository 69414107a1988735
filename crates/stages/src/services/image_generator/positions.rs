//! Where the denoiser's rows are: its rope over three axes, and the padding of its sequences.

use tokmill_models::parts::ZImage;
use tokmill_program::Grid;
use tokmill_runtime::Tensor;

/// The frequencies of each axis. A position is a place in the text, a row and a column.
pub struct RopeAxes(pub [Vec<f64>; 3]);

impl RopeAxes {
    /// The cosines and sines of a caption's rows.
    pub fn of_caption(&self, len: usize) -> Tensor {
        Tensor::new(Grid::line(len), self.cos_sin((1..=len).map(|place| [place, 0, 0])))
    }

    /// The same for a picture, which comes after its caption in the text. Its pads are at the origin.
    pub fn of_picture(&self, grid: Grid, pads: usize, caption_len: usize) -> Tensor {
        let patches = (0..grid.rows()).map(|index| [caption_len + 1, index / grid.width, index % grid.width]);
        Tensor::new(Grid::line(grid.rows() + pads), self.cos_sin(patches.chain(vec![[0; 3]; pads])))
    }

    /// For each position, all its cosines and then all its sines.
    fn cos_sin(&self, positions: impl Iterator<Item = [usize; 3]>) -> Vec<f32> {
        let mut values = Vec::new();
        let mut angles = Vec::new();
        for position in positions {
            angles.clear();
            for (frequencies, coordinate) in self.0.iter().zip(position) {
                angles.extend(frequencies.iter().map(|frequency| (frequency * coordinate as f64) as f32));
            }
            values.extend(angles.iter().map(|angle| angle.cos()));
            values.extend(angles.iter().map(|angle| angle.sin()));
        }
        values
    }
}

/// The input that fills a sequence of `len` rows up to the model's multiple.
pub fn padding(len: usize) -> Tensor {
    let pads = len.next_multiple_of(ZImage::MULTIPLE) - len;
    Tensor::new(Grid::line(pads), vec![1.0; pads])
}
