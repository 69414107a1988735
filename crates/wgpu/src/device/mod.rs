//! The GPU: choosing it, opening it, and compiling kernels for it. Nothing here knows a model.

pub mod adapter;
mod download;
mod gpu;
pub mod memory;
pub mod pipelines;

pub use download::Download;
pub use gpu::{Gpu, TIMESTAMPS};
