//! From a folder or a GGUF file to the programs that are served.

mod checkpoint;
mod decoder;
pub mod parts;
mod pooling;
mod vision;

pub use checkpoint::{Checkpoint, check_unchanged};
pub use decoder::{Model, load, load_with};
