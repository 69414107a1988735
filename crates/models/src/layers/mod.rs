//! The layers that families compose. Each reads its tensors, and emits its ops.

mod attention;
mod builder;
mod delta_net;
mod emitter;
mod latent;
mod mamba;
mod mlp;
pub mod moe;
pub mod pooling;
mod siglip;
mod targets;

pub use attention::SelfAttention;
pub use builder::{Builder, Logits};
pub use delta_net::{DeltaNet, Projections};
pub use emitter::Emitter;
pub use latent::LatentAttention;
pub use mamba::Mamba;
pub use mlp::GatedMlp;
pub use siglip::siglip;
pub use targets::{Part, Role, Target};
