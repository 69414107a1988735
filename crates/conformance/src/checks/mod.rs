//! What the checks do. `suite.rs` says with which models.

pub mod accuracy;
pub mod adapters;
pub mod checkpoint;
pub mod drafts;
pub mod embeddings;
pub mod encoders;
pub mod lossless;
pub mod moves;
pub mod offload;
pub mod random_programs;
pub mod same_bits;
pub mod sampling;
pub mod snapshots;
pub mod sparse;
pub mod trainers;
