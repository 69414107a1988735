//! Activations rounded for the weights that they multiply: to 8 bits for [quantised ones](super::blocks), and to bf16 or
//! 16-bit integers for [pairs](super::element::Element::Bf16Pair). No row's codes depend on another's.

use std::array::from_fn;
use std::hint::black_box;

use bytemuck::{Pod, Zeroable};
use half::bf16;
use tokmill_program::quant::RUN;

use super::matrix::{LANES, Matrix, stride};

/// Adding this rounds to an integer, and leaves it in the low bits.
const ROUND: f32 = 12_582_912.0;

/// 32 values of a row, with a scale of their own. The codes come first, for a tile to load.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Run {
    pub codes: [i8; RUN],
    pub scale: f32,
    /// Minus the sum of the codes: of the first half, the second half, and both.
    pub minus_sums: [f32; 3],
}

/// 32 values of a row in bf16, which is one row of a tile.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct PairRun(pub [f32; RUN / 2]);

/// Scratch for the inputs of a job of linear layers, in each form.
#[derive(Default)]
pub struct RoundedRows {
    /// A whole matrix in bf16.
    pub pairs: Vec<f32>,
    /// A whole matrix in integers. Each row ends with its scale.
    pub integers: Vec<f32>,
    pub pair_runs: Vec<PairRun>,
    pub runs: Vec<Run>,
}

impl RoundedRows {
    /// The place of `x` in pairs.
    pub fn paired(&self, x: Matrix) -> Matrix<'_> {
        Matrix { values: &self.pairs[..x.rows() * stride(x.width / 2)], width: x.width / 2 }
    }

    /// The place of `x` in integers.
    pub fn integral(&self, x: Matrix) -> Matrix<'_> {
        let width = x.width / 2 + 1;
        Matrix { values: &self.integers[..x.rows() * stride(width)], width }
    }
}

/// What a kernel that goes from run to run reads of a row.
pub trait Rounded: Pod + Send {
    fn fill(&mut self, values: &[f32; RUN]);
}

impl Rounded for Run {
    /// If a value is not finite, the run stands for NaN.
    #[inline(always)]
    fn fill(&mut self, values: &[f32; RUN]) {
        // Without VNNI, two neighbouring products are added in 16 bits. The scale keeps the sum of those two codes within
        // 128 too, so that no weight can overflow that. As integers, magnitudes keep their order and NaN is the largest.
        let mut largest = 1e-30f32.to_bits();
        for [a, b] in values.as_chunks().0 {
            largest = largest.max(a.abs().to_bits()).max(b.abs().to_bits()).max((a + b).abs().to_bits());
        }
        self.scale = f32::from_bits(largest) / 127.0;
        let gain = 127.0 / f32::from_bits(largest);
        for (code, value) in self.codes.iter_mut().zip(values) {
            *code = (value * gain + ROUND).to_bits() as i8;
        }
        // Given both loops at once, the compiler takes the vectors apart.
        let mut sums = [0; 2];
        for (sum, half) in sums.iter_mut().zip(black_box(&self.codes).as_chunks::<{ RUN / 2 }>().0) {
            *sum = half.iter().map(|&code| i32::from(code)).sum();
        }
        self.minus_sums = [sums[0], sums[1], sums[0] + sums[1]].map(|sum| -sum as f32);
    }
}

impl Rounded for PairRun {
    #[inline(always)]
    fn fill(&mut self, values: &[f32; RUN]) {
        in_pairs(values, &mut self.0);
    }
}

/// Rounds a row run by run, and fills its last run with zeros.
#[inline(always)]
pub fn in_runs<'a, T: Rounded>(values: &[f32], out: impl Iterator<Item = &'a mut T>) {
    for (values, out) in values.chunks(RUN).zip(out) {
        let mut padded = [0.0; RUN];
        let whole = values.first_chunk().unwrap_or_else(|| {
            padded[..values.len()].copy_from_slice(values);
            &padded
        });
        out.fill(whole);
    }
}

