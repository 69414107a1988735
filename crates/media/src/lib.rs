//! Decodes and encodes pictures and sound, and prepares them for models.
//!
//! The bytes come from clients, so the text of every error is fit to send back to one.

mod audio;
mod guard;
mod images;

pub use audio::alignment::{AlignmentHead, align};
pub use audio::demux::{MAX_CHANNELS, MAX_SOUND_BYTES, MAX_SOUND_SAMPLES, MAX_SOUND_SECONDS};
pub use audio::mel::{MEL_HOP, MEL_RATE, Mel};
pub use audio::resampler::RATES;
pub use audio::sound::{Sound, SoundFile};
pub use audio::spectrogram::Spectrogram;
pub use audio::wav::wav_header;
pub use images::memory::PICTURE_MEMORY;
pub use images::patcher::Patcher;
pub use images::picture::{
    MAX_PICTURE_BYTES, MAX_PICTURE_PIXELS, MAX_PICTURE_SIDE, Picture, PictureFormat, PictureSize,
};
pub use images::scaler::{Scaler, Scaling};
pub use images::tiler::Tiler;
