//! Copies of weights with their output channels in another order. The values keep their format.

use std::sync::Arc;

use half::bf16;
use rayon::prelude::*;
use tokmill_program::{BlockScales, Format, Weight};

/// These rows of a matrix, or these values of a vector. `name` must be the copy's own if the original is used too.
pub fn select_channels(weight: &Weight, name: &str, channels: &[usize]) -> Weight {
    if weight.rows == 1 {
        let values = weight.row(0);
        return Weight::from_values(name, [1, channels.len()], channels.iter().map(|&channel| values[channel]));
    }
    let stride = weight.format.bytes(weight.cols);
    let mut bytes = vec![0; channels.len() * stride];
    let rows = bytes.par_chunks_mut(stride).zip(channels);
    rows.for_each(|(row, &channel)| match &weight.format {
        Format::Groups(groups) if !weight.format.is_row_major() => {
            groups.copy_row(weight.bytes(), [weight.rows, weight.cols], channel, row);
        }
        _ => row.copy_from_slice(weight.row_bytes(channel)),
    });
    weight.evict();
    let format = match &weight.format {
        Format::Fp8(scales) => Format::Fp8(scales.of_rows(weight.cols, channels)),
        Format::Groups(groups) => Format::Groups(Arc::new(groups.of_rows(weight.rows, channels))),
        other => other.clone(),
    };
    Weight::new(name, [channels.len(), weight.cols], format, Arc::new(bytes), 0)
}

/// The transpose of a matrix in floats or FP8, cut into runs of so many rows.
pub fn transposed(weight: &Weight, runs: &[usize]) -> Vec<Weight> {
    let Weight { rows, cols, .. } = *weight;
    let bytes = match weight.format.bytes(1) {
        1 => transpose::<1>(weight.bytes(), cols),
        2 => transpose::<2>(weight.bytes(), cols),
        _ => transpose::<4>(weight.bytes(), cols),
    };
    weight.evict();
    let format = match &weight.format {
        Format::Fp8(scales) => {
            let across = cols.div_ceil(scales.cols);
            let values = (0..across).flat_map(|col| scales.values[col..].iter().step_by(across)).copied();
            Format::Fp8(BlockScales::new([scales.cols, scales.rows], values.collect()))
        }
        other => other.clone(),
    };
    let whole = Weight::new(&weight.name, [cols, rows], format, Arc::new(bytes), 0);
    let mut end = 0;
    let run = |&len: &usize| {
        end += len;
        select_channels(&whole, &format!("{}[..{end}]", whole.name), &Vec::from_iter(end - len..end))
    };
    runs.iter().map(run).collect()
}

/// The same for a whole matrix in any format. Scales run along rows, so one that has them is rounded to bf16.
pub fn transposed_as_floats(weight: &Weight) -> Weight {
    let mut floats = weight.clone();
    if !matches!(weight.format, Format::F32 | Format::F16 | Format::Bf16) {
        let values = weight.values(0..weight.rows).into_iter().flat_map(|value| bf16::from_f32(value).to_le_bytes());
        floats =
            Weight::new(&weight.name, [weight.rows, weight.cols], Format::Bf16, Arc::new(Vec::from_iter(values)), 0);
    }
    transposed(&floats, &[weight.cols]).remove(0)
}

/// Of a matrix whose values have `BYTES` bytes.
fn transpose<const BYTES: usize>(matrix: &[u8], cols: usize) -> Vec<u8> {
    let (values, _) = matrix.as_chunks::<BYTES>();
    let mut transposed = Vec::with_capacity(values.len());
    (0..cols).for_each(|col| transposed.extend(values[col..].iter().step_by(cols).copied()));
    transposed.into_flattened()
}

/// A copy of a projection or a vector whose heads have the channels that rotate together side by side, with those half a
/// head apart.
pub fn paired_by_halves(weight: &Weight, head: usize) -> Weight {
    let stored = |channel: usize| channel / head * head + channel % (head / 2) * 2 + channel % head / (head / 2);
    let count = if weight.rows == 1 { weight.cols } else { weight.rows };
    select_channels(weight, &weight.name, &Vec::from_iter((0..count).map(stored)))
}
