//! Weight matrices, rearranged at load into the order in which the kernel reads them.
//!
//! A matrix is cut into *strips* of 64 output channels, a strip into *segments* of input channels, and a segment into
//! four panels (see [`crate::multiply`]). An FP8 strip ends with 64 scales for each segment. All matrices share one
//! allocation in program order, so a decode step reads it from front to back.

use std::ops::Range;

use anyhow::Result;
use memmap2::MmapMut;
use tokmill_program::{Format, Weight};

use crate::element::{Element, FP8_GAIN, Quantizer};
use crate::memory::reserve;
use crate::pool::Pool;
use crate::simd::LANES;

pub const STRIP: usize = 4 * LANES;

/// Input channels in a segment. Longer writes sums back less often; shorter keeps a tile's rows in the nearest cache.
const SEGMENT: usize = 512;

/// Where and how one matrix is stored.
#[derive(Clone, Copy)]
pub struct Packed {
    pub element: Element,
    pub outputs: usize,
    pub inputs: usize,
    segment: usize,
    offset: usize,
}

impl Packed {
    pub fn strips(&self) -> usize {
        self.outputs.div_ceil(STRIP)
    }

    /// The input channels of each segment.
    pub fn segments(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.inputs).step_by(self.segment).map(|start| start..self.inputs.min(start + self.segment))
    }

    /// Where in a strip the values for an input channel start, if it is the first of a segment.
    pub fn values_at(&self, input: usize) -> usize {
        input * STRIP * self.element.size()
    }

    /// Where in a strip a segment's scales start.
    pub fn scales_at(&self, segment: usize) -> usize {
        self.values_at(self.inputs) + if self.element == Element::Fp8 { segment * STRIP * 4 } else { 0 }
    }

    fn strip_bytes(&self) -> usize {
        self.scales_at(self.inputs.div_ceil(self.segment))
    }

    pub fn strip<'a>(&self, memory: &'a [u8], strip: usize) -> &'a [u8] {
        &memory[self.offset + strip * self.strip_bytes()..][..self.strip_bytes()]
    }

    /// Fills in one output channel of a strip.
    fn pack(&self, weight: &Weight, channel: usize, strip: &mut [u8]) {
        let stride = weight.cols * weight.format.size();
        let mut codes = &weight.bytes()[channel * stride..][..stride];
        let (mut quantized, mut scales) = (Vec::new(), Vec::new());
        if let Format::Fp8(blocks) = &weight.format {
            let of_channel = &blocks.values[channel / blocks.rows * weight.cols.div_ceil(blocks.cols)..];
            let gain =
                if codes.iter().fold(false, |nan, code| nan | (code & 0x7f == 0x7f)) { f32::NAN } else { FP8_GAIN };
            scales.extend(self.segments().map(|inputs| of_channel[inputs.start / blocks.cols] * gain));
        } else if self.element == Element::Fp8 {
            let values = weight.row(channel);
            let quantizer = Quantizer::new(&values, Element::Fp8);
            quantized.extend(values.iter().map(|&value| quantizer.code(value) as u8));
            codes = &quantized;
            scales.extend(self.segments().map(|_| quantizer.scale));
        }
        for (segment, scale) in scales.iter().enumerate() {
            strip[self.scales_at(segment) + channel % STRIP * 4..][..4].copy_from_slice(&scale.to_ne_bytes());
        }
        let (size, panel, lane) = (self.element.size(), channel % STRIP / LANES, channel % LANES);
        let lane = if self.element == Element::Bf16 { lane % 8 * 2 + lane / 8 } else { lane };
        for inputs in self.segments() {
            let from = &codes[inputs.start * size..inputs.end * size];
            let to = &mut strip[self.values_at(inputs.start) + panel * LANES * from.len()..];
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

/// The matrices of a program: first given their places, then loaded together.
#[derive(Default)]
pub struct Weights {
    matrices: Vec<(Weight, Packed)>,
    pub bytes: usize,
}

impl Weights {
    /// With `quantize`, a wider format becomes FP8 with one scale for each output channel.
    pub fn place(&mut self, weight: &Weight, quantize: bool) -> Packed {
        let (element, segment) = match &weight.format {
            Format::Fp8(blocks) if blocks.cols < weight.cols => (Element::Fp8, blocks.cols),
            Format::Fp8(_) => (Element::Fp8, SEGMENT),
            _ if quantize => (Element::Fp8, SEGMENT),
            Format::F32 => (Element::F32, SEGMENT),
            Format::F16 => (Element::F16, SEGMENT),
            Format::Bf16 => (Element::Bf16, SEGMENT),
        };
        let packed = Packed { element, outputs: weight.rows, inputs: weight.cols, segment, offset: self.bytes };
        self.bytes += packed.strips() * packed.strip_bytes();
        self.matrices.push((weight.clone(), packed));
        packed
    }

    pub fn load(self, pool: &mut Pool) -> Result<MmapMut> {
        let mut memory = reserve(self.bytes, "the weights")?;
        for (weight, packed) in &self.matrices {
            let strips = &mut memory[packed.offset..][..packed.strips() * packed.strip_bytes()];
            pool.chunks(strips, packed.strip_bytes(), |index, strip| {
                (index * STRIP..packed.outputs).take(STRIP).for_each(|channel| packed.pack(weight, channel, strip));
            });
        }
        Ok(memory)
    }
}
