//! A vector as an array, for the compiler to map onto whatever the processor has.

use std::array::from_fn;

use super::{LANES, Vector};
use crate::element::{Element, f16_to_f32};

#[derive(Clone, Copy)]
pub struct Portable([f32; LANES]);

impl Vector for Portable {
    const MANY_REGISTERS: bool = false;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    unsafe fn load(from: *const u8, element: Element) -> Self {
        // SAFETY: the contract of `Vector`.
        Self(unsafe {
            match element {
                Element::F32 => from.cast::<[f32; LANES]>().read_unaligned(),
                Element::F16 => from.cast::<[u16; LANES]>().read_unaligned().map(f16_to_f32),
                Element::Bf16 => {
                    let pairs = from.cast::<[u32; 8]>().read_unaligned();
                    from_fn(|lane| f32::from_bits(if lane < 8 { pairs[lane] << 16 } else { pairs[lane - 8] & !0xffff }))
                }
                Element::Fp8 => from.cast::<[i8; LANES]>().read().map(|code| f16_to_f32((code as u16) << 7 & !0x4000)),
            }
        })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the contract of `Vector`.
        unsafe { to.cast::<[f32; LANES]>().write_unaligned(self.0) }
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, sum: Self) -> Self {
        // Where the instruction may be missing, `f32::mul_add` is a slow library call.
        let step =
            |a: f32, b: f32, sum: f32| if cfg!(target_arch = "aarch64") { a.mul_add(b, sum) } else { a * b + sum };
        Self(from_fn(|lane| step(self.0[lane], factor.0[lane], sum.0[lane])))
    }
}
