//! A vector as an array, for the compiler to map onto whatever the processor has.

use std::array::from_fn;

use super::vector::{Register, Vector, methods};
use crate::layout::element::{Element, f16_to_f32};
use crate::layout::matrix::LANES;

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
                Element::F32 | Element::Bf16Pair | Element::IntegerPair => from.cast::<[f32; LANES]>().read_unaligned(),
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
        Self(from_fn(|lane| mul_add(self.0[lane], factor.0[lane], sum.0[lane])))
    }
}

/// Where the instruction may be missing, `f32::mul_add` is a slow library call.
#[inline(always)]
fn mul_add(a: f32, b: f32, sum: f32) -> f32 {
    if cfg!(target_arch = "aarch64") { a.mul_add(b, sum) } else { a * b + sum }
}

#[derive(Clone, Copy)]
pub struct Words([u32; LANES]);

impl Words {
    fn of(float: impl Fn(usize) -> f32) -> Self {
        Self(from_fn(|lane| float(lane).to_bits()))
    }

    fn float(&self, lane: usize) -> f32 {
        f32::from_bits(self.0[lane])
    }
}

/// Eight copies of this loop in each kernel would be slow to compile, and no faster.
#[inline(never)]
fn look_up(mut words: Words, table: &[u8; 16]) -> Words {
    for byte in bytemuck::cast_slice_mut::<_, u8>(&mut words.0) {
        *byte = table[usize::from(*byte & 15)];
    }
    words
}

impl Register for Words {
    const LANES: usize = LANES;

    methods! {
        fn splat(bits: u32) -> Self = Self([bits; LANES]);
        fn load(from: *const u8) -> Self = Self(from.cast::<[u32; LANES]>().read_unaligned());
        fn store(self, to: *mut f32) = to.cast::<[u32; LANES]>().write_unaligned(self.0);
        fn widen_u8(from: *const u8) -> Self = Self(from.cast::<[u8; LANES]>().read().map(u32::from));
        fn widen_u16(from: *const u8) -> Self = Self(from.cast::<[u16; LANES]>().read_unaligned().map(u32::from));
        fn int_as_float(self) -> Self = Self::of(|lane| self.0[lane] as i32 as f32);
        fn from_fp8(from: *const u8) -> Self = Self(Portable::load(from, Element::Fp8).0.map(f32::to_bits));
        fn from_f16(from: *const u8) -> Self = Self(Portable::load(from, Element::F16).0.map(f32::to_bits));
        fn from_i8(from: *const u8) -> Self = Self::of(|lane| f32::from(from.add(lane).read() as i8));
        fn shift(self, left: i32) -> Self = Self(self.0.map(|word| if left < 0 { word >> -left } else { word << left }));
        fn and(self, other: Self) -> Self = Self(from_fn(|lane| self.0[lane] & other.0[lane]));
        fn or(self, other: Self) -> Self = Self(from_fn(|lane| self.0[lane] | other.0[lane]));
        fn look_up(self, table: [u8; 16]) -> Self = look_up(self, &table);
        fn mul(self, other: Self) -> Self = Self::of(|lane| self.float(lane) * other.float(lane));
        fn mul_add(self, factor: Self, sum: Self) -> Self =
            Self::of(|lane| mul_add(self.float(lane), factor.float(lane), sum.float(lane)));
        fn add_dot(self, unsigned: Self, signed: Self, _narrow: bool) -> Self = Self(from_fn(|lane| {
            let product = |at: u32| (unsigned.0[lane] >> at & 0xff) as i16 * (signed.0[lane] >> at) as i8 as i16;
            self.0[lane].wrapping_add_signed(i32::from(product(0) + product(8)) + i32::from(product(16) + product(24)))
        }));
        fn dot_as_float(self, _narrow: bool) -> Self = self.int_as_float();
    }
}
