//! Writes bf16 weights as lossless slabs, in the layout that `kernels/lossless.cuh` gives.

use std::array;
use std::borrow::Cow;
use std::ops::Range;

use half::bf16;
use tokmill_program::{Format, Weight};

use crate::abi::{LISTED_ESCAPES, LOSSLESS_NOTES_AT, LOSSLESS_STEPS_AT, Ptr, SLAB_INPUTS, WIDE_SLAB};
use crate::lower::{Operands, PLANE_CHANNELS, Placement, SLAB_CHANNELS, SlabFormat, slab_row};

const FORMAT: SlabFormat = SlabFormat::Lossless;
const INPUTS: usize = SLAB_INPUTS as usize;
const STEPS: usize = LOSSLESS_STEPS_AT as usize / 4;
const NOTES: usize = LOSSLESS_NOTES_AT as usize / 4;
/// Four bits of each weight of a slab.
const WIDE_WORDS: usize = SLAB_CHANNELS * INPUTS / 8;

const SIGN: u16 = 0x8000;
/// The bits of a bf16 that a code lacks.
const UPPER_EXPONENT: u16 = 0x7800;
const LEAST_NORMAL: u16 = 0x80;
const EXPONENT_BIAS: u16 = 127;

/// The bits of one row of a slab.
type Row = [u16; INPUTS];

/// The slabs whose escapes were too many to list.
#[derive(Default)]
pub struct WideSlabs {
    pub bits: Vec<u32>,
    /// The first word of each.
    starts: Vec<usize>,
}

impl WideSlabs {
    /// Tells each of them where on the device its bits lie.
    pub fn link(&self, words: &mut [u32], bits: Ptr<u32>) {
        for (index, start) in self.starts.iter().enumerate() {
            let address = bits.at(index * WIDE_WORDS).0;
            words[start + NOTES + 2..][..2].copy_from_slice(&[address as u32, (address >> 32) as u32]);
        }
    }
}

/// Writes over zeros the slabs of some whole planes of channels, of the matrix that has these parts.
pub fn pack(parts: &[(Weight, Placement)], channels: Range<usize>, words: &mut [u32]) -> WideSlabs {
    let inputs = parts[0].0.cols;
    let mut wide = WideSlabs::default();
    for first in channels.clone().step_by(PLANE_CHANNELS) {
        for (group, rows) in plane_rows(parts, first).chunks(SLAB_CHANNELS).enumerate() {
            for input in (0..inputs).step_by(INPUTS) {
                let start = FORMAT.first_word(first - channels.start + group * SLAB_CHANNELS, input, inputs);
                let (slab, row) = (&mut words[start..][..FORMAT.bytes() / 4], |index: usize| cut(&rows[index], input));
                if !put_narrow(slab, row) {
                    wide.bits.extend(put_wide(slab, row));
                    wide.starts.push(start);
                }
            }
        }
    }
    wide
}

/// The rows of the plane from channel `first` on, as the bytes of bf16, in the order of their slabs. Padding is empty.
fn plane_rows(parts: &[(Weight, Placement)], first: usize) -> [Cow<'_, [u8]>; PLANE_CHANNELS] {
    let mut rows = array::from_fn(|_| Cow::default());
    for (weight, placement) in parts {
        for row in placement.rows(first..first + PLANE_CHANNELS, weight.rows) {
            let channel = placement.channel(row, Operands::Packed(FORMAT).turn()) - first;
            rows[channel - channel % SLAB_CHANNELS + slab_row(channel)] = match weight.format {
                Format::Bf16 => weight.row_bytes(row).into(),
                _ => weight.row(row).into_iter().flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
            };
        }
    }
    rows
}

fn cut(bytes: &[u8], first_input: usize) -> Row {
    let mut row = [0; INPUTS];
    let values = bytes.as_chunks().0.get(first_input..).unwrap_or_default();
    row.iter_mut().zip(values).for_each(|(bits, bytes)| *bits = u16::from_le_bytes(*bytes));
    row
}

/// The code that gives this weight when it is multiplied by 2 to the `shift`, if there is one.
fn code(weight: u16, shift: u16) -> Option<u16> {
    let (size, exponent) = (weight & !SIGN, (weight & !SIGN) >> 7);
    let code = if exponent > shift {
        size - (shift << 7)
    } else {
        // A subnormal code drops the significand's last bits.
        let significand = if exponent > 0 { (size % LEAST_NORMAL) | LEAST_NORMAL } else { size };
        let dropped = (shift + 1 - exponent.max(1)).min(15);
        (significand.trailing_zeros() >= dropped.into()).then_some(significand >> dropped)?
    };
    (code & UPPER_EXPONENT == 0).then_some(weight & SIGN | code)
}

