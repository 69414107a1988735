//! Weight matrices, rearranged at load into the order in which the kernel reads them.
//!
//! A matrix is cut into *panels* of 16 output channels, which hold [floats](crate::segments) or
//! [quantised blocks](crate::blocks). Four neighbouring panels make a *strip*, which is computed together. They lie in four
//! separate *planes*, each of which runs on from strip to strip, because a core reads four long streams faster than one.

use std::ops::Range;

use anyhow::Result;
use memmap2::MmapMut;
use tokmill_program::quant::{Block, RUN};
use tokmill_program::{Format, Quant, Weight};
use tokmill_runtime::Precision;

use crate::blocks::Layout;
use crate::element::Element;
use crate::memory::reserve;
use crate::pool::Pool;
use crate::segments::Segments;
use crate::simd::{Kernels, LANES};

pub const PLANES: usize = 4;
pub const STRIP: usize = PLANES * LANES;

/// Planes start this far past a multiple of 4 KiB from each other, so that they use different sets of the cache.
const PLANE_SKEW: usize = 1024 + 64;

/// Where and how one matrix is stored.
#[derive(Clone, Copy)]
pub struct Packed {
    pub panel: Panel,
    pub outputs: usize,
    pub inputs: usize,
    offset: usize,
}

#[derive(Clone, Copy)]
pub enum Panel {
    Floats(Segments),
    Blocks(Layout),
}

impl Packed {
    pub fn strips(&self) -> usize {
        self.outputs.div_ceil(STRIP)
    }

    pub fn panel_bytes(&self) -> usize {
        match self.panel {
            Panel::Floats(segments) => segments.panel_bytes(),
            Panel::Blocks(layout) => layout.panel_bytes(self.inputs),
        }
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
        match (self.panel, &weight.format) {
            (Panel::Floats(segments), _) => segments.pack(weight, channel, panel),
            (Panel::Blocks(layout), Format::Blocks(quant)) => {
                let blocks = weight.row_bytes(channel).chunks(quant.block().1);
                layout.pack(blocks.map(|bytes| quant.unpack(bytes)), channel % LANES, panel);
            }
            (Panel::Blocks(layout), _) => {
                layout.pack(weight.row(channel).chunks(RUN).map(Block::nearest_q8), channel % LANES, panel);
            }
        }
    }
}

/// The matrices of a program: first given their places, then loaded together.
pub struct Weights {
    kernels: Kernels,
    matrices: Vec<(Weight, Packed)>,
    pub bytes: usize,
}

impl Weights {
    pub fn new(kernels: Kernels) -> Self {
        Self { kernels, matrices: Vec::new(), bytes: 0 }
    }

    /// A weight that is stored quantised stays as it is, whatever the `precision`.
    pub fn place(&mut self, weight: &Weight, precision: Precision) -> Packed {
        let floats = |element| Panel::Floats(Segments::new(weight, element));
        let paired = if self.kernels.has_tiles() { RUN } else { 2 };
        let panel = match (&weight.format, precision) {
            (Format::Blocks(quant), _) => Panel::Blocks(Layout(*quant)),
            (Format::Fp8(_), _) | (_, Precision::Fp8) => floats(Element::Fp8),
            (_, Precision::Int8) => Panel::Blocks(Layout(Quant::Q8_0)),
            (Format::F32, _) => floats(Element::F32),
            (Format::F16, _) => floats(Element::F16),
            (Format::Bf16, _) if self.kernels.has_pairs() && weight.cols.is_multiple_of(paired) => {
                floats(Element::Bf16Pair)
            }
            (Format::Bf16, _) => floats(Element::Bf16),
        };
        let packed = Packed { panel, outputs: weight.rows, inputs: weight.cols, offset: self.bytes };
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
