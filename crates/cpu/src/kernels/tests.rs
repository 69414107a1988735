//! The quantised matmul, on every path that this processor has.

use std::array::from_fn;

use bytemuck::Zeroable;
use half::f16;
use tokmill_program::Quant;
use tokmill_program::quant::{Block, RUN};

use super::paths::Kernels;
use super::quant_matmul::{QuantMatmul, Sums};
use super::vector::BAND;
use crate::layout::blocks::BlockLayout;
use crate::layout::matrix::LANES;
use crate::layout::packed::{PLANES, STRIP};
use crate::layout::rounded::{Run, in_runs};

const INPUTS: usize = 512;

/// Channels 0 and 1 have the largest and the smallest codes, to go with rows that have the largest sums.
fn blocks(quant: Quant, channel: usize) -> Vec<Vec<u8>> {
    let block = |block: usize| {
        let scrambled = |at: usize| (((channel * 16 + block) * 256 + at + 7).pow(2) % 65_521) as u8;
        let byte = |at| *[if quant == Quant::Q8_0 { 0x7f } else { 0xff }, 0x80].get(channel).unwrap_or(&scrambled(at));
        let mut bytes: Vec<u8> = (0..quant.block().1).map(byte).collect();
        for &at in quant.scales_at() {
            bytes[at..at + 2].copy_from_slice(&f16::from_f32(f32::from(scrambled(at)) / 99.0 - 1.0).to_le_bytes());
        }
        bytes
    };
    (0..INPUTS / quant.block().0).map(block).collect()
}

/// Four kinds of row, over and over.
fn rounded_rows(rows: usize) -> Vec<Run> {
    let kinds: [fn(usize) -> f32; 4] = [|_| 1.0, |_| -3.0, |at| (at % 2) as f32, |at| (at * at % 97) as f32 - 40.0];
    let mut x = vec![Run::zeroed(); rows * INPUTS / RUN];
    for row in 0..rows {
        let values: [f32; INPUTS] = from_fn(|at| kinds[row % 4](at + row / 4) * (1 + row / 4) as f32);
        in_runs(&values, x[row..].iter_mut().step_by(rows));
    }
    x
}

fn unpacked(quant: Quant, channel: usize) -> impl Iterator<Item = Block> {
    blocks(quant, channel).into_iter().map(move |bytes| quant.unpack(&bytes))
}

fn matmul(kernels: Kernels, quant: Quant, rows: usize) -> Vec<[f32; STRIP]> {
    let mut panels = [(); PLANES].map(|()| vec![0; BlockLayout(quant).panel_bytes(INPUTS)]);
    for at in 0..STRIP {
        BlockLayout(quant).pack(unpacked(quant, at), at % LANES, &mut panels[at / LANES]);
    }
    let mut sums = vec![Sums([0.0; STRIP]); rows];
    let panels = panels.each_ref().map(Vec::as_slice);
    kernels.quant_matmul(&mut QuantMatmul { x: &rounded_rows(rows), quant, panels, sums: &mut sums });
    sums.into_iter().map(|sums| sums.0).collect()
}

fn formats_and_paths() -> impl Iterator<Item = (Quant, Kernels)> {
    Quant::ALL.into_iter().flat_map(|quant| Kernels::available().into_iter().map(move |path| (quant, path)))
}

#[test]
fn every_format_gives_the_product_of_its_values_with_the_rounded_rows() {
    const ROWS: usize = 4;
    for (quant, kernels) in formats_and_paths() {
        let x = rounded_rows(ROWS);
        let sums = matmul(kernels, quant, ROWS);
        for (row, channel) in (0..ROWS).flat_map(|row| (0..STRIP).map(move |channel| (row, channel))) {
            let inputs = x[row..].iter().step_by(ROWS).flat_map(|x| x.codes.map(|code| f32::from(code) * x.scale));
            let weights = unpacked(quant, channel).flat_map(|block| block.values());
            let terms: Vec<f64> = inputs.zip(weights).map(|(x, weight)| f64::from(x) * f64::from(weight)).collect();
            let wanted = terms.iter().sum::<f64>();
            let size = terms.iter().map(|term| term.abs()).sum::<f64>();
            let got = f64::from(sums[row][channel]);
            assert!((got - wanted).abs() <= 1e-6 * size, "{quant:?} {kernels:?} {row} {channel}: {got}, not {wanted}");
        }
    }
}

/// A matrix unit takes the first, and vectors the second.
#[test]
fn whole_bands_have_the_bits_of_any_other_number_of_rows() {
    for (quant, kernels) in formats_and_paths() {
        let [bands, more] = [2 * BAND, 2 * BAND + 1].map(|rows| matmul(kernels, quant, rows));
        for (row, (a, b)) in bands.iter().zip(more).enumerate() {
            assert_eq!(a.map(f32::to_bits), b.map(f32::to_bits), "{quant:?} {kernels:?} {row}");
        }
    }
}