/// The same for these of its values.
#[inline(always)]
pub fn in_ordered_runs<'a, T: Rounded>(values: &[f32], order: &[u32], out: impl Iterator<Item = &'a mut T>) {
    for (order, out) in order.chunks(RUN).zip(out) {
        let mut gathered = [0.0; RUN];
        for (to, &from) in gathered.iter_mut().zip(order) {
            *to = values[from as usize];
        }
        out.fill(&gathered);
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

/// Returns the scale of the codes, which is not finite if the square of a value is not.
///
/// The codes make a vector no longer than the root of 2^31, so no dot product of two such rows overflows 32 bits.
#[inline(always)]
pub fn in_integers(values: &[f32], codes: &mut [i16]) -> f32 {
    /// It leaves room for the rounding of 400,000 values.
    const LONGEST: f32 = 46_000.0;

    let (vectors, rest) = values.as_chunks::<LANES>();
    let mut squares = [0.0; LANES];
    for vector in vectors {
        squares = from_fn(|lane| squares[lane] + vector[lane] * vector[lane]);
    }
    let length = (squares.iter().sum::<f32>() + rest.iter().map(|x| x * x).sum::<f32>()).sqrt();
    // As integers, magnitudes keep their order. Below the first, squares would vanish.
    let largest = f32::from_bits(values.iter().fold(1e-18f32.to_bits(), |max, x| max.max(x.abs().to_bits())));
    let least = largest / f32::from(i16::MAX);
    let scale = if length / LONGEST < least { least } else { length / LONGEST };
    let gain = scale.recip();
    for (code, value) in codes.iter_mut().zip(values) {
        *code = (value * gain + ROUND).to_bits() as i16;
    }
    scale
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_are_the_nearest_and_no_dot_product_overflows() {
        let rows: [fn(usize) -> f32; 4] =
            [|_| -3.0, |at| (at as f32).cos() * 1e9, |at| if at == 5 { 7.0 } else { 1e-3 }, |_| 1e-25];
        for (row, len) in rows.into_iter().flat_map(|row| [6, 384, 16_390].map(|len| (row, len))) {
            let values: Vec<f32> = (0..len).map(row).collect();
            let mut codes = vec![0; len];
            let scale = in_integers(&values, &mut codes);
            assert!(codes.iter().zip(&values).all(|(&code, x)| (f32::from(code) - x / scale).abs() <= 0.505));
            let square = codes.iter().map(|&code| i64::from(code).pow(2)).sum::<i64>();
            assert!(square < 1 << 31 && (square > 1 << 29 || values[0] == 1e-25), "{square}");
        }
        for bad in [f32::NAN, f32::NEG_INFINITY, 1e20] {
            assert!(!in_integers(&[1.0, bad], &mut [0; 2]).is_finite());
        }
    }

    #[test]
    fn codes_are_the_nearest_and_two_neighbours_never_overflow() {
        for (seed, len) in (1..2000).zip([RUN, 8 * RUN, 7, RUN + 7].into_iter().cycle()) {
            let values: Vec<f32> =
                (0..len).map(|index| (index as f32 * seed as f32 / 300.0).cos() * seed as f32).collect();
            let mut runs = vec![Run::zeroed(); len.div_ceil(RUN)];
            in_runs(&values, runs.iter_mut());
            for (Run { codes, scale, .. }, values) in runs.iter().zip(values.chunks(RUN)) {
                assert!(codes.iter().zip(values).all(|(&code, x)| (f32::from(code) - x / scale).abs() <= 0.5001));
                let sums = codes.as_chunks().0.iter().map(|&[a, b]| (i16::from(a) + i16::from(b)).abs());
                let largest = sums.chain(codes.iter().map(|&code| i16::from(code).abs())).max();
                assert!(matches!(largest, Some(126..=128)), "{codes:?}");
            }
        }
    }
}
