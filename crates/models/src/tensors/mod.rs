//! A checkpoint's tensors, as weights: their names, shapes and formats, and the checks on them.

mod finite;
mod fp8;
mod gguf_layout;
mod harmless;
mod store;

pub use gguf_layout::{GgufLayout, paired_by_halves};
pub use store::Tensors;
