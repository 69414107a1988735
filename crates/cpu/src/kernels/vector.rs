//! What the kernels need of an instruction set.

use crate::layout::element::Element;

pub const CACHE_LINE: usize = 64;
/// The rows that a matrix unit takes at a time.
pub const BAND: usize = 16;

/// A hint, for which any address will do. It fills the second-level cache, which takes more lines at a time than the first.
#[inline(always)]
pub fn prefetch(_address: *const u8) {
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}

/// Sixteen lanes of f32, for the float matmul.
///
/// # Safety
/// Every method needs a processor that has the instructions, and pointers to 16 values of any alignment.
#[allow(clippy::missing_safety_doc)]
pub trait Vector: Copy {
    /// Whether the registers hold 24 vectors of sums, not just 6.
    const MANY_REGISTERS: bool;

    unsafe fn splat(value: f32) -> Self;
    /// Widens stored values to f32. Bf16 lanes are stored in the order 0, 8, 1, 9, ..., which a shift and a mask undo.
    unsafe fn load(from: *const u8, element: Element) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// `self * factor + sum`.
    unsafe fn mul_add(self, factor: Self, sum: Self) -> Self;
    /// The same for an input and a weight, which may be pairs.
    #[inline(always)]
    unsafe fn add_product(self, weight: Self, sum: Self) -> Self {
        // SAFETY: the caller's contract.
        unsafe { self.mul_add(weight, sum) }
    }
    /// What those products add up to, in f32.
    #[inline(always)]
    unsafe fn total(self) -> Self {
        self
    }
}

/// One of the processor's own vector registers, for the quantised matmul. Its lanes are 32 bits, which an operation
/// reads as bytes, integers or floats.
///
/// # Safety
/// Every method needs a processor that has the instructions, and pointers to one value for each lane, of any alignment.
#[allow(clippy::missing_safety_doc)]
pub trait Register: Copy {
    const LANES: usize;

    unsafe fn splat(bits: u32) -> Self;
    unsafe fn load(from: *const u8) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// These two give integers.
    unsafe fn widen_u8(from: *const u8) -> Self;
    unsafe fn widen_u16(from: *const u8) -> Self;
    /// These four give floats. E4M3 comes out as [`Element::Fp8`] says.
    unsafe fn int_as_float(self) -> Self;
    unsafe fn from_fp8(from: *const u8) -> Self;
    unsafe fn from_f16(from: *const u8) -> Self;
    unsafe fn from_i8(from: *const u8) -> Self;
    /// To the right if `left` is negative.
    unsafe fn shift(self, left: i32) -> Self;
    unsafe fn and(self, other: Self) -> Self;
    unsafe fn or(self, other: Self) -> Self;
    /// Replaces each byte, which must be below 16, by its entry.
    unsafe fn look_up(self, table: [u8; 16]) -> Self;
    unsafe fn mul(self, other: Self) -> Self;
    /// `self * factor + sum`.
    unsafe fn mul_add(self, factor: Self, sum: Self) -> Self;
    /// Adds the four products of a lane's bytes to a dot product that began as zero. The sum of the first two products
    /// must fit 16 bits, and so must that of the last two. With `narrow`, so must their totals over the whole dot product.
    unsafe fn add_dot(self, unsigned: Self, signed: Self, narrow: bool) -> Self;
    unsafe fn dot_as_float(self, narrow: bool) -> Self;
}

/// Defines methods that are one expression each, and always inlined.
macro_rules! methods {
    ($(fn $name:ident $parameters:tt $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        unsafe fn $name $parameters $(-> $result)? {
            // SAFETY: the contract of `Register`.
            unsafe { $body }
        }
    )*};
}
pub(super) use methods;
