//! A panel of float weights, as the float matmul reads it. It is cut into *segments* of input channels, and one in
//! FP8 or in integers starts with its 16 scales.

use std::ops::Range;

use bytemuck::pod_read_unaligned;
use half::bf16;
use tokmill_program::{Format, Weight, fp8_to_f32};

use super::element::{Element, FP8_GAIN, Quantizer, SCALES_BYTES, f16_to_f32};
use super::matrix::LANES;
use super::rounded::in_integers;

/// The most input channels in a segment. Longer writes sums back less often; shorter keeps a tile's rows in the
/// nearest cache.
const SEGMENT: usize = 512;

#[derive(Clone, Copy)]
pub struct Segments {
    pub element: Element,
    pub inputs: usize,
    len: usize,
}

impl Segments {
    /// A wider format becomes FP8 or integers with one scale for each output channel.
    pub fn new(weight: &Weight, element: Element) -> Self {
        let inputs = weight.cols / if matches!(element, Element::Bf16Pair | Element::IntegerPair) { 2 } else { 1 };
        let len = match &weight.format {
            Format::Fp8(blocks) if blocks.cols < weight.cols => blocks.cols,
            // Even lengths, since each segment prefetches as much as it reads.
            _ => inputs.div_ceil(inputs.div_ceil(SEGMENT)).next_multiple_of(LANES),
        };
        Self { element, inputs, len }
    }

    /// The input channels of each.
    pub fn iter(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.inputs).step_by(self.len).map(|start| start..self.inputs.min(start + self.len))
    }

    pub fn is_scaled(&self) -> bool {
        matches!(self.element, Element::Fp8 | Element::IntegerPair)
    }

    /// Where in a panel a segment's values start.
    pub fn values_at(&self, segment: usize) -> usize {
        segment * self.len * LANES * self.element.size() + self.scales_bytes(segment + 1)
    }

    fn scales_bytes(&self, segments: usize) -> usize {
        if self.is_scaled() { segments * SCALES_BYTES } else { 0 }
    }

    pub fn panel_bytes(&self) -> usize {
        self.inputs * LANES * self.element.size() + self.scales_bytes(self.inputs.div_ceil(self.len))
    }

    /// Fills in one output channel of a panel.
    pub fn pack(&self, weight: &Weight, channel: usize, panel: &mut [u8]) {
        let mut codes = weight.row_bytes(channel);
        let mut quantized = Vec::new();
        let mut integers = Vec::new();
        let mut scales = Vec::new();
        if let Format::Fp8(blocks) = &weight.format {
            let of_channel = &blocks.values[channel / blocks.rows * weight.cols.div_ceil(blocks.cols)..];
            let gain =
                if codes.iter().fold(false, |nan, code| nan | (code & 0x7f == 0x7f)) { f32::NAN } else { FP8_GAIN };
            scales.extend(self.iter().map(|inputs| of_channel[inputs.start / blocks.cols] * gain));
        } else if self.element == Element::Fp8 {
            let values = weight.row(channel);
            let quantizer = Quantizer::new(&values, Element::Fp8);
            quantized.extend(values.iter().map(|&value| quantizer.code(value) as u8));
            codes = &quantized;
            scales.extend(self.iter().map(|_| quantizer.scale));
        } else if self.element == Element::IntegerPair {
            integers.resize(weight.cols, 0);
            let scale = in_integers(&weight.row(channel), &mut integers);
            codes = bytemuck::cast_slice(&integers);
            scales.extend(self.iter().map(|_| scale));
        }
        let size = self.element.size();
        let lane = channel % LANES;
        for (segment, scale) in scales.iter().enumerate() {
            panel[self.values_at(segment) - SCALES_BYTES + lane * 4..][..4].copy_from_slice(&scale.to_ne_bytes());
        }
        let lane = self.stored_lane(lane);
        for (segment, inputs) in self.iter().enumerate() {
            let from = &codes[inputs.start * size..inputs.end * size];
            let to = &mut panel[self.values_at(segment)..];
            match size {
                1 => fill_lane::<1>(from, to, lane),
                2 => fill_lane::<2>(from, to, lane),
                _ => fill_lane::<4>(from, to, lane),
            }
        }
    }

    /// Reads one output channel back: the reverse of `pack`.
    pub fn unpack(&self, panel: &[u8], lane: usize, out: &mut [f32]) {
        let size = self.element.size();
        for (segment, inputs) in self.iter().enumerate() {
            let (before, values) = panel.split_at(self.values_at(segment));
            let codes = values[self.stored_lane(lane) * size..].chunks(LANES * size).map(|vector| &vector[..size]);
            let scale: f32 = match self.is_scaled() {
                true => pod_read_unaligned(&before[before.len() - SCALES_BYTES + lane * 4..][..4]),
                false => 1.0,
            };
            for (input, code) in inputs.zip(codes) {
                match self.element {
                    Element::F32 => out[input] = pod_read_unaligned(code),
                    Element::F16 => out[input] = f16_to_f32(pod_read_unaligned(code)),
                    Element::Bf16 => out[input] = pod_read_unaligned::<bf16>(code).to_f32(),
                    Element::Bf16Pair => {
                        let pair = pod_read_unaligned::<[bf16; 2]>(code).map(bf16::to_f32);
                        out[2 * input..][..2].copy_from_slice(&pair);
                    }
                    Element::IntegerPair => {
                        let pair = pod_read_unaligned::<[i16; 2]>(code).map(|code| f32::from(code) * scale);
                        out[2 * input..][..2].copy_from_slice(&pair);
                    }
                    Element::Fp8 => out[input] = fp8_to_f32(code[0]) / FP8_GAIN * scale,
                }
            }
        }
    }

    /// Bf16 lanes are stored in the order 0, 8, 1, 9, ..., which a kernel undoes with a shift and a mask.
    fn stored_lane(&self, lane: usize) -> usize {
        if self.element == Element::Bf16 { lane % 8 * 2 + lane / 8 } else { lane }
    }
}

fn fill_lane<const SIZE: usize>(values: &[u8], panel: &mut [u8], lane: usize) {
    let vectors = panel.as_chunks_mut::<SIZE>().0.as_chunks_mut::<LANES>().0;
    for (vector, value) in vectors.iter_mut().zip(values.as_chunks().0) {
        vector[lane] = *value;
    }
}
