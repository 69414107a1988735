//! Reads and checks the headers of GGUF files. What their keys mean is for the `models` and `text` crates.

mod header;
mod parts;
mod reader;
mod tensor;
#[cfg(test)]
mod tests;

pub use header::{Header, List, MAGIC, quote};
pub use parts::{Part, PartName, open};
pub use tensor::Tensor;
