//! Mono sound, from audio files and to 16-bit PCM.

use anyhow::{Result, ensure};

use crate::demux::{Demuxer, MAX_SOUND_BYTES, SHORT, check_size, explain};
use crate::resampler::Resampler;
use crate::{ogg, wav};

/// Floats may pass full scale, even as far as 16-bit integers do. Much more would overflow a spectrogram.
const LOUDEST: f32 = 65_536.0;

/// A file that seems whole and is within the limits. None of it has been decoded.
pub struct SoundFile {
    bytes: Vec<u8>,
    pub seconds: f64,
}

impl SoundFile {
    pub fn open(mut bytes: Vec<u8>) -> Result<Self> {
        crate::guard("audio", bytes.len(), MAX_SOUND_BYTES, move || {
            wav::settle_length(&mut bytes);
            let seconds = Demuxer::open(&bytes)?.survey()?;
            ensure!(ogg::is_whole(&bytes), SHORT);
            Ok(Self { bytes, seconds })
        })
    }

    pub fn decode(self, rate: u32) -> Result<Sound> {
        crate::guard("audio", self.bytes.len(), MAX_SOUND_BYTES, move || {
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
    /// The mean of the channels of a WAV, MP3, FLAC, Ogg Vorbis or M4A file, at `rate`.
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
    let from = demuxer.rate;
    let mut resampler = Resampler::new(from, rate)?;
    let (mut frames, mut interleaved) = (0, Vec::<f32>::new());
    while let Some(packet) = demuxer.next()? {
        let block = demuxer.decoder.decode(&packet).map_err(explain)?;
        let (now, channels) = (block.spec().rate(), block.spec().channels().count());
        ensure!(now == from, "the audio changes its rate from {from} to {now} Hz; encode it again");
        // A packet can hold more than its container says.
        frames += block.frames() as u64;
        check_size(frames, from, channels)?;
        block.copy_to_vec_interleaved(&mut interleaved);
        let mixed = interleaved.chunks(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32);
        let mixed: Vec<f32> = mixed.collect();
        ensure!(mixed.iter().all(|sample| sample.abs() <= LOUDEST), "the audio has samples that are NaN or far past 1");
        resampler.push(&mixed)?;
    }
    resampler.finish()
}
