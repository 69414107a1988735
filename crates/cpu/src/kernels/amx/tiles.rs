//! Intel's matrix unit. It has eight *tile* registers of up to 16 rows of 64 bytes, and multiplies two of them into a third.
//!
//! Rust has no stable intrinsics for it. The compiler never uses tiles itself, so they keep their values from one `asm!`
//! to the next.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;

/// Whether the processor has the unit, and this process may use it. The processor must have leaf 7 of `cpuid`.
pub fn is_usable() -> bool {
    const BF16_TILE_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
    __cpuid_count(7, 0).edx & BF16_TILE_INT8 == BF16_TILE_INT8 && is_granted()
}

/// Linux saves tiles only for a process that has asked, and kills another that touches them.
#[cfg(target_os = "linux")]
fn is_granted() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: the call takes no pointer. It fails if a thread's signal stack is too small for tiles.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn is_granted() -> bool {
    false
}

/// This thread's tiles, with shapes for a matmul: 0 to 3 hold sums, 4 and 5 rows of inputs, and 6 and 7 weights.
///
/// # Safety
/// A method's pointer must reach every row of its tile, and each tile must be of the kind that its place calls for.
pub struct Tiles(());

#[repr(C, align(64))]
struct Shapes {
    palette: [u8; 16],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

impl Tiles {
    /// For `rows` rows of `words` times 4 bytes, and 16 output channels.
    ///
    /// # Safety
    /// [`is_usable`] must have said so, and this thread must hold no other `Tiles`.
    #[inline(always)]
    pub unsafe fn new(rows: usize, words: usize) -> Self {
        assert!((1..=16).contains(&rows) && (1..=16).contains(&words));
        let mut shapes = Shapes { palette: [0; 16], row_bytes: [0; 16], rows: [0; 16] };
        shapes.palette[0] = 1;
        shapes.row_bytes[..8].fill(64);
        shapes.row_bytes[4..6].fill(4 * words as u16);
        shapes.rows[..6].fill(rows as u8);
        shapes.rows[6..8].fill(words as u8);
        // SAFETY: the caller's contract, and the shapes are within the first palette.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &shapes, options(nostack, readonly, preserves_flags)) };
        Self(())
    }

    /// Rows are `T`s apart.
    #[inline(always)]
    pub unsafe fn load<const TILE: u8, T>(&self, from: *const T) {
        // SAFETY: the contract of `Tiles`.
        unsafe {
            asm!("tileloadd tmm{}, [{} + {}]", const TILE, in(reg) from, in(reg) size_of::<T>(),
                options(nostack, readonly, preserves_flags));
        }
    }

    /// Stores the four tiles of sums, each with its rows `T`s apart.
    #[inline(always)]
    pub unsafe fn store_sums<T>(&self, to: [*mut T; 4]) {
        // SAFETY: the contract of `Tiles`.
        unsafe {
            asm!(
                "tilestored [{1} + {0}], tmm0",
                "tilestored [{2} + {0}], tmm1",
                "tilestored [{3} + {0}], tmm2",
                "tilestored [{4} + {0}], tmm3",
                in(reg) size_of::<T>(), in(reg) to[0], in(reg) to[1], in(reg) to[2], in(reg) to[3],
                options(nostack, preserves_flags),
            );
        }
    }

    /// `SUMS += X * WEIGHTS`, of bf16 values in f32.
    #[inline(always)]
    pub unsafe fn add_pairs<const SUMS: u8, const X: u8, const WEIGHTS: u8>(&self) {
        // SAFETY: the contract of `Tiles`.
        unsafe {
            asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const X, const WEIGHTS,
                options(nostack, nomem, preserves_flags));
        }
    }

    /// `SUMS = x * weights`, of signed and unsigned bytes in i32. They pass through `X` and `WEIGHTS`.
    #[inline(always)]
    pub unsafe fn multiply_bytes<const SUMS: u8, const X: u8, const WEIGHTS: u8>(
        &self,
        x: *const impl Sized,
        weights: *const impl Sized,
    ) {
        // SAFETY: the contract of `Tiles`.
        unsafe {
            self.load::<X, _>(x);
            self.load::<WEIGHTS, _>(weights);
            asm!("tilezero tmm{0}", "tdpbsud tmm{0}, tmm{1}, tmm{2}", const SUMS, const X, const WEIGHTS,
                options(nostack, nomem, preserves_flags));
        }
    }
}

/// Tiles in use would be saved at every switch of threads, and keep an idle core from its deepest sleep.
impl Drop for Tiles {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: `new` was given the unit.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
    }
}
