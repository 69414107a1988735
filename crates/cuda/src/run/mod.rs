//! Runs a decoder's steps, and an encoder's batches, on the device.

mod compile;
mod embeddings;
mod encoder;
mod flight;
mod head;
mod logits;
mod patches;
mod prefixes;
mod replay;
mod reports;
mod routes;
mod rows;
mod runner;
mod spans;
mod states;

pub use compile::{Sizes, compile};
pub use encoder::CudaEncoder;
