//! Finds NaN and infinity in stored weights, at the speed of memory.

use crate::{Format, Quant};

const F16_EXPONENT: u16 = 0x7c00;
const BF16_EXPONENT: u16 = 0x7f80;
const F32_EXPONENT: u32 = 0x7f80_0000;
/// E4M3 has no infinity, and this one NaN of each sign.
const FP8_NAN: u8 = 0x7f;
/// Times an E8M0 scale up to this, no E2M1 code overflows.
const SAFE_EXPONENT: u8 = 252;

impl Format {
    /// Of a format of single values: a value is NaN or infinite if it has all these bits.
    pub fn not_finite_mask(&self) -> Option<u32> {
        match self {
            Self::F16 => Some(F16_EXPONENT.into()),
            Self::Bf16 => Some(BF16_EXPONENT.into()),
            Self::F32 => Some(F32_EXPONENT),
            Self::Fp8(_) => Some(FP8_NAN.into()),
            Self::Blocks(_) | Self::Groups(_) => None,
        }
    }

    /// Whether these whole values or blocks hold only finite numbers. Scales that are stored apart are not among them.
    pub fn all_finite(&self, bytes: &[u8]) -> bool {
        // Each loop takes a maximum and never leaves early, so that it compiles to vector instructions.
        let halves = |exponent: u16| {
            let exponents = bytes.as_chunks().0.iter().map(|value| (u16::from_le_bytes(*value) & exponent) as i16);
            exponents.fold(0, i16::max) != exponent as i16
        };
        match self {
            Self::F16 => halves(F16_EXPONENT),
            Self::Bf16 => halves(BF16_EXPONENT),
            Self::F32 => {
                let exponents = bytes.as_chunks().0.iter().map(|value| u32::from_le_bytes(*value) & F32_EXPONENT);
                exponents.fold(0, u32::max) != F32_EXPONENT
            }
            Self::Fp8(_) => bytes.iter().map(|value| value & FP8_NAN).fold(0, u8::max) != FP8_NAN,
            Self::Groups(_) => true,
            Self::Blocks(Quant::Mxfp4) => bytes.chunks_exact(Quant::Mxfp4.block().1).all(|block| {
                block[0] <= SAFE_EXPONENT || Quant::Mxfp4.unpack(block).values().iter().all(|value| value.is_finite())
            }),
            Self::Blocks(quant) => bytes.chunks_exact(quant.block().1).all(|block| {
                let mut scales = quant.scales_at().iter().map(|&at| u16::from_le_bytes([block[at], block[at + 1]]));
                scales.all(|scale| scale & F16_EXPONENT != F16_EXPONENT)
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    use std::sync::Arc;

    use crate::{BlockScales, Format, Quant, Weight};

    #[test]
    fn it_agrees_with_the_decoded_values_in_every_format() {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let floats = [Format::F32, Format::F16, Format::Bf16, Format::Fp8(BlockScales::new([1, 256], [1.0].into()))];
        for format in floats.into_iter().chain(Quant::ALL.map(Format::Blocks)) {
            let cols = if let Format::Blocks(quant) = format { quant.block().0 } else { 19 };
            let mut finite = 0;
            for seed in 0..1000 {
                let bytes: Vec<u8> =
                    (0..format.bytes(cols)).map(|index| hasher.hash_one((seed, index)) as u8).collect();
                let weight = Weight::new("w", [1, cols], format.clone(), Arc::new(bytes), 0);
                let expected = weight.row(0).iter().all(|value| value.is_finite());
                assert_eq!(format.all_finite(weight.bytes()), expected, "{format:?} with the seed {seed}");
                finite += usize::from(expected);
            }
            assert!((1..1000).contains(&finite), "{format:?} never showed one of the two cases");
        }
    }
}
