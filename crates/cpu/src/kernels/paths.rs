//! The kernel paths. Each gives the same 16-lane vector, so every kernel is written once. One adds a matrix unit.

use tokmill_program::quant::Scheme;

use super::float_matmul::FloatMatmul;
use super::portable;
use super::quant_matmul::{QuantMatmul, Sums};
#[cfg(target_arch = "x86_64")]
use super::{amx, avx2, avx512, vector::BAND};
#[cfg(target_arch = "x86_64")]
use crate::layout::element::Element;
use crate::layout::packed::PLANES;
use crate::layout::rounded::PairRun;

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

    /// Whether inputs to bf16 weights are rounded to bf16, so that one instruction does two multiplications.
    pub fn has_pairs(self) -> bool {
        self.name() == "avx512bf16" || self.has_tiles()
    }

    /// Whether one instruction does two multiplications of 16-bit integers, and adds them to a sum.
    pub(crate) fn has_integer_pairs(self) -> bool {
        self.name() == "avx512vnni" || self.has_pairs()
    }

    /// Whether there is a matrix unit. It takes pairs in whole runs.
    pub(crate) fn has_tiles(self) -> bool {
        self.name() == "amx"
    }

    /// Whether that unit takes whole bands of this scheme. On half runs, it is slower than vectors.
    pub(crate) fn has_tiles_for(self, scheme: Scheme) -> bool {
        self.has_tiles() && scheme.run_parts() == 1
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
    /// See [`FloatMatmul`].
    pub(crate) unsafe fn float_matmul(self, matmul: &FloatMatmul) {
        // SAFETY: `available` found the instructions, and the caller vouches for the matmul.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Set::Avx512Bf16 if matmul.element == Element::Bf16Pair => avx512::pair_matmul(matmul),
                #[cfg(target_arch = "x86_64")]
                Set::Amx | Set::Avx512Bf16 | Set::Avx512Vnni if matmul.element == Element::IntegerPair => {
                    avx512::integer_matmul(matmul)
                }
                #[cfg(target_arch = "x86_64")]
                Set::Amx | Set::Avx512Bf16 | Set::Avx512Vnni | Set::Avx512 => avx512::float_matmul(matmul),
                #[cfg(target_arch = "x86_64")]
                Set::Avx2 => avx2::float_matmul(matmul),
                Set::Portable => matmul.compute::<portable::Portable>(),
            }
        }
    }

    /// `sums[row] += x[row] * panels^T`, on the matrix unit.
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    pub(crate) fn tile_matmul(self, x: &[PairRun], panels: [&[u8]; PLANES], sums: &mut [Sums]) {
        match self.0 {
            // SAFETY: `available` found the unit.
            #[cfg(target_arch = "x86_64")]
            Set::Amx => unsafe { amx::bf16_matmul(x, panels, sums) },
            _ => unreachable!("only a path that has tiles is asked"),
        }
    }

    pub(crate) fn quant_matmul(self, matmul: &mut QuantMatmul) {
        // SAFETY: `available` found the instructions.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Set::Amx if self.has_tiles_for(matmul.scheme) && matmul.sums.len().is_multiple_of(BAND) => {
                    amx::quant_matmul(matmul)
                }
                #[cfg(target_arch = "x86_64")]
                Set::Amx | Set::Avx512Bf16 | Set::Avx512Vnni => avx512::vnni_quant_matmul(matmul),
                #[cfg(target_arch = "x86_64")]
                Set::Avx512 => avx512::quant_matmul(matmul),
                #[cfg(target_arch = "x86_64")]
                Set::Avx2 => avx2::quant_matmul(matmul),
                Set::Portable => matmul.compute::<portable::Words, 1>(),
            }
        }
    }
}
