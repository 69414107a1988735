//! The slabs of low-bit weights. `kernels/low_bit.cuh` reads them, and `memory/low_bit.rs` writes them.
//!
//! These sections follow each other, and in each of them what belongs to row `g` is followed by the same for row `g + 8`:
//!
//! | Section | Layout |
//! |---|---|
//! | The codes' low bits, then their high bits | `[word][lane]`. A word has the first codes of some pairs in its lower half, and their second codes in its upper half. FP4's bits lie where the fewest instructions get them out |
//! | A codebook's indices, where the codes are only signs | `[word][lane / 2]`, a byte for each pair. Then `[lane / 2]` of 16 ninth bits |
//! | Factors | `[lane]`, as bit fields. Lane `4g + q` has those of the slab's run `q` |
//! | Scales, then zero points or offsets | `[block][g]`. A block longer than a slab has them in each of its slabs |
//!
//! Two formats would so take over 5% more than their files. NVFP4's scale is its whole tensor's, so a slab has only that of
//! `g = 0`. IQ3_XXS has an even count of negative signs in each 8, so the last of them also carries a bit of the run's factor.

use tokmill_program::quant::{Codes, Number, RUN, Scheme, Zero};
use tokmill_program::{Format, Weight};

use super::slab::SLAB_CHANNELS;
use crate::abi::*;

const INPUTS: usize = SLAB_INPUTS as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LowBitFormat {
    pub scheme: Scheme,
    /// The scheme's 8-bit codes are E4M3 numbers.
    pub is_fp8: bool,
}

/// Where a slab's sections start, in bytes.
#[derive(Clone, Copy)]
pub struct Sections {
    pub indices: usize,
    pub factors: usize,
    pub scales: usize,
    pub zeros: usize,
    pub end: usize,
}

impl LowBitFormat {
    pub const FP8: Self = Self {
        scheme: Scheme {
            codes: Codes::Int(8),
            block: INPUTS,
            scale: Number::F32,
            zero: Zero::Symmetric,
            factors: None,
        },
        is_fp8: true,
    };

    pub const fn new(scheme: Scheme) -> Self {
        Self { scheme, is_fp8: false }
    }

    /// The one that holds a weight's own codes and scales, if there is one.
    pub fn of(weight: &Weight) -> Option<Self> {
        match &weight.format {
            Format::Fp8(block) => (block.cols >= weight.cols || block.cols.is_multiple_of(INPUTS)).then_some(Self::FP8),
            format => format.scheme().map(Self::new),
        }
    }

    /// The widths of a code's low and high bits. Each is a power of two or nothing.
    pub fn fields(self) -> [usize; 2] {
        let bits = if self.index_bits() > 0 { 1 } else { self.scheme.codes.bits() };
        let low = 1 << bits.ilog2();
        [low, bits - low]
    }

    pub fn index_bits(self) -> usize {
        self.scheme.codes.codebook().map_or(0, |entries| entries.len().ilog2() as usize)
    }

    /// Of each lane.
    pub fn factor_bytes(self) -> usize {
        self.scheme.factors.map_or(0, |factors| (2 * self.scheme.run_factors() * usize::from(factors.bits)).div_ceil(8))
    }

    pub fn has_factors_in_signs(self) -> bool {
        self.scheme.codes == Codes::Iq3Xxs
    }

    pub fn has_tensor_scale(self) -> bool {
        self.scheme == Scheme::NVFP4
    }

    fn blocks(self) -> usize {
        INPUTS.div_ceil(self.scheme.block)
    }

