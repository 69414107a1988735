//! Low-bit weights, in which a row's values are small codes that share scales.
//!
//! Each published layout is one [`Scheme`]: its codes, its block size, the type of its scales, and its zero points. Its
//! reader takes a row apart into [`Block`]s of that scheme. A platform arranges those for its kernels, and so has one
//! matmul with an unpacking stage for each scheme. It never sees how a file packed the bits.
//!
//! | Layout | Read by |
//! |---|---|
//! | GGUF's blocks, with their scales among the codes | [`Quant`] |
//! | GPTQ, AWQ, compressed-tensors and FP4, with their scales in other tensors | [`Groups`] |

mod block;
mod codebooks;
mod gguf;
mod groups;
mod scheme;

pub use block::Block;
pub use gguf::Quant;
pub use groups::{Groups, Packing, restore_order};
pub use scheme::{Codes, Factors, MAX_BLOCK, Number, RUN, Scheme, Zero};
