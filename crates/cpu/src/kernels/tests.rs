//! The quantised matmul, on every path that this processor has.

use std::array::from_fn;

use bytemuck::Zeroable;
use half::f16;
use tokmill_conformance::weights::GROUPED;
use tokmill_program::Quant;
use tokmill_program::quant::{Block, Number, RUN, Scheme, Zero};

use super::paths::Kernels;
use super::quant_matmul::{QuantMatmul, Sums};
use super::vector::BAND;
use crate::layout::blocks::BlockLayout;
use crate::layout::matrix::LANES;
use crate::layout::packed::{PLANES, STRIP};
use crate::layout::rounded::{Run, in_runs};

const INPUTS: usize = 512;

/// Channels 0 and 1 have the largest and the smallest codes, to go with rows that have the largest sums.
fn blocks(scheme: Scheme, channel: usize) -> impl Iterator<Item = Block> {
    let codes = 0..=u8::MAX >> (8 - scheme.codes.bits());
    let level = |&code: &u8| scheme.codes.levels().map_or(i16::from(code), |levels| levels[usize::from(code)].into());
    let extremes = [codes.clone().max_by_key(level).unwrap(), codes.clone().min_by_key(level).unwrap()];
    (0..INPUTS / scheme.block).map(move |index| {
        let scrambled = |at: usize| (((channel * 16 + index) * 256 + at + 7).pow(2) % 65_521) as u8;
        let number = |number: Number, at: usize| {
            let value = f32::from(scrambled(at)) / 99.0 - 1.0;
            match number {
                Number::F32 => value.to_bits(),
                Number::F16 => f16::from_f32(value).to_bits().into(),
                Number::Bf16 => value.to_bits() >> 16,
                Number::E4M3 => u32::from(scrambled(at) & 0xbf),
                Number::E8M0 => u32::from(124 + scrambled(at) % 4),
                Number::I8 => scrambled(at).into(),
            }
        };
        let zero = match scheme.zero {
            Zero::Symmetric => 0,
            Zero::Point => (scrambled(1) & codes.end()).into(),
            Zero::Offset => number(Number::F16, 1) as u16,
        };
        Block {
            scheme,
            scale: number(scheme.scale, 0),
            zero,
            factors: from_fn(|at| scheme.factors.map_or(0, |factors| number(factors.number, 2 + at) as u8)),
            codes: from_fn(|at| extremes.get(channel).copied().unwrap_or(scrambled(at) & codes.end())),
        }
    })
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

fn matmul(kernels: Kernels, scheme: Scheme, rows: usize) -> Vec<[f32; STRIP]> {
    let mut panels = [(); PLANES].map(|()| vec![0; BlockLayout(scheme).panel_bytes(INPUTS)]);
    for at in 0..STRIP {
        for (index, block) in blocks(scheme, at).enumerate() {
            BlockLayout(scheme).pack(&block, index, at % LANES, INPUTS, &mut panels[at / LANES]);
        }
    }
    let mut sums = vec![Sums([0.0; STRIP]); rows];
    let panels = panels.each_ref().map(Vec::as_slice);
    kernels.quant_matmul(&mut QuantMatmul { x: &rounded_rows(rows), scheme, panels, sums: &mut sums });
    sums.into_iter().map(|sums| sums.0).collect()
}

fn schemes_and_paths() -> impl Iterator<Item = (Scheme, Kernels)> {
    let grouped = GROUPED.map(|storage| storage.store("", RUN, &[1.0; 8 * RUN]).format.scheme().unwrap());
    let schemes = Quant::ALL.map(Quant::scheme).into_iter().chain(grouped);
    schemes.flat_map(|scheme| Kernels::available().into_iter().map(move |path| (scheme, path)))
}

#[test]
fn every_scheme_gives_the_product_of_its_values_with_the_rounded_rows() {
    const ROWS: usize = 4;
    for (scheme, kernels) in schemes_and_paths() {
        let x = rounded_rows(ROWS);
        let sums = matmul(kernels, scheme, ROWS);
        for (row, channel) in (0..ROWS).flat_map(|row| (0..STRIP).map(move |channel| (row, channel))) {
            let inputs = x[row..].iter().step_by(ROWS).flat_map(|x| x.codes.map(|code| f32::from(code) * x.scale));
            let weights = blocks(scheme, channel).flat_map(|block| block.values());
            let terms: Vec<f64> = inputs.zip(weights).map(|(x, weight)| f64::from(x) * f64::from(weight)).collect();
            let wanted = terms.iter().sum::<f64>();
            let size = terms.iter().map(|term| term.abs()).sum::<f64>();
            let got = f64::from(sums[row][channel]);
            assert!((got - wanted).abs() <= 1e-6 * size, "{scheme:?} {kernels:?} {row} {channel}: {got}, not {wanted}");
        }
    }
}

/// A matrix unit takes the first, and vectors the second.
#[test]
fn whole_bands_have_the_bits_of_any_other_number_of_rows() {
    for (scheme, kernels) in schemes_and_paths() {
        let [bands, more] = [2 * BAND, 2 * BAND + 1].map(|rows| matmul(kernels, scheme, rows));
        for (row, (a, b)) in bands.iter().zip(more).enumerate() {
            assert_eq!(a.map(f32::to_bits), b.map(f32::to_bits), "{scheme:?} {kernels:?} {row}");
        }
    }
}
