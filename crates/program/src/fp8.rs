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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_decodes_its_extremes() {
        assert_eq!([0x00, 0x01, 0x38, 0x7e, 0xfe].map(fp8_to_f32), [0.0, 1.0 / 512.0, 1.0, 448.0, -448.0]);
        assert!(fp8_to_f32(0xff).is_nan());
    }
}
