//! Changes the rate of a sound as its pieces come.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use num_integer::gcd;
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler as _};

/// The sample rates that can be read or asked for, in hertz.
pub const RATES: RangeInclusive<u32> = 1_000..=384_000;

pub struct Resampler {
    from: usize,
    to: usize,
    /// None if the rates are equal.
    fft: Option<Fft<f32>>,
    /// Less than a block.
    waiting: Vec<f32>,
    samples_in: usize,
    /// The filter's delay, as far as it has yet to be dropped from `out`.
    delay: usize,
    samples_out: usize,
    out: Vec<f32>,
}

impl Resampler {
    pub fn new(from: u32, to: u32) -> Result<Self> {
        let from = check_rate(from)? as usize;
        let to = check_rate(to)? as usize;
        let block = block(from, to);
        let fft = (from != to).then(|| Fft::new(from, to, block, 1, FixedSync::Both)).transpose()?;
        let delay = fft.as_ref().map_or(0, |fft| fft.output_delay());
        Ok(Self { from, to, fft, delay, samples_out: 0, waiting: Vec::new(), samples_in: 0, out: Vec::new() })
    }

    /// About what one takes. Rates with no large common divisor need long blocks, and so up to 100 MB.
    pub fn memory(from: u32, to: u32) -> usize {
        /// A transform of a prime length goes through one that is several times as long.
        const BYTES_PER_SAMPLE: usize = 128;
        let (from, to) = (from as usize, to as usize);
        if from == to { 0 } else { block(from, to) * (from + to) / from * BYTES_PER_SAMPLE }
    }

    pub fn push(&mut self, samples: &[f32]) -> Result<()> {
        self.samples_in += samples.len();
        let Some(fft) = &mut self.fft else {
            self.out.extend(samples);
            return Ok(());
        };
        self.waiting.extend(samples);
        let size = fft.input_frames_next();
        for block in self.waiting.chunks_exact(size) {
            self.out.extend(fft.process(&InterleavedSlice::new(block, 1, size)?, None)?.take_data());
        }
        self.waiting.drain(..self.waiting.len() / size * size);
        Ok(())
    }

    /// What is ready at the new rate, with no delay.
    pub fn take(&mut self) -> Vec<f32> {
        let dropped = self.delay.min(self.out.len());
        self.delay -= dropped;
        self.out.drain(..dropped);
        self.samples_out += self.out.len();
        std::mem::take(&mut self.out)
    }

    /// All the rest of what was pushed.
    pub fn finish(mut self) -> Result<Vec<f32>> {
        let Some(fft) = &self.fft else { return Ok(self.out) };
        let rest = (self.samples_in * self.to).div_ceil(self.from) - self.samples_out;
        self.push(&vec![0.0; 2 * fft.input_frames_next()])?;
        let mut out = self.take();
        out.truncate(rest);
        Ok(out)
    }
}

pub fn check_rate(rate: u32) -> Result<u32> {
    let (low, high) = RATES.into_inner();
    ensure!(RATES.contains(&rate), "the sample rate is {rate} Hz, it must be from {low} to {high}");
    Ok(rate)
}

/// In samples at the first rate. The delay is half a block. An even number of the rates' common periods makes that whole
/// samples at both.
fn block(from: usize, to: usize) -> usize {
    (from / 32).next_multiple_of(2 * from / gcd(from, to))
}
