//! Whisper's log-mel spectrogram.

use std::f64::consts::TAU;
use std::ops::Range;
use std::sync::Arc;

use realfft::{RealFftPlanner, RealToComplex};

pub const MEL_RATE: u32 = 16_000;
/// The samples from one frame to the next.
pub const MEL_HOP: usize = 160;
const WINDOW: usize = 400;

pub struct Mel {
    fft: Arc<dyn RealToComplex<f32>>,
    hann: Vec<f32>,
    filters: Vec<Filter>,
}

/// The part of a triangle that is above zero.
struct Filter {
    first: usize,
    weights: Vec<f32>,
}

impl Mel {
    pub fn new(bins: usize) -> Self {
        // Slaney's scale is linear up to 15 mels at 1 kHz, and then rises by a factor of 6.4 in every 27.
        let hertz = |mel: f64| if mel < 15.0 { mel * 1000.0 / 15.0 } else { 1000.0 * 6.4f64.powf((mel - 15.0) / 27.0) };
        let top = 15.0 + 27.0 * (f64::from(MEL_RATE) / 2000.0).log(6.4);
        let corners: Vec<f64> = (0..bins + 2).map(|at| hertz(top * at as f64 / (bins + 1) as f64)).collect();
        Self {
            fft: RealFftPlanner::new().plan_fft_forward(WINDOW),
            hann: (0..WINDOW).map(|at| (0.5 - 0.5 * (TAU * at as f64 / WINDOW as f64).cos()) as f32).collect(),
            filters: corners.array_windows().map(Filter::new).collect(),
        }
    }

    /// `[samples.len() / MEL_HOP][bins]`, with a floor 80 dB below the loudest value of all.
    pub fn spectrogram(&self, samples: &[f32]) -> Vec<f32> {
        let mut logs = self.logs(samples, 0..samples.len() / MEL_HOP);
        let loudest = logs.iter().copied().fold(f32::MIN, f32::max);
        normalize(&mut logs, loudest);
        logs
    }

    pub(super) fn bins(&self) -> usize {
        self.filters.len()
    }

    /// The logarithms of these frames' powers.
    pub(super) fn logs(&self, samples: &[f32], frames: Range<usize>) -> Vec<f32> {
        let mut frame = self.fft.make_input_vec();
        let mut spectrum = self.fft.make_output_vec();
        let mut scratch = self.fft.make_scratch_vec();
        let mut logs = Vec::with_capacity(frames.len() * self.filters.len());
        for at in frames {
            fill(&mut frame, samples, at * MEL_HOP);
            frame.iter_mut().zip(&self.hann).for_each(|(sample, weight)| *sample *= weight);
            self.fft.process_with_scratch(&mut frame, &mut spectrum, &mut scratch).expect("the plan sized them");
            logs.extend(self.filters.iter().map(|Filter { first, weights }| {
                let power: f32 = spectrum[*first..].iter().zip(weights).map(|(z, weight)| z.norm_sqr() * weight).sum();
                power.max(1e-10).log10()
            }));
        }
        logs
    }
}

/// `loudest` is the largest logarithm of the whole sound.
pub(super) fn normalize(logs: &mut [f32], loudest: f32) {
    let floor = loudest - 8.0;
    logs.iter_mut().for_each(|log| *log = (log.max(floor) + 4.0) / 4.0);
}

impl Filter {
    /// A triangle of unit area, from its corners in hertz.
    fn new(&[low, peak, high]: &[f64; 3]) -> Self {
        let spacing = f64::from(MEL_RATE) / WINDOW as f64;
        let first = (low / spacing).ceil() as usize;
        let height = |hertz: f64| ((hertz - low) / (peak - low)).min((high - hertz) / (high - peak));
        let weights = (first..=(high / spacing) as usize).map(|at| height(at as f64 * spacing) * 2.0 / (high - low));
        Self { first, weights: weights.map(|weight| weight as f32).collect() }
    }
}

/// Copies the samples around `centre`, mirrored at either end of the sound.
fn fill(frame: &mut [f32], samples: &[f32], centre: usize) {
    if let Some(inside) = centre.checked_sub(WINDOW / 2).and_then(|start| samples.get(start..start + WINDOW)) {
        return frame.copy_from_slice(inside);
    }
    let last = samples.len() - 1;
    for (at, sample) in frame.iter_mut().enumerate() {
        *sample = samples[last - (centre + at).abs_diff(WINDOW / 2).abs_diff(last)];
    }
}
