//! Writes low-bit weights as slabs, in the layout that `lower/low_bit.rs` gives.

use std::ops::Range;

use tokmill_program::quant::{Block, Codes, RUN, Zero};
use tokmill_program::{FP8_MAX, Format, Quant, Weight, f32_to_fp8};

use crate::abi::{SLAB_INPUTS, STRIPE_CHANNELS};
use crate::lower::{LowBitFormat, Operands, PLANE_CHANNELS, Placement, SLAB_CHANNELS, Sections, SlabFormat, slab_row};

const INPUTS: usize = SLAB_INPUTS as usize;
const SLAB_RUNS: usize = INPUTS / RUN;
const STRIPE: usize = STRIPE_CHANNELS as usize;

/// Writes over zeros the slabs of some whole planes of channels, of the matrix that has these parts.
pub fn pack(format: LowBitFormat, parts: &[(Weight, Placement)], channels: Range<usize>, words: &mut [u32]) {
    let (inputs, slabs) = (parts[0].0.cols, SlabFormat::LowBit(format));
    let stripe_words = slabs.first_word(STRIPE, 0, inputs);
    let packer = Packer::new(format, inputs);
    // A plane at a time, so that what is read and written stays in the processor's cache.
    for first in channels.clone().step_by(PLANE_CHANNELS) {
        for (weight, placement) in parts {
            each_block(
                format,
                weight,
                placement.rows(first..first + PLANE_CHANNELS, weight.rows),
                |row, index, block| {
                    let channel = placement.channel(row, Operands::Packed(slabs).turn()) - channels.start;
                    let stripe = &mut words[channel / STRIPE * stripe_words..][..stripe_words];
                    packer.put_block(stripe, channel % STRIPE, index, block);
                },
            );
        }
    }
}

/// As [`Weight::unpack`], in this format: a weight that is not stored in it is rounded to it.
fn each_block(format: LowBitFormat, weight: &Weight, rows: Range<usize>, mut visit: impl FnMut(usize, usize, &Block)) {
    let is_stored = LowBitFormat::of(weight) == Some(format);
    if is_stored && !format.is_fp8 {
        return weight.unpack(rows, visit);
    }
    let mut block = Block::empty(format.scheme);
    for row in rows {
        match &weight.format {
            Format::Fp8(scales) if is_stored => {
                let of_row = &scales.values[row / scales.rows * weight.cols.div_ceil(scales.cols)..];
                for (index, codes) in weight.row_bytes(row).chunks(INPUTS).enumerate() {
                    block.scale = of_row[index * INPUTS / scales.cols].to_bits();
                    block.codes[..codes.len()].copy_from_slice(codes);
                    visit(row, index, &block);
                }
            }
            _ if format.is_fp8 => {
                for (index, values) in weight.row(row).chunks(INPUTS).enumerate() {
                    let largest = values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest));
                    // Rounded up to bf16, in which the kernels apply it.
                    block.scale = (f32::from_bits(largest) / FP8_MAX).max(1e-20).to_bits().next_multiple_of(1 << 16);
                    let inverse = f32::from_bits(block.scale).recip();
                    block.codes.iter_mut().zip(values).for_each(|(code, value)| *code = f32_to_fp8(value * inverse));
                    visit(row, index, &block);
                }
            }
            _ => {
                for (index, values) in weight.row(row).chunks(RUN).enumerate() {
                    visit(row, index, &Quant::nearest_q8(values));
                }
            }
        }
    }
}

struct Packer {
    format: LowBitFormat,
    sections: Sections,
    fields: [usize; 2],
    inputs: usize,
    /// If the codes have a codebook: each entry's index, by its digits.
    indices: Vec<u16>,
}

/// One run of one row in a slab.
struct Place<'a> {
    slab: &'a mut [u32],
    /// Its row is `g + 8 * half`.
    g: usize,
    half: usize,
    run: usize,
}

impl Packer {
    fn new(format: LowBitFormat, inputs: usize) -> Self {
        let mut indices = Vec::new();
        if let Some(entries) = format.scheme.codes.codebook() {
            indices.resize(1 << 12, 0);
            (0..).zip(entries).for_each(|(index, &digits)| indices[usize::from(digits)] = index);
        }
        Self { format, sections: format.sections(), fields: format.fields(), inputs, indices }
    }

    /// Adds a row's block to its stripe.
    fn put_block(&self, stripe: &mut [u32], channel: usize, index: usize, block: &Block) {
        let scheme = self.format.scheme;
        let slab_words = self.sections.end / 4;
        let row = slab_row(channel);
        for (within, codes) in block.codes[..scheme.block].as_chunks::<RUN>().0.iter().enumerate() {
            let run = index * scheme.block_runs() + within;
            let first = (run / SLAB_RUNS * (STRIPE / SLAB_CHANNELS) + channel / SLAB_CHANNELS) * slab_words;
            let Some(slab) = stripe.get_mut(first..first + slab_words) else { break };
            let mut place = Place { slab, g: row % 8, half: row / 8, run: run % SLAB_RUNS };
            let mut codes = *codes;
            if (run + 1) * RUN > self.inputs {
                codes[self.inputs.saturating_sub(run * RUN)..].fill(self.zero_code(block));
            }
            self.put_factors(
                &mut place,
                &block.factors[within * scheme.run_factors()..][..scheme.run_factors()],
                &mut codes,
            );
            self.put_codes(&mut place, &codes);
            if within % SLAB_RUNS == 0 {
                let g = if self.format.has_tensor_scale() { 0 } else { place.g };
                let at = (place.run / scheme.block_runs() * 8 + g) * 2 + place.half;
                place.put(8 * (self.sections.scales + at * scheme.scale.bytes()), block.scale);
                place.put(8 * (self.sections.zeros + at * scheme.zero.bytes()), block.zero.into());
            }
        }
    }

