//! Speaks text with Piper voices: `espeak-ng` gives the phonemes, and rten runs the voice's ONNX graph.

mod config;
mod graph;
mod text;
mod voice;

pub use text::Sentences;
pub use voice::{SynthesisOptions, TooManyPhonemes, Voice};
