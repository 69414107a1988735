//! Weight matrices, rearranged at load into the order in which the kernel reads them.
//!
//! A matrix is cut into *panels* of 16 output channels, which hold [floats](super::segments) or
//! [quantised blocks](super::blocks). Four neighbouring panels make a *strip*, which is computed together. They lie in four
//! separate *planes*, each of which runs on from strip to strip, because a core reads four long streams faster than one.

use std::ops::Range;

use tokmill_program::quant::{Block, RUN};
use tokmill_program::{Format, Weight};

use super::blocks::BlockLayout;
use super::matrix::LANES;
use super::segments::Segments;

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
    /// In the memory that holds all of a program's matrices.
    pub offset: usize,
}

#[derive(Clone, Copy)]
pub enum Panel {
    Floats(Segments),
    Blocks(BlockLayout),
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

    /// The matrix's part of that memory.
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + PLANES * self.plane_bytes()
    }

    /// Where in that part each panel of a strip starts.
    pub fn panels(&self, strip: usize) -> [usize; PLANES] {
        std::array::from_fn(|plane| plane * self.plane_bytes() + strip * self.panel_bytes())
    }

    /// Fills in one output channel of a panel.
    pub fn pack(&self, weight: &Weight, channel: usize, panel: &mut [u8]) {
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

    /// Reads an output channel's weights back. That is a row of a table, so a table that is also a head is held once.
    pub fn read_row(&self, memory: &[u8], channel: usize, out: &mut [f32]) {
        assert!(channel < self.outputs, "a table of {} rows has no row {channel}", self.outputs);
        let start = self.offset + self.panels(channel / STRIP)[channel % STRIP / LANES];
        let panel = &memory[start..][..self.panel_bytes()];
        match self.panel {
            Panel::Floats(segments) => segments.unpack(panel, channel % LANES, out),
            Panel::Blocks(layout) => layout.unpack(panel, channel % LANES, out),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokmill_program::{BlockScales, Quant};

    use super::*;
    use crate::layout::element::Element;

    const ROWS: usize = 83;
    const COLS: usize = 1280;

    /// No byte has bit 6, so every number is finite in every format.
    fn weight(format: Format) -> Weight {
        let bytes = (0..ROWS * format.bytes(COLS)).map(|at| (at * at % 65_521) as u8 & 0xbf).collect::<Vec<_>>();
        Weight::new("table", [ROWS, COLS], format, Arc::new(bytes), 0)
    }

    #[test]
    fn rows_come_back_exactly_in_every_format() {
        let scales = BlockScales::new([32, 128], (1..=30).map(|block| block as f32 / 7.0).collect());
        let floats = [
            (Format::F32, Element::F32),
            (Format::F16, Element::F16),
            (Format::Bf16, Element::Bf16),
            (Format::Bf16, Element::Bf16Pair),
            (Format::Fp8(scales), Element::Fp8),
        ];
        let floats = floats.map(|(format, element)| {
            let weight = weight(format);
            (Panel::Floats(Segments::new(&weight, element)), weight)
        });
        let blocks = Quant::ALL.map(|quant| (Panel::Blocks(BlockLayout(quant)), weight(Format::Blocks(quant))));
        for (panel, weight) in floats.into_iter().chain(blocks) {
            let packed = Packed { panel, outputs: ROWS, inputs: COLS, offset: 64 };
            let mut memory = vec![0; packed.range().end];
            for row in 0..ROWS {
                let start = packed.offset + packed.panels(row / STRIP)[row % STRIP / LANES];
                packed.pack(&weight, row, &mut memory[start..]);
            }
            let mut values = vec![0.0; COLS];
            for row in 0..ROWS {
                packed.read_row(&memory, row, &mut values);
                assert!(values == weight.row(row), "row {row} in {:?}", weight.format);
            }
        }
    }
}
