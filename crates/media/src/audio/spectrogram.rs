//! The spectrogram of a file, a window at a time. An hour of it takes over 100 MB, and may come in a file of 20 KB.

use std::sync::Arc;

use anyhow::Result;

use super::mel::{MEL_HOP, MEL_RATE, Mel, normalize};
use super::resampler::Resampler;
use super::sound::{SoundFile, SoundReader};

/// A sound of up to this many frames, a minute, is kept whole. A longer one is decoded a second time.
const KEPT_FRAMES: usize = 6000;
/// The samples that are kept on either side of a frame: whole hops that cover half of its FFT.
const MARGIN: usize = 2 * MEL_HOP;

/// It has the values of [`Mel::spectrogram`] of the whole sound.
pub struct Spectrogram {
    frames: Frames,
    /// The frames from `first` on, before they are normalized.
    held: Vec<f32>,
    first: usize,
    loudest: f32,
    /// The sound's length at [`MEL_RATE`].
    pub samples: usize,
}

impl Spectrogram {
    /// About what [`Self::new`] takes beside the file, and keeps.
    pub fn memory(file: &SoundFile, mel: &Mel, least_frames: usize) -> usize {
        let frames = (file.seconds * f64::from(MEL_RATE)) as usize / MEL_HOP;
        frames.min(KEPT_FRAMES).max(least_frames) * mel.bins() * size_of::<f32>()
            + Resampler::memory(file.rate, MEL_RATE)
    }

    /// Reads the whole file once, for its length and its loudest value. A short sound is padded to `least_frames`.
    pub fn new(file: &SoundFile, mel: Arc<Mel>, least_frames: usize) -> Result<Self> {
        let mut frames = Frames::new(file, mel.clone(), least_frames)?;
        let mut held = Vec::new();
        let mut loudest = f32::MIN;
        let mut is_whole = true;
        while let Some(more) = frames.next()? {
            loudest = more.iter().copied().fold(loudest, f32::max);
            is_whole &= held.len() + more.len() <= KEPT_FRAMES * mel.bins();
            if is_whole {
                held.extend(more);
            }
        }
        let samples = frames.samples;
        if !is_whole {
            held = Vec::new();
            frames = Frames::new(file, mel, least_frames)?;
        }
        // The padding of a short sound went through it.
        frames.pending.shrink_to_fit();
        Ok(Self { frames, held, first: 0, loudest, samples })
    }

    /// Up to `count` frames from `start`, which is never before that of an earlier window, nor after its end.
    pub fn window(&mut self, start: usize, count: usize) -> Result<Vec<f32>> {
        let bins = self.frames.mel.bins();
        while self.held.len() < (start - self.first + count) * bins {
            let Some(more) = self.frames.next()? else { break };
            self.held.extend(more);
        }
        self.held.drain(..self.held.len().min((start - self.first) * bins));
        self.first = start;
        let mut window = self.held[..self.held.len().min(count * bins)].to_vec();
        normalize(&mut window, self.loudest);
        Ok(window)
    }
}

/// A file's frames in order, before they are normalized.
struct Frames {
    mel: Arc<Mel>,
    /// `None` after the last frame.
    reader: Option<SoundReader>,
    /// The samples that are still needed, and the next frame's place among their hops.
    pending: Vec<f32>,
    next_frame: usize,
    /// All that have been read.
    samples: usize,
    least_samples: usize,
}

impl Frames {
    fn new(file: &SoundFile, mel: Arc<Mel>, least_frames: usize) -> Result<Self> {
        let reader = Some(file.reader(MEL_RATE)?);
        Ok(Self { mel, reader, pending: Vec::new(), next_frame: 0, samples: 0, least_samples: least_frames * MEL_HOP })
    }

    /// Some frames, or perhaps none yet.
    fn next(&mut self) -> Result<Option<Vec<f32>>> {
        let Some(reader) = &mut self.reader else { return Ok(None) };
        let end = if let Some(more) = reader.next()? {
            self.samples += more.len();
            self.pending.extend(more);
            (self.pending.len().saturating_sub(MARGIN) / MEL_HOP).max(self.next_frame)
        } else {
            self.reader = None;
            self.pending.resize(self.pending.len() + self.least_samples.saturating_sub(self.samples), 0.0);
            self.pending.len() / MEL_HOP
        };
        let logs = self.mel.logs(&self.pending, self.next_frame..end);
        self.next_frame = end.min(MARGIN / MEL_HOP);
        self.pending.drain(..(end - self.next_frame) * MEL_HOP);
        Ok(Some(logs))
    }
}
