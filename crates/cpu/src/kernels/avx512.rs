//! The paths with 512-bit registers. A vector is one of them.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::avx2::fp8_as_f16;
use super::float_matmul::FloatMatmul;
use super::quant_matmul::QuantMatmul;
use super::vector::{Register, Vector, methods};
use crate::layout::element::Element;

#[target_feature(enable = "avx512f,avx512bw")]
pub fn vectorize(body: impl FnOnce()) {
    body()
}

#[target_feature(enable = "avx512f,avx512bw")]
pub unsafe fn float_matmul(matmul: &FloatMatmul) {
    // SAFETY: the caller vouches for the matmul.
    unsafe { matmul.compute::<Avx512<FLOATS>>() }
}

#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
pub unsafe fn pair_matmul(matmul: &FloatMatmul) {
    // SAFETY: the caller vouches for the matmul.
    unsafe { matmul.cover::<Avx512<BF16_PAIRS>>(Element::Bf16Pair) }
}

#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
pub unsafe fn integer_matmul(matmul: &FloatMatmul) {
    // SAFETY: the caller vouches for the matmul.
    unsafe { matmul.cover::<Avx512<INTEGER_PAIRS>>(Element::IntegerPair) }
}

#[target_feature(enable = "avx512f,avx512bw")]
pub fn quant_matmul(matmul: &mut QuantMatmul) {
    // SAFETY: the instructions are enabled.
    unsafe { matmul.compute::<Zmm<false>, 2>() }
}

#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
pub fn vnni_quant_matmul(matmul: &mut QuantMatmul) {
    // SAFETY: the instructions are enabled.
    unsafe { matmul.compute::<Zmm<true>, 2>() }
}

/// A byte shuffle of eight bf16 pairs, repeated twice: lanes 0 to 7 take a pair's first value as their upper half, and
/// lanes 8 to 15 its second. 0x80 gives a zero byte.
const WIDEN_BF16: [u32; 16] = {
    let mut control = [0; 16];
    let mut lane = 0;
    while lane < 16 {
        let byte = (lane % 4 * 4 + lane / 8 * 2) as u8;
        control[lane] = u32::from_le_bytes([0x80, 0x80, byte, byte + 1]);
        lane += 1;
    }
    control
};

// What the lanes of an input and of a weight hold.
const FLOATS: u8 = 0;
const BF16_PAIRS: u8 = 1;
const INTEGER_PAIRS: u8 = 2;

#[derive(Clone, Copy)]
struct Avx512<const FACTORS: u8>(__m512);

impl<const FACTORS: u8> Vector for Avx512<FACTORS> {
    const MANY_REGISTERS: bool = true;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: the contract of `Vector`.
        Self(unsafe { _mm512_set1_ps(value) })
    }

    #[inline(always)]
    unsafe fn load(from: *const u8, element: Element) -> Self {
        // SAFETY: the contract of `Vector`.
        Self(unsafe {
            match element {
                Element::F32 | Element::Bf16Pair | Element::IntegerPair => _mm512_loadu_ps(from.cast()),
                Element::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())),
                Element::Bf16 => {
                    let pairs = _mm512_broadcast_i64x4(_mm256_loadu_si256(from.cast()));
                    _mm512_castsi512_ps(_mm512_shuffle_epi8(pairs, _mm512_loadu_si512(WIDEN_BF16.as_ptr().cast())))
                }
                Element::Fp8 => _mm512_cvtph_ps(fp8_as_f16(from)),
            }
        })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the contract of `Vector`.
        unsafe { _mm512_storeu_ps(to, self.0) }
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, sum: Self) -> Self {
        // SAFETY: the contract of `Vector`.
        Self(unsafe { _mm512_fmadd_ps(self.0, factor.0, sum.0) })
    }

    #[inline(always)]
    unsafe fn add_product(self, weight: Self, sum: Self) -> Self {
        // SAFETY: the contract of `Vector`. All these types are 512 bits, of any pattern.
        unsafe {
            match FACTORS {
                BF16_PAIRS => {
                    let [x, weight] = transmute::<[__m512; 2], [__m512bh; 2]>([self.0, weight.0]);
                    Self(_mm512_dpbf16_ps(sum.0, x, weight))
                }
                INTEGER_PAIRS => {
                    let [x, weight, sum] = transmute::<[__m512; 3], [__m512i; 3]>([self.0, weight.0, sum.0]);
                    Self(_mm512_castsi512_ps(_mm512_dpwssd_epi32(sum, x, weight)))
                }
                _ => self.mul_add(weight, sum),
            }
        }
    }

    #[inline(always)]
    unsafe fn total(self) -> Self {
        // SAFETY: the contract of `Vector`.
        if FACTORS == INTEGER_PAIRS { Self(unsafe { _mm512_cvtepi32_ps(_mm512_castps_si512(self.0)) }) } else { self }
    }
}

