//! Tells from a window's spectrogram whether anything happens in it. Speech comes and goes; hiss and hum do not.

/// A level must last for half of this many frames, 0.1 s, to count. A click does not, and a syllable does.
const BLOCK_FRAMES: usize = 10;
/// A spectrogram holds (log10(power) + 4) / 4.
const DECIBEL: f32 = 0.025;
/// Its value for no power at all.
const FLOOR: f32 = -1.5;
/// The blocks of a steady noise stay within about half of this.
const STEADY_RANGE: f32 = 2.0 * DECIBEL;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    /// There is no signal.
    Silent,
    /// No moment is louder than the usual one.
    Steady,
    Varying,
}

/// `spectrogram` has `bins` values for each frame, and at least one frame.
pub fn activity(spectrogram: &[f32], bins: usize) -> Activity {
    if spectrogram.iter().all(|&value| value <= FLOOR + DECIBEL) {
        return Activity::Silent;
    }
    let mut frames: Vec<f32> = spectrogram.chunks(bins).map(|frame| frame.iter().sum::<f32>() / bins as f32).collect();
    let mut blocks: Vec<f32> = frames.chunks_exact_mut(BLOCK_FRAMES).map(median).collect();
    // In less than a second, one word may fill most blocks.
    if blocks.len() < 10 {
        return Activity::Varying;
    }
    let loudest = blocks.iter().copied().fold(f32::MIN, f32::max);
    if loudest - median(&mut blocks) < STEADY_RANGE { Activity::Steady } else { Activity::Varying }
}

fn median(values: &mut [f32]) -> f32 {
    *values.select_nth_unstable_by(values.len() / 2, f32::total_cmp).1
}

#[cfg(test)]
mod tests {
    use tokmill_media::Mel;
    use tokmill_runtime::sampler::noise_key;

    use super::*;

    /// Of three seconds.
    fn of(sample: impl Fn(usize) -> f32) -> Activity {
        activity(&Mel::new(80).spectrogram(&(0..48_000).map(sample).collect::<Vec<_>>()), 80)
    }

    fn noise(index: usize) -> f32 {
        (noise_key(1, index) >> 40) as f32 / (1 << 23) as f32 - 1.0
    }

    #[test]
    fn hiss_hum_and_a_click_are_steady_but_one_quiet_syllable_is_not() {
        assert_eq!(of(|_| 0.0), Activity::Silent);
        assert_eq!(of(|index| 0.1 * noise(index)), Activity::Steady);
        assert_eq!(of(|index| 0.1 * (index as f32 * 0.02).sin()), Activity::Steady);
        assert_eq!(of(|index| if index == 20_000 { 0.5 } else { 0.001 * noise(index) }), Activity::Steady);
        let syllable = |index| if (20_000..22_400).contains(&index) { 0.002 } else { 0.001 };
        assert_eq!(of(|index| syllable(index) * noise(index)), Activity::Varying);
    }
}
