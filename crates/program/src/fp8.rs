//! The 8-bit float of FP8 weights, and of NVFP4's factors.

use half::f16;

/// Decodes E4M3: a sign, four exponent bits with bias 7, three fraction bits, and no infinity.
pub fn fp8_to_f32(byte: u8) -> f32 {
    if byte & 0x7f == 0x7f {
        return f32::NAN;
    }
    // The same fields in an f16, whose bias is 8 larger; subnormals line up too.
    f16::from_bits(u16::from(byte & 0x80) << 8 | u16::from(byte & 0x7f) << 7).to_f32() * 256.0
}

/// The largest E4M3 number.
pub const FP8_MAX: f32 = 448.0;

/// The nearest E4M3 number to a finite one, with ties to even.
#[inline]
pub fn f32_to_fp8(value: f32) -> u8 {
    // The same fields in an f32, whose bias is 120 larger.
    let bits = (value.abs().min(FP8_MAX) * f32::from_bits(7 << 23)).to_bits();
    ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20 | value.to_bits() >> 31 << 7) as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_decodes_its_extremes() {
        assert_eq!([0x00, 0x01, 0x38, 0x7e, 0xfe].map(fp8_to_f32), [0.0, 1.0 / 512.0, 1.0, 448.0, -448.0]);
        assert!(fp8_to_f32(0xff).is_nan());
    }

    #[test]
    fn fp8_is_encoded_to_the_nearest_and_ties_go_to_even() {
        for byte in 0..0x7e {
            let [low, high] = [byte, byte + 1].map(fp8_to_f32);
            let between = |share: f32| f32_to_fp8(low + share * (high - low));
            assert_eq!([0.0, 0.4, 0.5, 0.6].map(between), [byte, byte, byte + byte % 2, byte + 1]);
            assert_eq!(f32_to_fp8(-high), (byte + 1) | 0x80);
        }
        assert_eq!(f32_to_fp8(1e9), 0x7e);
    }
}
