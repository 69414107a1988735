//! Each kind of model, as a chain of stages.

pub mod chat;
pub mod image_generator;
pub mod pooler;
pub mod synthesizer;
pub mod transcriber;
