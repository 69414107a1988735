//! The path with 256-bit registers. A vector is two of them.

use std::arch::x86_64::*;

use super::float_matmul::FloatMatmul;
use super::quant_matmul::QuantMatmul;
use super::vector::{Register, Vector, methods};
use crate::layout::element::Element;

#[target_feature(enable = "avx2,fma,f16c")]
pub fn vectorize(body: impl FnOnce()) {
    body()
}

#[target_feature(enable = "avx2,fma,f16c")]
pub unsafe fn float_matmul(matmul: &FloatMatmul) {
    // SAFETY: the caller vouches for the matmul.
    unsafe { matmul.compute::<Avx2>() }
}

#[target_feature(enable = "avx2,fma,f16c")]
pub fn quant_matmul(matmul: &mut QuantMatmul) {
    // SAFETY: the instructions are enabled.
    unsafe { matmul.compute::<Ymm, 1>() }
}

/// Sixteen E4M3 values with their fields moved to where f16 has them.
#[inline(always)]
pub unsafe fn fp8_as_f16(from: *const u8) -> __m256i {
    // SAFETY: the contract of `Vector`.
    unsafe {
        let signed = _mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast()));
        _mm256_and_si256(_mm256_slli_epi16::<7>(signed), _mm256_set1_epi16(!0x4000))
    }
}

#[derive(Clone, Copy)]
struct Avx2(__m256, __m256);

impl Vector for Avx2 {
    const MANY_REGISTERS: bool = false;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: the contract of `Vector`.
        unsafe { Self(_mm256_set1_ps(value), _mm256_set1_ps(value)) }
    }

    #[inline(always)]
    unsafe fn load(from: *const u8, element: Element) -> Self {
        // SAFETY: the contract of `Vector`.
        unsafe {
            match element {
                Element::F32 | Element::Bf16Pair | Element::IntegerPair => {
                    Self(_mm256_loadu_ps(from.cast()), _mm256_loadu_ps(from.add(32).cast()))
                }
                Element::F16 => Self(
                    _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
                    _mm256_cvtph_ps(_mm_loadu_si128(from.add(16).cast())),
                ),
                Element::Bf16 => {
                    let pairs = _mm256_loadu_si256(from.cast());
                    let high = _mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff));
                    Self(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(pairs)), _mm256_castsi256_ps(high))
                }
                Element::Fp8 => {
                    let halves = fp8_as_f16(from);
                    let low = _mm256_castsi256_si128(halves);
                    let high = _mm256_extracti128_si256::<1>(halves);
                    Self(_mm256_cvtph_ps(low), _mm256_cvtph_ps(high))
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the contract of `Vector`.
        unsafe {
            _mm256_storeu_ps(to, self.0);
            _mm256_storeu_ps(to.add(8), self.1);
        }
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, sum: Self) -> Self {
        // SAFETY: the contract of `Vector`.
        unsafe { Self(_mm256_fmadd_ps(self.0, factor.0, sum.0), _mm256_fmadd_ps(self.1, factor.1, sum.1)) }
    }
}

#[derive(Clone, Copy)]
struct Ymm(__m256i);

impl Ymm {
    methods! {
        fn of(floats: __m256) -> Self = Self(_mm256_castps_si256(floats));
        fn floats(self) -> __m256 = _mm256_castsi256_ps(self.0);
        fn add_halves(pairs: __m256i) -> __m256i = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    }
}

impl Register for Ymm {
    const LANES: usize = 8;

    methods! {
        fn splat(bits: u32) -> Self = Self(_mm256_set1_epi32(bits as i32));
        fn load(from: *const u8) -> Self = Self(_mm256_loadu_si256(from.cast()));
        fn store(self, to: *mut f32) = _mm256_storeu_ps(to, self.floats());
        fn widen_u8(from: *const u8) -> Self = Self(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
        fn widen_u16(from: *const u8) -> Self = Self(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())));
        fn int_as_float(self) -> Self = Self::of(_mm256_cvtepi32_ps(self.0));
        fn from_fp8(from: *const u8) -> Self = {
            let signed = _mm_cvtepi8_epi16(_mm_loadu_si64(from));
            Self::of(_mm256_cvtph_ps(_mm_and_si128(_mm_slli_epi16::<7>(signed), _mm_set1_epi16(!0x4000))))
        };
        fn from_f16(from: *const u8) -> Self = Self::of(_mm256_cvtph_ps(_mm_loadu_si128(from.cast())));
        fn from_i8(from: *const u8) -> Self =
            Self::of(_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))));
        fn shift(self, left: i32) -> Self = Self(match left {
            0.. => _mm256_sllv_epi32(self.0, _mm256_set1_epi32(left)),
            _ => _mm256_srlv_epi32(self.0, _mm256_set1_epi32(-left)),
        });
        fn and(self, other: Self) -> Self = Self(_mm256_and_si256(self.0, other.0));
        fn or(self, other: Self) -> Self = Self(_mm256_or_si256(self.0, other.0));
        fn look_up(self, table: [u8; 16]) -> Self =
            Self(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), self.0));
        fn mul(self, other: Self) -> Self = Self::of(_mm256_mul_ps(self.floats(), other.floats()));
        fn mul_add(self, factor: Self, sum: Self) -> Self =
            Self::of(_mm256_fmadd_ps(self.floats(), factor.floats(), sum.floats()));
        fn add_dot(self, unsigned: Self, signed: Self, narrow: bool) -> Self = Self(match narrow {
            true => _mm256_add_epi16(self.0, _mm256_maddubs_epi16(unsigned.0, signed.0)),
            false => _mm256_add_epi32(self.0, Self::add_halves(_mm256_maddubs_epi16(unsigned.0, signed.0))),
        });
        fn dot_as_float(self, narrow: bool) -> Self =
            Self::of(_mm256_cvtepi32_ps(if narrow { Self::add_halves(self.0) } else { self.0 }));
    }
}