    /// What pads a row's last block. Schemes that have no code for zero have only whole blocks.
    fn zero_code(&self, block: &Block) -> u8 {
        match (block.scheme.codes, block.scheme.zero) {
            (_, Zero::Point) => block.zero as u8,
            (Codes::Int(bits), _) if !self.format.is_fp8 => 1 << (bits - 1),
            _ => 0,
        }
    }

    fn put_codes(&self, place: &mut Place, codes: &[u8; RUN]) {
        let pairs = std::array::from_fn(|at| u32::from(codes[2 * at]) | u32::from(codes[2 * at + 1]) << 16);
        if self.format.scheme.codes == Codes::Fp4 {
            return place.put_fp4(&pairs);
        }
        if self.indices.is_empty() {
            let [low, high] = self.fields;
            place.put_field(low, 0, &pairs, 0);
            place.put_field(high, low, &pairs, low);
            return;
        }
        place.put_field(1, 0, &pairs, 3);
        for (at, four) in codes.as_chunks::<4>().0.iter().enumerate() {
            let digits = four.iter().rfold(0, |digits, code| digits << 3 | usize::from(code & 7));
            let index = u32::from(self.indices[digits]);
            let (lanes, first_bit) = (2 * place.g + at % 2, 8 * self.sections.indices);
            let word = (place.run * 16 + lanes) * 2 + place.half;
            place.put(first_bit + 32 * word + 8 * (at / 2), index & 0xff);
            let after_bytes = first_bit + 8 * SLAB_CHANNELS * INPUTS / 4;
            place.put(after_bytes + 16 * (2 * lanes + place.half) + 4 * place.run + at / 2, index >> 8);
        }
    }

    fn put_factors(&self, place: &mut Place, own: &[u8], codes: &mut [u8; RUN]) {
        let Some(factors) = self.format.scheme.factors else { return };
        let stored = |byte: u8| byte.wrapping_sub(factors.least as u8) / factors.spacing;
        if self.format.has_factors_in_signs() {
            for (bit, eight) in codes.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                eight[7] ^= (stored(own[0]) >> bit & 1) << 3;
            }
            return;
        }
        let lane_bit =
            8 * self.sections.factors + (4 * place.g + place.run) * (self.sections.scales - self.sections.factors) / 4;
        for (index, byte) in own.iter().enumerate() {
            let bit = lane_bit + (place.half * own.len() + index) * usize::from(factors.bits);
            place.put(bit, stored(*byte).into());
        }
    }
}

impl Place<'_> {
    /// Sets bits from this one of the slab on. If the value is zero, they need not exist.
    fn put(&mut self, bit: usize, value: u32) {
        let wide = u64::from(value) << (bit % 32);
        if wide as u32 != 0 {
            self.slab[bit / 32] |= wide as u32;
        }
        if wide >> 32 != 0 {
            self.slab[bit / 32 + 1] |= (wide >> 32) as u32;
        }
    }

    /// The inverse of `codes` in `low_bit.cuh`.
    fn put_fp4(&mut self, pairs: &[u32; RUN / 2]) {
        for q in 0..4 {
            let in_bf16 = |pair: u32| (pair & 0x0008_0008) << 12 | (pair & 0x0007_0007) << 6;
            let [a, b, c, d] = [0, 1, 2, 3].map(|at| in_bf16(pairs[4 * at + q]));
            let word = a | b.rotate_left(4) | c >> 6 | (d & 0x80c0_80c0) >> 2 | (d & 0x0100_0100) << 6;
            self.slab[(self.run * 32 + 4 * self.g + q) * 2 + self.half] = word;
        }
    }

    /// Stores `bits` of each code from its bit `from` on, in the field that starts at a lane's word `first`.
    fn put_field(&mut self, bits: usize, first: usize, pairs: &[u32; RUN / 2], from: usize) {
        match bits {
            0 => {}
            1 => self.put_bits::<1>(first, pairs, from),
            2 => self.put_bits::<2>(first, pairs, from),
            4 => self.put_bits::<4>(first, pairs, from),
            8 => self.put_bits::<8>(first, pairs, from),
            _ => unreachable!("no scheme has a field of {bits} bits"),
        }
    }

    fn put_bits<const BITS: usize>(&mut self, first: usize, pairs: &[u32; RUN / 2], from: usize) {
        let mask = ((1 << BITS) - 1) * 0x0001_0001;
        // A word holds all of a lane's four pairs of this run, or half of them.
        let per_word = 4.min(16 / BITS);
        for (part, pairs) in pairs.chunks_exact(4 * per_word).enumerate() {
            let bit = (4 * self.run + part * per_word) * BITS;
            let lanes = &mut self.slab[((first + bit / 16) * 32 + 4 * self.g) * 2..][..8];
            for q in 0..4 {
                let word = (0..per_word).fold(0, |word, at| word | (pairs[4 * at + q] >> from & mask) << (at * BITS));
                lanes[2 * q + self.half] |= word << (bit % 16);
            }
        }
    }
}
