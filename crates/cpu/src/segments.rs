//! A panel of float weights, as [`crate::multiply`] reads it. It is cut into *segments* of input channels, and an FP8
//! segment starts with its 16 scales.

use std::ops::Range;

use tokmill_program::{Format, Weight};

use crate::element::{Element, FP8_GAIN, Quantizer};
use crate::multiply::SCALES_BYTES;
use crate::simd::LANES;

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
    /// A wider format becomes FP8 with one scale for each output channel.
    pub fn new(weight: &Weight, element: Element) -> Self {
        let inputs = if element == Element::Bf16Pair { weight.cols / 2 } else { weight.cols };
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
        self.element == Element::Fp8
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
        let (mut quantized, mut scales) = (Vec::new(), Vec::new());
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
        }
        let (size, lane) = (self.element.size(), channel % LANES);
        for (segment, scale) in scales.iter().enumerate() {
            panel[self.values_at(segment) - SCALES_BYTES + lane * 4..][..4].copy_from_slice(&scale.to_ne_bytes());
        }
        let lane = if self.element == Element::Bf16 { lane % 8 * 2 + lane / 8 } else { lane };
        for (segment, inputs) in self.iter().enumerate() {
            let (from, to) = (&codes[inputs.start * size..inputs.end * size], &mut panel[self.values_at(segment)..]);
            match size {
                1 => fill_lane::<1>(from, to, lane),
                2 => fill_lane::<2>(from, to, lane),
                _ => fill_lane::<4>(from, to, lane),
            }
        }
    }
}

fn fill_lane<const SIZE: usize>(values: &[u8], panel: &mut [u8], lane: usize) {
    let vectors = panel.as_chunks_mut::<SIZE>().0.as_chunks_mut::<LANES>().0;
    vectors.iter_mut().zip(values.as_chunks().0).for_each(|(vector, value)| vector[lane] = *value);
}
