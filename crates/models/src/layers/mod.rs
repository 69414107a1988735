//! The layers that families compose. Each reads its tensors, and emits its ops.

mod attention;
mod builder;
mod emitter;
mod mlp;
pub mod moe;

pub use attention::SelfAttention;
pub use builder::Builder;
pub use emitter::Emitter;
pub use mlp::GatedMlp;
