//! The layout of weights on the device, which weights.wgsl reads.
//!
//! A matrix is cut into tiles of 8 output channels, and its inputs into runs of 32. Within a tile, whatever a channel
//! has at some index lies next to the same of the other 7, so neighbouring threads read neighbouring bytes.
//!
//! | Part of a tile | For each | Holds |
//! |---|---|---|
//! | Quads, of 16 bytes | Run | Its floats, its 8-bit codes, or the low four bits of its codes |
//! | Side words | Quantised block | Its scales; its factors, if it has several runs; the top bits of 5- and 6-bit codes |

use std::ops::Range;

use anyhow::{Result, ensure};
use tokmill_program::quant::RUN;
use tokmill_program::{Format, Weight};

use super::buffer::{ALIGN, padded};
use crate::kernels::Constants;

pub const LANES: usize = 8;
const QUAD: usize = 16;

/// How the tiles of some matrix are laid out.
#[derive(Clone, Copy, PartialEq)]
pub struct Layout {
    pub runs: usize,
    bits: usize,
    is_f16: bool,
    /// The code that stands for zero, or 0 if a block subtracts an offset instead.
    zero: usize,
    block_runs: usize,
}

impl Layout {
    fn of(weight: &Weight) -> Self {
        let runs = weight.cols.div_ceil(RUN);
        let is_f16 = weight.format == Format::F16;
        let (bits, zero, block_runs) = match weight.format {
            Format::Blocks(quant) => (quant.bits(), quant.zero().unwrap_or(0).into(), quant.block().0 / RUN),
            _ => (8 * weight.format.bytes(1), 0, 1),
        };
        Self { runs, bits, is_f16, zero, block_runs }
    }

    pub fn is_quantised(&self) -> bool {
        self.bits <= 8
    }

    fn quads(&self) -> usize {
        self.bits / 4
    }

    fn top_bits(&self) -> usize {
        self.bits % 4
    }

    fn side_words(&self) -> usize {
        if self.is_quantised() { 1 + self.block_runs / 2 + self.block_runs * self.top_bits() } else { 0 }
    }

    pub fn tile_bytes(&self) -> usize {
        LANES * (self.runs * self.quads() * QUAD + self.runs / self.block_runs * self.side_words() * 4)
    }

    pub fn tile_quads(&self) -> usize {
        self.tile_bytes() / QUAD
    }

    pub fn constants(&self) -> Constants {
        vec![
            ("LANES", LANES),
            ("RUN", RUN),
            ("BITS", self.bits),
            ("IS_F16", self.is_f16.into()),
            ("ZERO", self.zero),
            ("BLOCK_RUNS", self.block_runs),
            ("QUADS", self.quads()),
            ("TOP_BITS", self.top_bits()),
            ("SIDE_WORDS", self.side_words()),
        ]
    }

    /// Puts a row in its lane of a tile of zeros.
    fn pack(&self, weight: &Weight, row: usize, lane: usize, tile: &mut [u8]) {
        let (quads, side) = tile.split_at_mut(LANES * self.runs * self.quads() * QUAD);
        let mut quads = quads.as_chunks_mut::<QUAD>().0[lane..].iter_mut().step_by(LANES);
        let Format::Blocks(quant) = weight.format else {
            let (whole, rest) = weight.row_bytes(row).as_chunks();
            whole.iter().zip(&mut quads).for_each(|(from, to)| *to = *from);
            return quads.take(1).for_each(|to| to[..rest.len()].copy_from_slice(rest));
        };
        let mut side = side.as_chunks_mut::<4>().0[lane..].iter_mut().step_by(LANES);
        for block in weight.row_bytes(row).chunks(quant.block().1).map(|bytes| quant.unpack(bytes)) {
            let codes = &block.codes[..quant.block().0];
            let low_bits = self.bits - self.top_bits();
            for (codes, to) in codes.chunks(8 * QUAD / low_bits).zip(&mut quads) {
                let words = codes.chunks(32 / low_bits).map(|codes| fields(codes, 0, low_bits));
                words.zip(to.as_chunks_mut().0).for_each(|(word, to)| *to = word);
            }
            let scales = bytemuck::cast(block.scales.map(|scale| scale.to_bits()));
            let factors =
                block.factors.as_chunks::<2>().0[..self.block_runs / 2].iter().map(|&two| bytemuck::cast(two));
            let tops = 32usize.checked_div(self.top_bits()).into_iter().flat_map(|count| codes.chunks(count));
            let words = [scales].into_iter().chain(factors).chain(tops.map(|codes| fields(codes, 4, self.top_bits())));
            words.zip(&mut side).for_each(|(word, to)| *to = word);
        }
    }
}

