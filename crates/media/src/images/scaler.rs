//! Scales a whole picture for a vision encoder that takes any size, as transformers' Qwen2-VL processor does.

use anyhow::{Result, ensure};

use super::picture::Picture;
use super::resample::{Filter, resize};

/// The processor refuses a picture that is more than this many times as long as it is wide.
const MAX_ASPECT: usize = 200;

#[derive(Clone, Debug)]
pub struct Scaler {
    /// Both sides become multiples of this.
    pub step: usize,
    pub min_pixels: usize,
    pub max_pixels: usize,
}

impl Scaler {
    /// The width and height that a picture gets.
    pub fn size(&self, width: usize, height: usize) -> Result<[usize; 2]> {
        ensure!(
            width.max(height) <= MAX_ASPECT * width.min(height),
            "the picture is {width}x{height}, and one side may be at most {MAX_ASPECT} times the other; crop it"
        );
        let (sides, step, pixels) = ([width as f64, height as f64], self.step as f64, (width * height) as f64);
        let nearest = sides.map(|side| (side / step).round_ties_even());
        let nearest_pixels = nearest[0] * nearest[1] * step * step;
        let steps = if nearest_pixels > self.max_pixels as f64 {
            let shrink = (pixels / self.max_pixels as f64).sqrt();
            sides.map(|side| (side / shrink / step).floor().max(1.0))
        } else if nearest_pixels < self.min_pixels as f64 {
            let grow = (self.min_pixels as f64 / pixels).sqrt();
            sides.map(|side| (side * grow / step).ceil())
        } else {
            nearest
        };
        Ok(steps.map(|count| count as usize * self.step))
    }

    /// The most squares of `step` that a picture may have. Rounding a side up can add a line of them past the limit.
    pub fn most_squares(&self) -> usize {
        let squares = self.min_pixels.max(self.max_pixels).div_ceil(self.step * self.step);
        let longest_line = (MAX_ASPECT * squares).isqrt() + 1;
        squares + longest_line + squares.isqrt() + 2
    }

    pub fn scale(&self, picture: &Picture) -> Result<Picture> {
        Ok(resize(picture, self.size(picture.width, picture.height)?, Filter::Bicubic))
    }
}
