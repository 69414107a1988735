//! One of the processor's own vector registers, for [`Dots`](crate::dots::Dots). Its lanes are 32 bits, which an
//! operation reads as bytes, integers or floats.

/// # Safety
/// Every method needs a processor that has the instructions, and pointers to one value for each lane, of any alignment.
#[allow(clippy::missing_safety_doc)]
pub trait Register: Copy {
    const LANES: usize;

    unsafe fn splat(bits: u32) -> Self;
    unsafe fn load(from: *const u8) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// These two give floats.
    unsafe fn from_f16(from: *const u8) -> Self;
    unsafe fn from_i8(from: *const u8) -> Self;
    /// To the right if `left` is negative.
    unsafe fn shift(self, left: i32) -> Self;
    unsafe fn and(self, other: Self) -> Self;
    unsafe fn or(self, other: Self) -> Self;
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
