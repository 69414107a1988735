//! The kernel paths. Each gives the same 16-lane vector, so every kernel is written once. One adds a matrix unit.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;
mod register;

use tokmill_program::Quant;

pub use self::register::Register;
use crate::dots::{Dots, Sums, parts};
use crate::element::Element;
use crate::multiply::Product;
use crate::rounded::PairRun;
use crate::weights::PLANES;

pub const LANES: usize = 16;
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

/// What [`Product`] needs of an instruction set.
///
/// # Safety
/// Every method needs a processor that has the instructions, and pointers to [`LANES`] values of any alignment.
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Set {
    #[cfg(target_arch = "x86_64")]
    Amx,
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

/// A kernel path that this processor can run: there is no way to make another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernels(Set);

impl Kernels {
    /// The fastest first. The last is always the portable one.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c") {
            let avx512 = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
            let vnni = avx512 && is_x86_feature_detected!("avx512vnni");
            let bf16 = vnni && is_x86_feature_detected!("avx512bf16");
            let mut sets = [
                (Set::Amx, vnni && amx::is_usable()),
                (Set::Avx512Bf16, bf16),
                (Set::Avx512Vnni, vnni),
                (Set::Avx512, avx512),
                (Set::Avx2, true),
                (Set::Portable, true),
            ];
            // AMD multiplies bf16 pairs at twice the rate of f32, and Intel at half.
            if std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() != *b"Auth" {
                sets.swap(1, 2);
            }
            return sets.into_iter().filter_map(|(set, is_present)| is_present.then_some(Self(set))).collect();
        }
        vec![Self(Set::Portable)]
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Set::Amx => "amx",
            #[cfg(target_arch = "x86_64")]
            Set::Avx512Bf16 => "avx512bf16",
            #[cfg(target_arch = "x86_64")]
            Set::Avx512Vnni => "avx512vnni",
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 => "avx512",
            #[cfg(target_arch = "x86_64")]
            Set::Avx2 => "avx2",
            Set::Portable => "portable",
        }
    }

    /// Whether inputs to bf16 weights are rounded to bf16, so that one instruction does two products.
    pub fn has_pairs(self) -> bool {
        self.name() == "avx512bf16" || self.has_tiles()
    }

    /// Whether there is a matrix unit. It takes pairs in whole runs.
    pub(crate) fn has_tiles(self) -> bool {
        self.name() == "amx"
    }

    /// Whether that unit takes whole bands of this format. On half runs, it is slower than vectors.
    pub(crate) fn has_tiles_for(self, quant: Quant) -> bool {
        self.has_tiles() && parts(quant) == 1
    }

    /// Runs plain Rust, vectorised by the compiler for this path. That reaches only what is inlined, so mark `body`
    /// and what it calls `#[inline(always)]`.
    #[inline(always)]
    pub(crate) fn vectorize(self, body: impl FnOnce()) {
        match self.0 {
            // SAFETY: `available` found the instructions.
            #[cfg(target_arch = "x86_64")]
            Set::Amx | Set::Avx512Bf16 | Set::Avx512Vnni | Set::Avx512 => unsafe { avx512::vectorize(body) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Set::Avx2 => unsafe { avx2::vectorize(body) },
            Set::Portable => body(),
        }
    }

    /// # Safety
    /// See [`Product`].
    pub(crate) unsafe fn multiply(self, product: &Product) {
        // SAFETY: `available` found the instructions, and the caller vouches for the product.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Set::Avx512Bf16 if product.element == Element::Bf16Pair => avx512::multiply_pairs(product),
                #[cfg(target_arch = "x86_64")]
                Set::Amx | Set::Avx512Bf16 | Set::Avx512Vnni | Set::Avx512 => avx512::multiply(product),
                #[cfg(target_arch = "x86_64")]
                Set::Avx2 => avx2::multiply(product),
                Set::Portable => product.compute::<portable::Portable>(),
            }
        }
    }

    /// `sums[row] += x[row] * panels^T`, on the matrix unit.
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    pub(crate) fn multiply_tiles(self, x: &[PairRun], panels: [&[u8]; PLANES], sums: &mut [Sums]) {
        match self.0 {
            // SAFETY: `available` found the unit.
            #[cfg(target_arch = "x86_64")]
            Set::Amx => unsafe { amx::multiply(x, panels, sums) },
            _ => unreachable!("only a path that has tiles is asked"),
        }
    }

    pub(crate) fn dots(self, dots: &mut Dots) {
        // SAFETY: `available` found the instructions.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Set::Amx if self.has_tiles_for(dots.quant) && dots.sums.len().is_multiple_of(BAND) => amx::dots(dots),
                #[cfg(target_arch = "x86_64")]
                Set::Amx | Set::Avx512Bf16 | Set::Avx512Vnni => avx512::vnni_dots(dots),
                #[cfg(target_arch = "x86_64")]
                Set::Avx512 => avx512::dots(dots),
                #[cfg(target_arch = "x86_64")]
                Set::Avx2 => avx2::dots(dots),
                Set::Portable => dots.compute::<portable::Words, 1>(),
            }
        }
    }
}
