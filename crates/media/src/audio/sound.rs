//! Mono sound, from audio files and to 16-bit PCM.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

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
    bytes: Arc<[u8]>,
    pub seconds: f64,
    pub(super) rate: u32,
}

impl SoundFile {
    pub fn open(mut bytes: Vec<u8>) -> Result<Self> {
        guard("audio", bytes.len(), MAX_SOUND_BYTES, move || {
            wav::fill_in_length(&mut bytes);
            // Taggers put ID3v1 at the end of any file, and FLAC's reader would take it for a broken frame.
            let may_be_flac = bytes.starts_with(b"fLaC") || bytes.starts_with(b"ID3");
            let tagged = bytes.split_last_chunk::<128>().filter(|(_, tag)| may_be_flac && tag.starts_with(b"TAG"));
            let bytes: Arc<[u8]> = tagged.map_or(&bytes[..], |(audio, _)| audio).into();
            let demuxer = Demuxer::open(bytes.clone())?;
            let rate = demuxer.decoder.rate;
            let seconds = demuxer.measure()?;
            ensure!(ogg::is_whole(&bytes), CUT_SHORT);
            Ok(Self { bytes, seconds, rate })
        })
    }

    pub fn file_bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn decode(self, rate: u32) -> Result<Sound> {
        let mut reader = self.reader(rate)?;
        let mut samples = Vec::new();
        while let Some(more) = reader.next()? {
            samples.extend(more);
        }
        Ok(Sound { rate, samples })
    }

    /// [`Self::open`] has read the same header, so this does not panic.
    pub(super) fn reader(&self, rate: u32) -> Result<SoundReader> {
        let demuxer = Demuxer::open(self.bytes.clone())?;
        let resampler = Some(Resampler::new(demuxer.decoder.rate, rate)?);
        Ok(SoundReader { demuxer, resampler, file_bytes: self.bytes.len(), frames: 0, pause: 0, mixed: Vec::new() })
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

/// Decodes, mixes and resamples a file a packet at a time.
pub struct SoundReader {
    demuxer: Demuxer,
    /// `None` after the last packet.
    resampler: Option<Resampler>,
    file_bytes: usize,
    /// At the file's rate: all so far, and the silence that is yet to be resampled before `mixed`.
    frames: u64,
    pause: u64,
    mixed: Vec<f32>,
}

impl SoundReader {
    /// Some samples, or perhaps none yet. It must not be called again after an error.
    pub fn next(&mut self) -> Result<Option<Vec<f32>>> {
        guard("audio", self.file_bytes, MAX_SOUND_BYTES, AssertUnwindSafe(|| self.read()))
    }

    fn read(&mut self) -> Result<Option<Vec<f32>>> {
        if self.resampler.is_some() && self.pause == 0 && self.mixed.is_empty() && !self.decode_packet()? {
            ensure!(self.frames > 0, "the audio has no samples");
            return self.resampler.take().map(Resampler::finish).transpose();
        }
        let Some(resampler) = &mut self.resampler else { return Ok(None) };
        if self.pause > 0 {
            let frames = self.pause.min(SILENCE.len() as u64);
            self.pause -= frames;
            resampler.push(&SILENCE[..frames as usize])?;
        } else {
            resampler.push(&std::mem::take(&mut self.mixed))?;
        }
        Ok(Some(resampler.take()))
    }

    /// Returns whether there was one.
    fn decode_packet(&mut self) -> Result<bool> {
        let Some(packet) = self.demuxer.next()? else { return Ok(false) };
        self.pause = self.demuxer.pause_before(&packet, self.frames);
        let mut interleaved = Vec::new();
        let channels = self.demuxer.decoder.decode(&packet, &mut interleaved)?;
        self.mixed = interleaved.chunks(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32).collect();
        // A packet can hold more than its container says.
        self.frames = self.frames.saturating_add(self.pause).saturating_add(self.mixed.len() as u64);
        check_size(self.frames, self.demuxer.decoder.rate, channels)?;
        let is_in_range = self.mixed.iter().all(|sample| sample.abs() <= LOUDEST);
        ensure!(is_in_range, "the audio has samples that are NaN or far past 1");
        Ok(true)
    }
}