/// Returns whether its escapes were few enough.
fn put_narrow(slab: &mut [u32], row: impl Fn(usize) -> Row) -> bool {
    let mut escapes = 0;
    for index in 0..SLAB_CHANNELS {
        let weights = row(index);
        // Sizes fit i16, which every x86 processor compares in vectors.
        let sizes = weights.iter().map(|weight| (weight & !SIGN) as i16);
        let (least, most) = sizes.fold((i16::MAX, 0), |(least, most), size| (least.min(size), most.max(size)));
        let shift = (most as u16 >> 7).saturating_sub(15).min(EXPONENT_BIAS);
        let mut codes = weights;
        if least as u16 >> 7 > shift && most as u16 >> 7 <= shift + 15 {
            codes.iter_mut().for_each(|code| *code -= shift << 7);
        } else {
            for (input, weight) in weights.into_iter().enumerate() {
                let found = code(weight, shift);
                codes[input] = found.unwrap_or(0);
                if found.is_none() {
                    if escapes == LISTED_ESCAPES as usize {
                        return false;
                    }
                    escapes += 1;
                    let (lane, register) = (index % 8 * 4 + input / 2 % 4, input / 8 * 2 + index / 8);
                    slab[NOTES] |= 1 << (input / 32);
                    slab[NOTES + escapes] =
                        (lane << 22 | register << 17 | (input % 2) << 16) as u32 | u32::from(weight);
                }
            }
        }
        put_row(slab, index, &codes, shift);
    }
    true
}

/// Returns the bits that the slab lacks.
fn put_wide(slab: &mut [u32], row: impl Fn(usize) -> Row) -> [u32; WIDE_WORDS] {
    slab.fill(0);
    slab[NOTES] = WIDE_SLAB | (WIDE_SLAB - 1);
    let mut wide = [0; WIDE_WORDS];
    for index in 0..SLAB_CHANNELS {
        let weights = row(index);
        put_row(slab, index, &weights.map(|weight| weight & !UPPER_EXPONENT), 0);
        let lacking = weights.map(|weight| weight & UPPER_EXPONENT);
        for run in 0..4 {
            for q in 0..4 {
                let [a, b, c, d] = pairs(&lacking, run, q);
                let word = a | b.rotate_right(4) | c.rotate_right(8) | d.rotate_right(12);
                wide[(32 * run + index % 8 * 4 + q) * 2 + index / 8] = word;
            }
        }
    }
    wide
}

/// Those of a run that lane `4g + q` has.
fn pairs(row: &Row, run: usize, q: usize) -> [u32; 4] {
    [0, 8, 16, 24].map(|at| 32 * run + at + 2 * q).map(|at| u32::from(row[at]) | u32::from(row[at + 1]) << 16)
}

fn put_row(slab: &mut [u32], index: usize, codes: &Row, shift: u16) {
    const LOW: u32 = 0x00ff_00ff;
    let (g, half) = (index % 8, index / 8);
    let mut words = [[0; 16]; 3];
    for run in 0..4 {
        for q in 0..4 {
            let [a, b, c, d] = pairs(codes, run, q);
            let high = |first: u32, second: u32| first >> 8 & LOW | second & !LOW;
            words[0][4 * q + run] = a & LOW | (b & LOW) << 8;
            words[1][4 * q + run] = c & LOW | (d & LOW) << 8;
            words[2][4 * q + run] = high(a, b) | high(c, d).rotate_right(4);
        }
    }
    for (section, words) in [2 * half, 2 * half + 1, 4 + half].into_iter().zip(&words) {
        slab[128 * section + 16 * g..][..16].copy_from_slice(words);
    }
    slab[STEPS + g / 2] |= u32::from(EXPONENT_BIAS + shift) << (g % 2 * 16 + 8 * half);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_weight_has_a_code_just_if_some_code_times_its_step_gives_it() {
        for shift in [0, 1, 7, 8, 105, 127] {
            let mut codes = vec![None; 1 << 16];
            for code in (0..=u16::MAX).filter(|code| code & UPPER_EXPONENT == 0) {
                let weight = bf16::from_f64(bf16::from_bits(code).to_f64() * 2f64.powi(shift.into()));
                codes[usize::from(weight.to_bits())] = Some(code);
            }
            assert!((0..=u16::MAX).map(|weight| code(weight, shift)).eq(codes), "with a shift of {shift}");
        }
    }

    #[test]
    fn a_slab_is_wide_only_with_more_escapes_than_it_can_list() {
        let wide_slabs = |tiny: usize| {
            let values = (0..PLANE_CHANNELS * INPUTS).map(|at| if at < tiny { 1.1e-9 } else { (at % 7) as f32 });
            let weight = Weight::from_values("w", [PLANE_CHANNELS, INPUTS], values);
            let mut words = vec![0; FORMAT.bytes()];
            pack(&[(weight, Placement::From(0))], 0..PLANE_CHANNELS, &mut words).starts
        };
        assert_eq!([0, 3, 4].map(wide_slabs), [vec![], vec![], vec![0]]);
    }
}
