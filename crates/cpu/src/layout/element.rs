//! The number formats that weights and KV are stored in.

use super::matrix::LANES;

/// The bytes of one f32 scale for each lane.
pub const SCALES_BYTES: usize = LANES * 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F32,
    F16,
    Bf16,
    /// Two neighbouring input channels in bf16, which count as one. The rows that multiply them are
    /// [in pairs](super::rounded::in_pairs) too.
    Bf16Pair,
    /// The same as [integers](super::rounded::in_integers), with a scale for each output channel.
    IntegerPair,
    /// E4M3. Kernels widen it through f16, which leaves it too small by [`FP8_GAIN`], and they know no NaN in it:
    /// the scale makes up for both.
    Fp8,
}

pub const FP8_GAIN: f32 = 256.0;

impl Element {
    pub const fn size(self) -> usize {
        match self {
            Element::F32 | Element::Bf16Pair | Element::IntegerPair => 4,
            Element::F16 | Element::Bf16 => 2,
            Element::Fp8 => 1,
        }
    }
}

/// Spreads values over the whole range of f16 or FP8.
#[derive(Clone, Copy)]
pub struct Quantizer {
    /// Multiplies what a kernel reads. NaN if any value was not finite; all codes are then zero, so that stored codes
    /// are finite whatever they stand for.
    pub scale: f32,
    shrink: f32,
    fp8: bool,
}

impl Quantizer {
    #[inline(always)]
    pub fn new(values: &[f32], element: Element) -> Self {
        let fp8 = element == Element::Fp8;
        let (limit, gain) = if fp8 { (448.0, FP8_GAIN) } else { (32768.0, 1.0) };
        // As integers, magnitudes keep their order and NaN is the largest.
        let largest = f32::from_bits(values.iter().fold(1e-20f32.to_bits(), |max, x| max.max(x.abs().to_bits())));
        let shrink = if largest.is_finite() { largest / limit } else { f32::NAN };
        Self { scale: shrink * gain, shrink, fp8 }
    }

    /// The nearest code, ties to even.
    #[inline(always)]
    pub fn code(&self, value: f32) -> u16 {
        let (exponent_bits, fraction_bits) = if self.fp8 { (4, 3) } else { (5, 10) };
        let value = if self.shrink.is_nan() { 0.0 } else { value / self.shrink };
        let bits = value.abs().to_bits();
        let dropped = 23 - fraction_bits;
        let bias_gap = 128 - (1 << (exponent_bits - 1));
        let magnitude = if bits >> 23 > bias_gap {
            ((bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped) - (bias_gap << fraction_bits)
        } else {
            // Adding a number whose last place is the smallest subnormal makes the processor do the rounding.
            let magic = f32::from_bits((bias_gap + 1 + dropped) << 23);
            (value.abs() + magic).to_bits() - magic.to_bits()
        };
        (value.to_bits() >> 31 << (exponent_bits + fraction_bits) | magnitude) as u16
    }
}

#[inline(always)]
pub fn f16_to_f32(code: u16) -> f32 {
    let sign = u32::from(code & 0x8000) << 16;
    let rest = u32::from(code & 0x7fff) << 13;
    let rebiased = f32::from_bits(rest) * f32::from_bits((127 + 112) << 23);
    f32::from_bits(sign | if code & 0x7c00 == 0x7c00 { rest | 0x7f80_0000 } else { rebiased.to_bits() })
}

#[cfg(test)]
mod tests {
    use tokmill_program::fp8_to_f32;

    use super::*;

    fn rounds_to_the_nearest_even_code(element: Element, top: u16, sign: u16, decode: fn(u16) -> f32) {
        let quantizer = Quantizer::new(&[decode(top)], element);
        for code in 0..top {
            let middle = (decode(code) + decode(code + 1)) / 2.0;
            let values = [decode(code), middle.next_down(), middle, middle.next_up(), -decode(code + 1)];
            assert_eq!(values.map(|x| quantizer.code(x)), [code, code, code + code % 2, code + 1, (code + 1) | sign]);
        }
    }

    #[test]
    fn both_formats_round_to_the_nearest_even_code() {
        rounds_to_the_nearest_even_code(Element::Fp8, 0x7e, 0x80, |code| fp8_to_f32(code as u8));
        rounds_to_the_nearest_even_code(Element::F16, 0x7800, 0x8000, f16_to_f32);
    }

    #[test]
    fn a_value_that_is_not_finite_shows_in_the_scale_alone() {
        for bad in [f32::NAN, f32::NEG_INFINITY] {
            let quantizer = Quantizer::new(&[1.0, bad], Element::F16);
            assert!(quantizer.scale.is_nan());
            assert_eq!([quantizer.code(1.0), quantizer.code(bad)], [0, 0]);
        }
    }
}