    pub fn sections(self) -> Sections {
        let [low, high] = self.fields();
        let indices = SLAB_CHANNELS * INPUTS * (low + high) / 8;
        let factors = indices + SLAB_CHANNELS * INPUTS / 4 * self.index_bits() / 8;
        let scales = factors + if self.has_factors_in_signs() { 0 } else { 32 * self.factor_bytes() };
        let scale_count = if self.has_tensor_scale() { 2 } else { SLAB_CHANNELS * self.blocks() };
        // A slab is copied in pieces of 16 bytes.
        let zeros = scales + (scale_count * self.scheme.scale.bytes()).next_multiple_of(16);
        Sections {
            indices,
            factors,
            scales,
            zeros,
            end: zeros + SLAB_CHANNELS * self.blocks() * self.scheme.zero.bytes(),
        }
    }

    /// What `low_bit.cuh` is compiled with.
    pub fn constants(self) -> Vec<(&'static str, u32)> {
        let Scheme { codes, scale, zero, factors, .. } = self.scheme;
        let codes = match codes {
            Codes::Int(_) if self.is_fp8 => FP8_CODES,
            Codes::Int(_) => INT_CODES,
            Codes::Fp4 => FP4_CODES,
            Codes::Iq4 => TABLE_CODES,
            Codes::Iq3S | Codes::Iq3Xxs => CODEBOOK_CODES,
        };
        let kinds = [
            ("CODES", codes),
            ("ZERO", zero_kind(zero)),
            ("SCALE_TYPE", number_kind(scale)),
            ("FACTOR_TYPE", factors.map_or(0, |factors| number_kind(factors.number))),
            ("FACTOR_BITS", factors.map_or(0, |factors| factors.bits.into())),
            ("FACTOR_LEAST", factors.map_or(0, |factors| (factors.least as u8).into())),
            ("FACTOR_SPACING", factors.map_or(0, |factors| factors.spacing.into())),
        ];
        let sections = self.sections();
        let sizes = [
            ("LOW_BITS", self.fields()[0]),
            ("HIGH_BITS", self.fields()[1]),
            ("INDEX_BITS", self.index_bits()),
            ("RUN_PARTS", factors.map_or(1, |factors| RUN / factors.group)),
            ("FACTOR_BYTES", self.factor_bytes()),
            ("FACTORS_IN_SIGNS", self.has_factors_in_signs().into()),
            ("TENSOR_SCALE", self.has_tensor_scale().into()),
            ("SLAB_BLOCKS", self.blocks()),
            ("SCALE_BYTES", scale.bytes()),
            ("ZERO_BYTES", zero.bytes()),
            ("INDICES_AT", sections.indices),
            ("FACTORS_AT", sections.factors),
            ("SCALES_AT", sections.scales),
            ("ZEROS_AT", sections.zeros),
        ];
        kinds.into_iter().chain(sizes.map(|(name, size)| (name, size as u32))).collect()
    }
}

fn zero_kind(zero: Zero) -> u32 {
    match zero {
        Zero::Symmetric => SYMMETRIC,
        Zero::Point => ZERO_POINT,
        Zero::Offset => OFFSET,
    }
}

fn number_kind(number: Number) -> u32 {
    match number {
        Number::F32 => F32_NUMBER,
        Number::F16 => F16_NUMBER,
        Number::Bf16 => BF16_NUMBER,
        Number::E4M3 => E4M3_NUMBER,
        Number::E8M0 => E8M0_NUMBER,
        Number::I8 => I8_NUMBER,
    }
}

#[cfg(test)]
mod tests {
    use tokmill_program::Quant;

    use super::*;

    #[test]
    fn slabs_take_at_most_5_percent_more_than_a_file_does() {
        let of_gguf = Quant::ALL.map(|quant| (quant.scheme(), quant.block()));
        for (scheme, (values, bytes)) in of_gguf.into_iter().chain([(Scheme::NVFP4, (16, 9))]) {
            let slab = LowBitFormat::new(scheme).sections().end;
            assert!(slab.is_multiple_of(16), "a slab of {scheme:?} cannot be copied in bulk");
            let in_file = SLAB_CHANNELS * INPUTS / values * bytes;
            assert!(100 * slab <= 105 * in_file, "a slab of {scheme:?} takes {slab} bytes for {in_file}");
        }
    }
}
