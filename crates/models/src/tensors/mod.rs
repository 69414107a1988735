//! A checkpoint's tensors, as weights: their names, shapes and formats, and the checks on them.

mod finite;
mod fp8;
mod gguf_layout;
mod harmless;
mod lent;
mod packed;
mod reorder;
mod store;
mod tensor;

pub use gguf_layout::GgufLayout;
pub use lent::{Dtype, LentTensor, WeightSource};
pub use packed::refuse_missing_scales;
pub use reorder::{paired_by_halves, select_channels, transposed, transposed_as_floats};
pub use store::Tensors;
