//! Scales a whole picture for a vision encoder, as transformers' processors do with torchvision.

use anyhow::{Result, ensure};

use super::picture::Picture;
use super::resample::{Filter, resize};

/// Qwen's processor refuses a picture that is more than this many times as long as it is wide.
const MAX_ASPECT: usize = 200;

#[derive(Clone, Debug)]
pub struct Scaler {
    /// Both sides become multiples of this.
    pub step: usize,
    pub scaling: Scaling,
}

#[derive(Clone, Copy, Debug)]
pub enum Scaling {
    /// As near to the picture's own size as these allow. Qwen's.
    Nearest { min_pixels: usize, max_pixels: usize },
    /// To a square, whatever the picture's shape. Gemma 3's.
    Stretched { side: usize },
    /// Up or down, to as many squares of `step` as fit this count. Gemma 4's.
    Fitted { squares: usize },
}

impl Scaler {
    /// The width and height that a picture gets.
    pub fn size(&self, width: usize, height: usize) -> Result<[usize; 2]> {
        match self.scaling {
            Scaling::Nearest { min_pixels, max_pixels } => self.nearest([width, height], min_pixels, max_pixels),
            Scaling::Stretched { side } => Ok([side; 2]),
            Scaling::Fitted { squares } => Ok(self.fitted([width, height], squares)),
        }
    }

    fn nearest(&self, [width, height]: [usize; 2], min_pixels: usize, max_pixels: usize) -> Result<[usize; 2]> {
        ensure!(
            width.max(height) <= MAX_ASPECT * width.min(height),
            "the picture is {width}x{height}, and one side may be at most {MAX_ASPECT} times the other; crop it"
        );
        let (sides, step, pixels) = ([width as f64, height as f64], self.step as f64, (width * height) as f64);
        let nearest = sides.map(|side| (side / step).round_ties_even());
        let nearest_pixels = nearest[0] * nearest[1] * step * step;
        let steps = if nearest_pixels > max_pixels as f64 {
            let shrink = (pixels / max_pixels as f64).sqrt();
            sides.map(|side| (side / shrink / step).floor().max(1.0))
        } else if nearest_pixels < min_pixels as f64 {
            let grow = (min_pixels as f64 / pixels).sqrt();
            sides.map(|side| (side * grow / step).ceil())
        } else {
            nearest
        };
        Ok(steps.map(|count| count as usize * self.step))
    }

    fn fitted(&self, [width, height]: [usize; 2], squares: usize) -> [usize; 2] {
        let grow = ((squares * self.step * self.step) as f64 / (width * height) as f64).sqrt();
        let steps = match [width, height].map(|side| (grow * side as f64 / self.step as f64) as usize) {
            [_, 0] => [(width / height).min(squares), 1],
            [0, _] => [1, (height / width).min(squares)],
            steps => steps,
        };
        steps.map(|count| count * self.step)
    }

    /// The most squares of `step` that a picture may have.
    pub fn most_squares(&self) -> usize {
        match self.scaling {
            Scaling::Nearest { min_pixels, max_pixels } => {
                // Rounding a side up can add a line of them past the limit.
                let squares = min_pixels.max(max_pixels).div_ceil(self.step * self.step);
                let longest_line = (MAX_ASPECT * squares).isqrt() + 1;
                squares + longest_line + squares.isqrt() + 2
            }
            Scaling::Stretched { side } => (side / self.step).pow(2),
            Scaling::Fitted { squares } => squares,
        }
    }

    pub fn scale(&self, picture: &Picture) -> Result<Picture> {
        let filter = if let Scaling::Stretched { .. } = self.scaling { Filter::Bilinear } else { Filter::Bicubic };
        Ok(resize(picture, self.size(picture.width, picture.height)?, filter))
    }
}