#[derive(Clone, Copy)]
pub struct Zmm<const VNNI: bool>(__m512i);

impl<const VNNI: bool> Zmm<VNNI> {
    methods! {
        fn of(floats: __m512) -> Self = Self(_mm512_castps_si512(floats));
        fn floats(self) -> __m512 = _mm512_castsi512_ps(self.0);
        fn add_halves(pairs: __m512i) -> __m512i = _mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
    }
}

impl<const VNNI: bool> Register for Zmm<VNNI> {
    const LANES: usize = 16;

    methods! {
        fn splat(bits: u32) -> Self = Self(_mm512_set1_epi32(bits as i32));
        fn load(from: *const u8) -> Self = Self(_mm512_loadu_si512(from.cast()));
        fn store(self, to: *mut f32) = _mm512_storeu_ps(to, self.floats());
        fn widen_u8(from: *const u8) -> Self = Self(_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast())));
        fn widen_u16(from: *const u8) -> Self = Self(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())));
        fn int_as_float(self) -> Self = Self::of(_mm512_cvtepi32_ps(self.0));
        fn from_fp8(from: *const u8) -> Self = Self::of(_mm512_cvtph_ps(fp8_as_f16(from)));
        fn from_f16(from: *const u8) -> Self = Self::of(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast())));
        fn from_i8(from: *const u8) -> Self =
            Self::of(_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))));
        fn shift(self, left: i32) -> Self = Self(match left {
            0.. => _mm512_sllv_epi32(self.0, _mm512_set1_epi32(left)),
            _ => _mm512_srlv_epi32(self.0, _mm512_set1_epi32(-left)),
        });
        fn and(self, other: Self) -> Self = Self(_mm512_and_si512(self.0, other.0));
        fn or(self, other: Self) -> Self = Self(_mm512_or_si512(self.0, other.0));
        fn look_up(self, table: [u8; 16]) -> Self =
            Self(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), self.0));
        fn mul(self, other: Self) -> Self = Self::of(_mm512_mul_ps(self.floats(), other.floats()));
        fn mul_add(self, factor: Self, sum: Self) -> Self =
            Self::of(_mm512_fmadd_ps(self.floats(), factor.floats(), sum.floats()));
        fn add_dot(self, unsigned: Self, signed: Self, narrow: bool) -> Self = Self(match (VNNI, narrow) {
            (true, _) => _mm512_dpbusd_epi32(self.0, unsigned.0, signed.0),
            (false, true) => _mm512_add_epi16(self.0, _mm512_maddubs_epi16(unsigned.0, signed.0)),
            (false, false) => _mm512_add_epi32(self.0, Self::add_halves(_mm512_maddubs_epi16(unsigned.0, signed.0))),
        });
        fn dot_as_float(self, narrow: bool) -> Self =
            Self::of(_mm512_cvtepi32_ps(if narrow && !VNNI { Self::add_halves(self.0) } else { self.0 }));
    }
}
