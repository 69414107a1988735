//! Activations rounded for the weights that they multiply: to 8 bits for [quantised ones](crate::blocks), and to bf16 for
//! [pairs](crate::element::Element::Bf16Pair). No row's codes depend on another's.

use bytemuck::{Pod, Zeroable};
use half::bf16;
use tokmill_program::quant::RUN;

/// 32 values of a row, with a scale of their own.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Run {
    pub codes: [i8; RUN],
    pub scale: f32,
    /// Minus the sum of the rounded values: of the first half, the second half, and both.
    pub minus_sums: [f32; 3],
}

impl Run {
    /// Up to a run of values, followed by zeros. If one is not finite, the run stands for NaN.
    #[inline(always)]
    pub fn new(values: &[f32]) -> Self {
        // Adding this rounds to an integer, and leaves it in the low bits.
        const ROUND: f32 = 12_582_912.0;
        let mut padded = [0.0; RUN];
        let values = values.first_chunk::<RUN>().unwrap_or_else(|| {
            padded[..values.len()].copy_from_slice(values);
            &padded
        });
        // Without VNNI, two neighbouring products are added in 16 bits. The scale keeps the sum of those two codes within
        // 128 too, so that no weight can overflow that. As integers, magnitudes keep their order and NaN is the largest.
        let mut largest = 1e-30f32.to_bits();
        for [a, b] in values.as_chunks().0 {
            largest = largest.max(a.abs().to_bits()).max(b.abs().to_bits()).max((a + b).abs().to_bits());
        }
        let (scale, gain) = (f32::from_bits(largest) / 127.0, 127.0 / f32::from_bits(largest));
        let (mut codes, mut sums) = ([0; RUN], [0; 2]);
        for (code, value) in codes.iter_mut().zip(values) {
            *code = (value * gain + ROUND).to_bits() as i8;
        }
        for (sum, half) in sums.iter_mut().zip(codes.as_chunks::<{ RUN / 2 }>().0) {
            *sum = half.iter().map(|&code| i32::from(code)).sum();
        }
        Self { codes, scale, minus_sums: [sums[0], sums[1], sums[0] + sums[1]].map(|sum| -scale * sum as f32) }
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
        for seed in 1..2000 {
            let values: Vec<f32> =
                (0..RUN).map(|index| (index as f32 * seed as f32 / 300.0).cos() * seed as f32).collect();
            let Run { codes, scale, .. } = Run::new(&values);
            assert!(codes.iter().zip(&values).all(|(&code, x)| (f32::from(code) - x / scale).abs() <= 0.5001));
            let sums = codes.as_chunks().0.iter().map(|&[a, b]| (i16::from(a) + i16::from(b)).abs());
            let largest = sums.chain(codes.map(|code| i16::from(code).abs())).max();
            assert!(matches!(largest, Some(126..=128)), "{codes:?}");
        }
    }
}
