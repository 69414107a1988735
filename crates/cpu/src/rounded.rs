//! Activations rounded for the weights that they multiply: to 8 bits for [quantised ones](crate::blocks), and to bf16 for
//! [pairs](crate::element::Element::Bf16Pair). No row's codes depend on another's.

use std::hint::black_box;

use bytemuck::{Pod, Zeroable};
use half::bf16;
use tokmill_program::quant::RUN;

/// 32 values of a row. The codes come first, for a tile to load.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Run {
    pub codes: [i8; RUN],
    /// [Several runs](crate::blocks::Layout::scale_runs) may share it, so that their sum is scaled once.
    pub scale: f32,
    /// Minus the sum of the codes: of the first half, the second half, and both.
    pub minus_sums: [f32; 3],
}

/// 32 values of a row in bf16, which is one row of a tile.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct PairRun(pub [f32; RUN / 2]);

/// What a kernel that goes from run to run reads of a row.
pub trait Rounded: Pod + Send {
    /// Rounds values that share a scale.
    fn fill<'a>(values: &[f32], out: impl Iterator<Item = &'a mut Self>);
}

impl Rounded for Run {
    #[inline(always)]
    fn fill<'a>(values: &[f32], out: impl Iterator<Item = &'a mut Self>) {
        in_runs(values, out);
    }
}

impl Rounded for PairRun {
    #[inline(always)]
    fn fill<'a>(values: &[f32], out: impl Iterator<Item = &'a mut Self>) {
        for (values, out) in values.as_chunks::<RUN>().0.iter().zip(out) {
            in_pairs(values, &mut out.0);
        }
    }
}

/// Rounds values with one scale, and fills the last run with zeros. If a value is not finite, the
/// runs stand for NaN.
#[inline(always)]
pub fn in_runs<'a>(values: &[f32], out: impl Iterator<Item = &'a mut Run>) {
    // Adding this rounds to an integer, and leaves it in the low bits.
    const ROUND: f32 = 12_582_912.0;
    let (whole, rest) = values.as_chunks::<RUN>();
    let mut padded = [[0.0; RUN]];
    let runs = if rest.is_empty() {
        whole
    } else {
        padded[0][..values.len()].copy_from_slice(values);
        &padded
    };
    // Without VNNI, two neighbouring products are added in 16 bits. The scale keeps the sum of those two codes within
    // 128 too, so that no weight can overflow that. As integers, magnitudes keep their order and NaN is the largest.
    let mut largest = 1e-30f32.to_bits();
    for run in runs {
        for [a, b] in run.as_chunks().0 {
            largest = largest.max(a.abs().to_bits()).max(b.abs().to_bits()).max((a + b).abs().to_bits());
        }
    }
    let (scale, gain) = (f32::from_bits(largest) / 127.0, 127.0 / f32::from_bits(largest));
    for (values, out) in runs.iter().zip(out) {
        for (code, value) in out.codes.iter_mut().zip(values) {
            *code = (value * gain + ROUND).to_bits() as i8;
        }
        // Given both loops at once, the compiler takes the vectors apart.
        let mut sums = [0; 2];
        for (sum, half) in sums.iter_mut().zip(black_box(&out.codes).as_chunks::<{ RUN / 2 }>().0) {
            *sum = half.iter().map(|&code| i32::from(code)).sum();
        }
        (out.scale, out.minus_sums) = (scale, [sums[0], sums[1], sums[0] + sums[1]].map(|sum| -sum as f32));
    }
}

/// Each word of `out` takes two values.
#[inline(always)]
pub fn in_pairs(values: &[f32], out: &mut [f32]) {
    let halves: &mut [u16] = bytemuck::cast_slice_mut(out);
    for (half, value) in halves.iter_mut().zip(values) {
        *half = bf16::from_f32(*value).to_bits();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_are_the_nearest_and_two_neighbours_never_overflow() {
        for (seed, len) in (1..2000).zip([RUN, 8 * RUN, 7].into_iter().cycle()) {
            let values: Vec<f32> =
                (0..len).map(|index| (index as f32 * seed as f32 / 300.0).cos() * seed as f32).collect();
            let mut runs = vec![Run::zeroed(); len.div_ceil(RUN)];
            in_runs(&values, runs.iter_mut());
            let (codes, scale): (Vec<i8>, _) = (runs.iter().flat_map(|run| run.codes).collect(), runs[0].scale);
            assert!(codes.iter().zip(&values).all(|(&code, x)| (f32::from(code) - x / scale).abs() <= 0.5001));
            let sums = codes.as_chunks().0.iter().map(|&[a, b]| (i16::from(a) + i16::from(b)).abs());
            let largest = sums.chain(codes.iter().map(|&code| i16::from(code).abs())).max();
            assert!(matches!(largest, Some(126..=128)), "{codes:?}");
        }
    }
}
