//! Resampling with the roundings of Pillow and of PyTorch, so that a model sees the very pixels that transformers gives it.

use std::f64::consts::PI;

use super::picture::Picture;

/// The most bits of fraction that a weight has.
const MOST_BITS: u32 = 22;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filter {
    /// As Pillow computes it.
    Lanczos,
    /// As PyTorch computes it for bytes, with antialiasing.
    Bicubic,
    /// The same.
    Bilinear,
}

/// For each pixel of the result along one axis, the run of source pixels that makes it.
struct Taps {
    /// The first pixel, and a weight for each.
    runs: Vec<(usize, Vec<i32>)>,
    /// The weights are fixed-point numbers with this many bits of fraction.
    bits: u32,
}

pub fn resize(picture: &Picture, [width, height]: [usize; 2], filter: Filter) -> Picture {
    // Each pass rounds to bytes, so their order shows. This is how Pillow 13 chooses it.
    let shrinks_mostly_in_height = picture.height.saturating_sub(height) > 2 * picture.width.saturating_sub(width);
    if filter == Filter::Lanczos && shrinks_mostly_in_height {
        return resize_horizontally(&resize_vertically(picture, height, filter), width, filter);
    }
    resize_vertically(&resize_horizontally(picture, width, filter), height, filter)
}

fn resize_horizontally(picture: &Picture, width: usize, filter: Filter) -> Picture {
    if width == picture.width {
        return picture.clone();
    }
    let taps = Taps::new(picture.width, width, filter);
    let mut rgb = vec![[0; 3]; width * picture.height];
    for (row, out) in picture.rgb.as_chunks::<3>().0.chunks(picture.width).zip(rgb.chunks_mut(width)) {
        for ((first, weights), out) in taps.runs.iter().zip(out) {
            let mut sums = [taps.half(); 3];
            for (pixel, weight) in row[*first..].iter().zip(weights) {
                sums = std::array::from_fn(|channel| sums[channel] + i32::from(pixel[channel]) * weight);
            }
            *out = sums.map(|sum| taps.to_byte(sum));
        }
    }
    Picture { width, height: picture.height, rgb: rgb.into_flattened() }
}

fn resize_vertically(picture: &Picture, height: usize, filter: Filter) -> Picture {
    if height == picture.height {
        return picture.clone();
    }
    let stride = 3 * picture.width;
    let mut rgb = Vec::with_capacity(stride * height);
    let mut sums = vec![0; stride];
    let taps = Taps::new(picture.height, height, filter);
    for (first, weights) in &taps.runs {
        sums.fill(taps.half());
        for (row, weight) in picture.rgb[first * stride..].chunks(stride).zip(weights) {
            sums.iter_mut().zip(row).for_each(|(sum, &byte)| *sum += i32::from(byte) * weight);
        }
        rgb.extend(sums.iter().map(|&sum| taps.to_byte(sum)));
    }
    Picture { width: picture.width, height, rgb }
}

impl Filter {
    /// How far it reaches to either side.
    fn radius(self) -> f64 {
        match self {
            Self::Lanczos => 3.0,
            Self::Bicubic => 2.0,
            Self::Bilinear => 1.0,
        }
    }

    fn at(self, distance: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
        let x = distance.abs();
        match self {
            _ if x >= self.radius() => 0.0,
            Self::Lanczos => sinc(x) * sinc(x / self.radius()),
            // Keys' cubic, with a = -0.5.
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0,
            Self::Bilinear => 1.0 - x,
        }
    }

    /// The bits of fraction for weights up to `largest`. PyTorch takes as many as fit an `i16`.
    fn bits(self, largest: f64) -> u32 {
        let fits = |bits: &u32| (largest * f64::from(1 << bits)).round() <= f64::from(i16::MAX);
        match self {
            Self::Lanczos => MOST_BITS,
            Self::Bicubic | Self::Bilinear => {
                (1..=MOST_BITS).take_while(fits).last().expect("a weight is at most about 1")
            }
        }
    }
}

impl Taps {
    fn new(from: usize, to: usize, filter: Filter) -> Self {
        let step = from as f64 / to as f64;
        let stretch = step.max(1.0);
        let reach = filter.radius() * stretch;
        let around = |centre: f64| {
            let [first, end] = [-reach, reach].map(|reach| ((centre + reach + 0.5) as usize).min(from));
            let weights: Vec<f64> = (first..end).map(|at| filter.at((at as f64 - centre + 0.5) / stretch)).collect();
            let total: f64 = weights.iter().sum();
            (first, Vec::from_iter(weights.iter().map(|weight| weight / total)))
        };
        let exact: Vec<_> = (0..to).map(|at| around((at as f64 + 0.5) * step)).collect();
        let bits = filter.bits(exact.iter().flat_map(|(_, weights)| weights).copied().fold(0.0, f64::max));
        let fixed = |weight: &f64| (weight * f64::from(1 << bits)).round() as i32;
        Self {
            runs: exact.iter().map(|(first, weights)| (*first, weights.iter().map(fixed).collect())).collect(),
            bits,
        }
    }

    /// What a sum starts from, so that it is rounded to the nearest.
    fn half(&self) -> i32 {
        1 << (self.bits - 1)
    }

    fn to_byte(&self, sum: i32) -> u8 {
        (sum >> self.bits).clamp(0, 255) as u8
    }
}
