//! A vector as one 512-bit register.

use std::arch::x86_64::*;

use super::Vector;
use super::avx2::fp8_as_f16;
use crate::element::Element;
use crate::multiply::Product;

#[target_feature(enable = "avx512f,avx512bw")]
pub fn vectorize(body: impl FnOnce()) {
    body()
}

#[target_feature(enable = "avx512f,avx512bw")]
pub unsafe fn multiply(product: &Product) {
    // SAFETY: the caller vouches for the product.
    unsafe { product.compute::<Avx512>() }
}

/// A byte shuffle of eight bf16 pairs, repeated twice: lanes 0 to 7 take a pair's first value as their upper half, and
/// lanes 8 to 15 its second. 0x80 gives a zero byte.
const WIDEN_BF16: [u32; 16] = {
    let (mut control, mut lane) = ([0; 16], 0);
    while lane < 16 {
        let byte = (lane % 4 * 4 + lane / 8 * 2) as u8;
        control[lane] = u32::from_le_bytes([0x80, 0x80, byte, byte + 1]);
        lane += 1;
    }
    control
};

#[derive(Clone, Copy)]
struct Avx512(__m512);

impl Vector for Avx512 {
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
                Element::F32 => _mm512_loadu_ps(from.cast()),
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
    unsafe fn prefetch(address: *const u8, near: bool) {
        // SAFETY: a prefetch never faults.
        unsafe {
            if near { _mm_prefetch::<_MM_HINT_T0>(address.cast()) } else { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
        }
    }
}
