//! Decodes and encodes pictures and sound, and prepares them for models.
//!
//! The bytes come from clients, so the text of every error is fit to send back to one.

mod demux;
mod lanczos;
mod mel;
mod ogg;
mod picture;
mod resampler;
mod sound;
mod tiler;
mod wav;

use std::panic::{UnwindSafe, catch_unwind};

use anyhow::{Result, bail, ensure};

pub use demux::{MAX_CHANNELS, MAX_SOUND_BYTES, MAX_SOUND_SAMPLES, MAX_SOUND_SECONDS};
pub use mel::{MEL_HOP, MEL_RATE, Mel};
pub use picture::{MAX_PICTURE_BYTES, MAX_PICTURE_PIXELS, MAX_PICTURE_SIDE, Picture, PictureFormat};
pub use resampler::RATES;
pub use sound::{Sound, SoundFile};
pub use tiler::Tiler;
pub use wav::wav_header;

/// Runs a decoder on a file of `len` bytes. Some of them panic on damage that they do not check for.
fn guard<T>(what: &str, len: usize, limit: usize, decode: impl FnOnce() -> Result<T> + UnwindSafe) -> Result<T> {
    ensure!(len > 0, "the {what} is empty");
    ensure!(len <= limit, "the {what} has {len} bytes, the limit is {limit}; send a smaller file");
    catch_unwind(decode).unwrap_or_else(|_| bail!("the {what} is damaged; encode it again"))
}