/// A word of the `bits` bits from `from` up of each code, the first lowest.
fn fields(codes: &[u8], from: usize, bits: usize) -> [u8; 4] {
    codes.iter().rfold(0, |word, &code| word << bits | u32::from(code >> from) & ((1 << bits) - 1)).to_le_bytes()
}

/// Some channels of a stack of matrices, for each expert in turn. It fits in one binding.
pub struct Piece {
    pub layout: Layout,
    pub channels: Range<usize>,
    /// For each expert, the whole stack. A dense layer has one expert.
    experts: Vec<Vec<Weight>>,
}

/// Where each matrix of a stack starts among the channels, and then where the stack ends.
pub fn starts(stack: &[Weight]) -> Vec<usize> {
    (0..=stack.len()).map(|count| stack[..count].iter().map(|weight| padded(weight.rows)).sum()).collect()
}

impl Piece {
    /// The fewest pieces, of which none mixes layouts or has more than `most_bytes`.
    pub fn cut(experts: &[Vec<Weight>], most_bytes: usize) -> Result<Vec<Self>> {
        let stack = &experts[0];
        for (weight, first) in experts.iter().flat_map(|own| own.iter().zip(stack)) {
            let is_alike = (weight.rows, Layout::of(weight)) == (first.rows, Layout::of(first));
            ensure!(
                is_alike,
                "the wgpu platform needs experts of one shape and type, but has {weight:?} and {first:?}"
            );
        }
        let mut pieces = Vec::new();
        let mut start = 0;
        for alike in stack.chunk_by(|a, b| Layout::of(a) == Layout::of(b)) {
            let layout = Layout::of(&alike[0]);
            let end = start + starts(alike)[alike.len()];
            let most = most_bytes / (experts.len() * layout.tile_bytes() * ALIGN / LANES) * ALIGN;
            ensure!(most > 0, "{ALIGN} rows of {:?} do not fit in the {most_bytes} bytes of a binding", alike[0]);
            let piece = |first| Self { layout, channels: first..end.min(first + most), experts: experts.into() };
            pieces.extend((start..end).step_by(most).map(piece));
            start = end;
        }
        Ok(pieces)
    }

    /// Of each expert.
    pub fn tiles(&self) -> usize {
        self.channels.len() / LANES
    }

    pub fn bytes(&self) -> usize {
        self.experts.len() * self.tiles() * self.layout.tile_bytes()
    }

    /// Fills a tile of zeros.
    pub fn pack(&self, index: usize, tile: &mut [u8]) {
        let stack = &self.experts[index / self.tiles()];
        let channel = self.channels.start + index % self.tiles() * LANES;
        let (weight, start) =
            stack.iter().zip(starts(stack)).rfind(|(_, start)| *start <= channel).expect("one is at 0");
        for (lane, row) in (channel - start..weight.rows).take(LANES).enumerate() {
            self.layout.pack(weight, row, lane, tile);
        }
    }

    /// Lets go of the checkpoint's pages.
    pub fn evict(&self) {
        self.experts.iter().flatten().for_each(Weight::evict);
    }
}
