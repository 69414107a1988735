//! Weight matrices, rearranged at load into the order in which the kernel reads them.
//!
//! A matrix is cut into panels of 16 output channels (see [`crate::multiply`]), and a panel into *segments* of input
//! channels. An FP8 segment starts with its 16 scales. Four neighbouring panels make a *strip*, which is computed
//! together. They lie in four separate *planes*, each of which runs on from strip to strip, because a core reads four
//! long streams faster than one.

use std::ops::Range;

use anyhow::Result;
use memmap2::MmapMut;
use tokmill_program::{Format, Weight};

use crate::element::{Element, FP8_GAIN, Quantizer};
use crate::memory::reserve;
use crate::multiply::SCALES_BYTES;
use crate::pool::Pool;
use crate::simd::LANES;

pub const PLANES: usize = 4;
pub const STRIP: usize = PLANES * LANES;

/// Planes start this far past a multiple of 4 KiB from each other, so that they use different sets of the cache.
const PLANE_SKEW: usize = 1024 + 64;

/// The most input channels in a segment. Longer writes sums back less often; shorter keeps a tile's rows in the
/// nearest cache.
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

    pub fn is_scaled(&self) -> bool {
        self.element == Element::Fp8
    }

    /// Where in a panel a segment's values start.
    pub fn values_at(&self, segment: usize) -> usize {
        segment * self.segment * LANES * self.element.size() + self.scales_bytes(segment + 1)
    }

    fn scales_bytes(&self, segments: usize) -> usize {
        if self.is_scaled() { segments * SCALES_BYTES } else { 0 }
    }

    fn panel_bytes(&self) -> usize {
        self.inputs * LANES * self.element.size() + self.scales_bytes(self.inputs.div_ceil(self.segment))
    }

    fn plane_bytes(&self) -> usize {
        (self.strips() * self.panel_bytes()).next_multiple_of(4096) + PLANE_SKEW
    }

    /// The matrix's part of the memory that [`Weights::load`] returns.
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + PLANES * self.plane_bytes()
    }

    /// Where in that part each panel of a strip starts.
    pub fn panels(&self, strip: usize) -> [usize; PLANES] {
        std::array::from_fn(|plane| plane * self.plane_bytes() + strip * self.panel_bytes())
    }

    /// Fills in one output channel of a panel.
    fn pack(&self, weight: &Weight, channel: usize, panel: &mut [u8]) {
        let mut codes = weight.row_bytes(channel);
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
        } else if let Format::Blocks(_) = weight.format {
            quantized.extend(weight.row(channel).iter().flat_map(|value| value.to_ne_bytes()));
            codes = &quantized;
        }
        let (size, lane) = (self.element.size(), channel % LANES);
        for (segment, scale) in scales.iter().enumerate() {
            panel[self.values_at(segment) - SCALES_BYTES + lane * 4..][..4].copy_from_slice(&scale.to_ne_bytes());
        }
        let lane = if self.element == Element::Bf16 { lane % 8 * 2 + lane / 8 } else { lane };
        for (segment, inputs) in self.segments().enumerate() {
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

/// The matrices of a program: first given their places, then loaded together.
#[derive(Default)]
pub struct Weights {
    matrices: Vec<(Weight, Packed)>,
    pub bytes: usize,
}

impl Weights {
    /// With `quantize`, a wider format becomes FP8 with one scale for each output channel.
    pub fn place(&mut self, weight: &Weight, quantize: bool) -> Packed {
        let element = match weight.format {
            Format::Fp8(_) => Element::Fp8,
            _ if quantize => Element::Fp8,
            Format::F32 | Format::Blocks(_) => Element::F32,
            Format::F16 => Element::F16,
            Format::Bf16 => Element::Bf16,
        };
        let segment = match &weight.format {
            Format::Fp8(blocks) if blocks.cols < weight.cols => blocks.cols,
            // Even lengths, since each segment prefetches as much as it reads.
            _ => weight.cols.div_ceil(weight.cols.div_ceil(SEGMENT)).next_multiple_of(LANES),
        };
        let packed = Packed { element, outputs: weight.rows, inputs: weight.cols, segment, offset: self.bytes };
        self.bytes = packed.range().end;
        self.matrices.push((weight.clone(), packed));
        packed
    }

    pub fn load(self, pool: &mut Pool) -> Result<MmapMut> {
        let mut memory = reserve(self.bytes, "the weights")?;
        for (weight, packed) in &self.matrices {
            for (plane, bytes) in memory[packed.range()].chunks_mut(packed.plane_bytes()).enumerate() {
                pool.chunks(
                    &mut bytes[..packed.strips() * packed.panel_bytes()],
                    packed.panel_bytes(),
                    |strip, panel| {
                        let channels = (strip * STRIP + plane * LANES..packed.outputs).take(LANES);
                        channels.for_each(|channel| packed.pack(weight, channel, panel));
                    },
                );
            }
            weight.evict();
        }
        Ok(memory)
    }
}
