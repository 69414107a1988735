//! The two matmul kernels, where nearly all the time goes, and the instruction sets that they run on.
//!
//! Each kernel is written once over the traits of [`vector`]. A *path* implements those for one instruction set, and
//! [`paths`] chooses among them.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod column;
pub mod float_matmul;
pub mod paths;
mod portable;
pub mod quant_matmul;
#[cfg(test)]
mod tests;
pub mod vector;
