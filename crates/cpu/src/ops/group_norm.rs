//! A norm over all of an item's rows, for each group of channels.

use super::rowwise::Affine;
use super::workers::Workers;
use crate::layout::matrix::Matrix;

/// The rows in one task of the sums. Changing it changes the bits.
const SUMMED_ROWS: usize = 256;

#[derive(Clone, Copy, Default)]
struct Moments {
    sum: f64,
    squares: f64,
}

/// Of one item.
pub fn group_norm(workers: &mut Workers, x: Matrix, groups: usize, affine: &Affine, out: &mut [f32]) {
    let channels = x.width / groups;
    let mut by_task = vec![Moments::default(); x.rows().div_ceil(SUMMED_ROWS) * groups];
    workers.threads.chunks(&mut by_task, groups, |task, by_group| {
        for row in (task * SUMMED_ROWS..x.rows()).take(SUMMED_ROWS) {
            for (moments, values) in by_group.iter_mut().zip(x.row(row).chunks(channels)) {
                for value in values.iter().map(|&value| f64::from(value)) {
                    moments.sum += value;
                    moments.squares += value * value;
                }
            }
        }
    });

    let count = (x.rows() * channels) as f64;
    let mean_slope_and_bias = |channel: usize| {
        let of_group = || by_task.iter().skip(channel / channels).step_by(groups);
        let mean = of_group().map(|moments| moments.sum).sum::<f64>() / count;
        let square = of_group().map(|moments| moments.squares).sum::<f64>() / count;
        let variance = (square - mean * mean).max(0.0) as f32;
        (mean as f32, affine.gain[channel] / (variance + affine.eps).sqrt(), affine.bias[channel])
    };
    let by_channel: Vec<_> = (0..x.width).map(mean_slope_and_bias).collect();
    workers.fill_rows(out, x.width, |row, out| {
        for ((out, x), (mean, slope, bias)) in out.iter_mut().zip(x.row(row)).zip(&by_channel) {
            *out = (x - mean) * slope + bias;
        }
    });
}
