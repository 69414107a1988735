//! Lanczos resampling with Pillow's roundings, so that a model sees the very pixels that transformers gives it.

use std::f64::consts::PI;

use super::picture::Picture;

const LOBES: f64 = 3.0;
/// Weights are fixed-point numbers with this many bits of fraction.
const BITS: u32 = 22;
const HALF: i32 = 1 << (BITS - 1);

/// The run of source pixels that makes one pixel of the result.
struct Taps {
    first: usize,
    weights: Vec<i32>,
}

pub fn resize(picture: &Picture, [width, height]: [usize; 2]) -> Picture {
    // Each pass rounds to bytes, so their order shows. This is how Pillow 13 chooses it.
    if picture.height.saturating_sub(height) > 2 * picture.width.saturating_sub(width) {
        return resize_horizontally(&resize_vertically(picture, height), width);
    }
    resize_vertically(&resize_horizontally(picture, width), height)
}

fn resize_horizontally(picture: &Picture, width: usize) -> Picture {
    if width == picture.width {
        return picture.clone();
    }
    let taps = taps(picture.width, width);
    let mut rgb = vec![[0; 3]; width * picture.height];
    for (row, out) in picture.rgb.as_chunks::<3>().0.chunks(picture.width).zip(rgb.chunks_mut(width)) {
        for (Taps { first, weights }, out) in taps.iter().zip(out) {
            let mut sums = [HALF; 3];
            for (pixel, weight) in row[*first..].iter().zip(weights) {
                sums = std::array::from_fn(|channel| sums[channel] + i32::from(pixel[channel]) * weight);
            }
            *out = sums.map(to_byte);
        }
    }
    Picture { width, height: picture.height, rgb: rgb.into_flattened() }
}

fn resize_vertically(picture: &Picture, height: usize) -> Picture {
    if height == picture.height {
        return picture.clone();
    }
    let stride = 3 * picture.width;
    let mut rgb = Vec::with_capacity(stride * height);
    let mut sums = vec![0; stride];
    for Taps { first, weights } in taps(picture.height, height) {
        sums.fill(HALF);
        for (row, weight) in picture.rgb[first * stride..].chunks(stride).zip(weights) {
            sums.iter_mut().zip(row).for_each(|(sum, &byte)| *sum += i32::from(byte) * weight);
        }
        rgb.extend(sums.iter().copied().map(to_byte));
    }
    Picture { width: picture.width, height, rgb }
}

fn to_byte(sum: i32) -> u8 {
    (sum >> BITS).clamp(0, 255) as u8
}

fn taps(from: usize, to: usize) -> Vec<Taps> {
    let step = from as f64 / to as f64;
    let stretch = step.max(1.0);
    let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
    let kernel = |x: f64| if x.abs() < LOBES { sinc(x) * sinc(x / LOBES) } else { 0.0 };
    let around = |centre: f64| {
        let [first, end] = [-LOBES, LOBES].map(|reach| ((centre + reach * stretch + 0.5) as usize).min(from));
        let weights: Vec<f64> = (first..end).map(|at| kernel((at as f64 - centre + 0.5) / stretch)).collect();
        let total: f64 = weights.iter().sum();
        Taps { first, weights: weights.iter().map(|w| (w / total * f64::from(1 << BITS)).round() as i32).collect() }
    };
    (0..to).map(|at| around((at as f64 + 0.5) * step)).collect()
}
