//! Mono sound, from audio files and to 16-bit PCM.

use anyhow::{Result, ensure};

use super::demux::{Demuxer, MAX_SOUND_BYTES, check_size};
use super::errors::CUT_SHORT;
use super::resampler::Resampler;
use super::{ogg, wav};
use crate::guard::guard;

/// Floats may pass full scale, even as far as 16-bit integers do. Much more would overflow a spectrogram.
const LOUDEST: f32 = 65_536.0;
/// A pause is resampled in pieces of this.
const SILENCE: &[f32] = &[0.0; 1024];

/// A file that seems whole and is within the limits. None of it has been decoded.
pub struct SoundFile {
    bytes: Vec<u8>,
    pub seconds: f64,
}

impl SoundFile {
    pub fn open(mut bytes: Vec<u8>) -> Result<Self> {
        guard("audio", bytes.len(), MAX_SOUND_BYTES, move || {
            wav::fill_in_length(&mut bytes);
            let seconds = Demuxer::open(&bytes)?.measure()?;
            ensure!(ogg::is_whole(&bytes), CUT_SHORT);
            Ok(Self { bytes, seconds })
        })
    }

    pub fn decode(self, rate: u32) -> Result<Sound> {
        guard("audio", self.bytes.len(), MAX_SOUND_BYTES, move || {
            let samples = read(Demuxer::open(&self.bytes)?, rate)?;
            ensure!(!samples.is_empty(), "the audio has no samples");
            Ok(Sound { rate, samples })
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sound {
    pub rate: u32,
    /// Full scale is 1.
    pub samples: Vec<f32>,
}

impl Sound {
    /// The mean of the channels of a WAV, MP3, FLAC, Ogg, WebM or M4A file, at `rate`.
    pub fn decode(bytes: Vec<u8>, rate: u32) -> Result<Self> {
        SoundFile::open(bytes)?.decode(rate)
    }

    pub fn resampled(&self, rate: u32) -> Result<Self> {
        let mut resampler = Resampler::new(self.rate, rate)?;
        resampler.push(&self.samples)?;
        Ok(Self { rate, samples: resampler.finish()? })
    }

    pub fn seconds(&self) -> f64 {
        self.samples.len() as f64 / f64::from(self.rate)
    }

    /// Little-endian, and clipped at full scale.
    pub fn pcm16(&self) -> Vec<u8> {
        self.samples.iter().flat_map(|sample| ((sample * 32_768.0).round() as i16).to_le_bytes()).collect()
    }
}

/// Mixes and resamples each packet as it comes, so that only the result is ever held whole.
fn read(mut demuxer: Demuxer, rate: u32) -> Result<Vec<f32>> {
    let from = demuxer.decoder.rate;
    let mut resampler = Resampler::new(from, rate)?;
    let mut frames = 0;
    let mut interleaved = Vec::<f32>::new();
    while let Some(packet) = demuxer.next()? {
        let pause = demuxer.pause_before(&packet, frames);
        let channels = demuxer.decoder.decode(&packet, &mut interleaved)?;
        // A packet can hold more than its container says.
        frames = frames.saturating_add(pause).saturating_add((interleaved.len() / channels) as u64);
        check_size(frames, from, channels)?;
        for start in (0..pause).step_by(SILENCE.len()) {
            resampler.push(&SILENCE[..SILENCE.len().min((pause - start) as usize)])?;
        }
        let mixed = interleaved.chunks(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32);
        let mixed: Vec<f32> = mixed.collect();
        ensure!(mixed.iter().all(|sample| sample.abs() <= LOUDEST), "the audio has samples that are NaN or far past 1");
        resampler.push(&mixed)?;
    }
    resampler.finish()
}
