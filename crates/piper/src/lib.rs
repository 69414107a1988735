//! Speaks text with Piper voices: `espeak-ng` gives the phonemes, and rten runs the voice's ONNX graph.

mod clauses;
mod config;
mod espeak;
mod graph;
mod sentences;
mod voice;

pub use sentences::Sentences;
pub use voice::{Delivery, Overlong, Voice};
