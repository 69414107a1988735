//! Audio files in, and samples, spectrograms and WAV out; and the alignment of tokens with sound.

pub mod alignment;
mod decoder;
pub mod demux;
mod errors;
pub mod mel;
mod ogg;
mod opus;
pub mod resampler;
pub mod sound;
pub mod spectrogram;
pub mod wav;
