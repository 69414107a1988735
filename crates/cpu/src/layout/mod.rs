//! How activations, weights, keys and values lie in memory. Nothing here depends on the kernel path.

pub mod blocks;
pub mod element;
pub mod kv;
pub mod matrix;
pub mod packed;
pub mod rounded;
pub mod segments;
pub mod state;
