//! Weight matrices, rearranged at load into the order in which the kernel reads them.
//!
//! A matrix is cut into *panels* of 16 output channels, which hold [floats](super::segments) or
//! [quantised blocks](super::blocks). Four neighbouring panels make a *strip*, which is computed together. They lie in four
//! separate *planes*, each of which runs on from strip to strip, because a core reads four long streams faster than one.
//! If the panels have the input channels in an order of their own, the list of those follows the planes.

use std::ops::Range;

use tokmill_program::quant::{RUN, restore_order};
use tokmill_program::{Quant, Weight};

use super::blocks::{BlockLayout, VECTOR_BYTES};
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
    pub is_reordered: bool,
    /// In the memory that holds all of a program's matrices.
    pub offset: usize,
}

#[derive(Clone, Copy)]
pub enum Panel {
    Floats(Segments),
    Blocks(BlockLayout),
}

impl Packed {
    pub fn new(weight: &Weight, panel: Panel, offset: usize) -> Self {
        Self { panel, outputs: weight.rows, inputs: weight.cols, is_reordered: weight.format.order().is_some(), offset }
    }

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
        self.offset..self.offset + self.order_range().end.next_multiple_of(VECTOR_BYTES)
    }

    /// Where in that part its [order](tokmill_program::Format::order) is. Empty if it has none.
    fn order_range(&self) -> Range<usize> {
        let start = PLANES * self.plane_bytes();
        start..start + if self.is_reordered { self.inputs * size_of::<u32>() } else { 0 }
    }

    pub fn order<'a>(&self, memory: &'a [u8]) -> Option<&'a [u32]> {
        self.is_reordered.then(|| bytemuck::cast_slice(&memory[self.offset..][self.order_range()]))
    }

    /// Where in that part each panel of a strip starts.
    pub fn panels(&self, strip: usize) -> [usize; PLANES] {
        std::array::from_fn(|plane| plane * self.plane_bytes() + strip * self.panel_bytes())
    }

    /// Fills in the panel that starts at this output channel.
    pub fn pack(&self, weight: &Weight, first: usize, panel: &mut [u8]) {
        let channels = first..self.outputs.min(first + LANES);
        match self.panel {
            Panel::Floats(segments) => channels.for_each(|channel| segments.pack(weight, channel, panel)),
            Panel::Blocks(layout) if weight.format.scheme().is_some() => weight
                .unpack(channels, |channel, index, block| {
                    layout.pack(block, index, channel % LANES, self.inputs, panel)
                }),
            Panel::Blocks(layout) => {
                for channel in channels {
                    for (index, values) in weight.row(channel).chunks(RUN).enumerate() {
                        layout.pack(&Quant::nearest_q8(values), index, channel % LANES, self.inputs, panel);
                    }
                }
            }
        }
    }

    /// `matrix` is its part of the memory.
    pub fn pack_order(&self, weight: &Weight, matrix: &mut [u8]) {
        matrix[self.order_range()].copy_from_slice(bytemuck::cast_slice(weight.format.order().unwrap_or_default()));
    }

    /// Reads an output channel's weights back. That is a row of a table, so a table that is also a head is held once.
    pub fn read_row(&self, memory: &[u8], channel: usize, out: &mut [f32]) {
        assert!(channel < self.outputs, "a table of {} rows has no row {channel}", self.outputs);
        let start = self.offset + self.panels(channel / STRIP)[channel % STRIP / LANES];
        let panel = &memory[start..][..self.panel_bytes()];
        match self.panel {
            Panel::Floats(segments) => segments.unpack(panel, channel % LANES, out),
            Panel::Blocks(layout) => layout.unpack(panel, channel % LANES, &mut out[..self.inputs]),
        }
        if let Some(order) = self.order(memory) {
            restore_order(out, order);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokmill_conformance::weights::GROUPED;
    use tokmill_program::{BlockScales, Format};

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
        let blocks = Quant::ALL.map(|quant| weight(Format::Blocks(quant)));
        // Their last blocks and runs are partial.
        let grouped = GROUPED.map(|storage| storage.store("table", 336, &[1.0; 88 * 336]));
        let low_bit = blocks.into_iter().chain(grouped);
        let low_bit = low_bit.map(|weight| (Panel::Blocks(BlockLayout(weight.format.scheme().unwrap())), weight));
        for (panel, weight) in floats.into_iter().chain(low_bit) {
            let packed = Packed::new(&weight, panel, 64);
            let mut words = vec![0u32; packed.range().end / 4];
            let memory: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
            for row in (0..weight.rows).step_by(LANES) {
                let start = packed.offset + packed.panels(row / STRIP)[row % STRIP / LANES];
                packed.pack(&weight, row, &mut memory[start..]);
            }
            packed.pack_order(&weight, &mut memory[packed.range()]);
            let mut values = vec![0.0; weight.cols];
            for row in 0..weight.rows {
                packed.read_row(memory, row, &mut values);
                assert!(values == weight.row(row), "row {row} in {:?}", weight.format);
            }
        }
    }
}
