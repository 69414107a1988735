//! A panel of block-quantised weights: 16 output channels, whose codes keep their bits and lie in the order of use.
//!
//! A block starts with its 16 scales in f16, or two such sets. Then come its runs of 32 input channels, each with
//!
//! - in the formats that have them, its two factors, as 16 bytes each;
//! - its codes, as vectors in which each output channel has 4 bytes. Unpacked, they are 8 vectors, for 4 input channels
//!   each. Packed, a stored vector holds the low nibbles of two, and further ones hold the higher bits of all.

use half::f16;
use tokmill_program::Quant;
use tokmill_program::quant::{Block, RUN};

use super::matrix::LANES;

pub const VECTOR_BYTES: usize = 4 * LANES;
/// The vectors of a run's unpacked codes.
pub const QUADS: usize = RUN / 4;

#[derive(Clone, Copy, PartialEq)]
pub struct BlockLayout(pub Quant);

/// Some bits of a code: they are bits `from..` of a byte in a stored vector, and bits `to..` of the code.
pub struct Field {
    pub vector: usize,
    pub from: u32,
    pub to: u32,
    pub bits: u32,
}

impl BlockLayout {
    #[inline(always)]
    const fn block_runs(self) -> usize {
        self.0.block().0 / RUN
    }

    #[inline(always)]
    pub const fn factors_bytes(self) -> usize {
        if self.block_runs() > 1 { 2 * LANES } else { 0 }
    }

    #[inline(always)]
    const fn scales_bytes(self) -> usize {
        self.0.scales_at().len() * 2 * LANES
    }

    #[inline(always)]
    pub const fn run_bytes(self) -> usize {
        self.factors_bytes() + self.0.bits() * VECTOR_BYTES
    }

    /// Where in a panel the scales of a run's block start, and where the run does.
    #[inline(always)]
    pub const fn places(self, run: usize) -> (usize, usize) {
        let block = run / self.block_runs() * (self.scales_bytes() + self.block_runs() * self.run_bytes());
        (block, block + self.scales_bytes() + run % self.block_runs() * self.run_bytes())
    }

    #[inline(always)]
    pub const fn panel_bytes(self, inputs: usize) -> usize {
        self.places(inputs.div_ceil(RUN)).0
    }

    /// The low and the high bits of the codes in an unpacked vector. The second may have none.
    #[inline(always)]
    pub const fn fields(self, quad: usize) -> [Field; 2] {
        let low = if self.0.bits() == 8 { 8 } else { 4 };
        let high = self.0.bits() - low;
        [
            Field { vector: quad * low / 8, from: (quad * low % 8) as u32, to: 0, bits: low as u32 },
            Field { vector: 4 + quad * high / 8, from: (quad * high % 8) as u32, to: 4, bits: high as u32 },
        ]
    }

    /// Fills in one output channel of a panel of zeros.
    #[inline(always)]
    pub fn pack(self, blocks: impl Iterator<Item = Block>, lane: usize, panel: &mut [u8]) {
        for (index, block) in blocks.enumerate() {
            let (scales_at, _) = self.places(index * self.block_runs());
            for (set, scale) in block.scales.iter().take(self.0.scales_at().len()).enumerate() {
                panel[scales_at + 2 * (set * LANES + lane)..][..2].copy_from_slice(&scale.to_ne_bytes());
            }
            for (run, codes) in block.codes.as_chunks::<RUN>().0.iter().take(self.block_runs()).enumerate() {
                let stored = &mut panel[self.places(index * self.block_runs() + run).1..][..self.run_bytes()];
                let (factors, vectors) = stored.split_at_mut(self.factors_bytes());
                for (set, factor) in factors.chunks_mut(LANES).zip(block.factors[run]) {
                    set[lane] = factor as u8;
                }
                let mut words = [0; QUADS];
                for (quad, codes) in codes.as_chunks().0.iter().enumerate() {
                    for field in self.fields(quad) {
                        words[field.vector] |= (u32::from_ne_bytes(*codes) >> field.to & field.mask()) << field.from;
                    }
                }
                for (vector, word) in vectors.as_chunks_mut::<VECTOR_BYTES>().0.iter_mut().zip(words) {
                    vector[4 * lane..][..4].copy_from_slice(&word.to_ne_bytes());
                }
            }
        }
    }

    /// Reads one output channel back: the reverse of `pack`.
    pub fn unpack(self, panel: &[u8], lane: usize, out: &mut [f32]) {
        for (index, out) in out.chunks_mut(self.0.block().0).enumerate() {
            let mut block = Block { quant: self.0, scales: [f16::ZERO; 2], factors: Default::default(), codes: [0; _] };
            let (scales_at, _) = self.places(index * self.block_runs());
            for (set, scale) in block.scales.iter_mut().take(self.0.scales_at().len()).enumerate() {
                *scale = bytemuck::pod_read_unaligned(&panel[scales_at + 2 * (set * LANES + lane)..][..2]);
            }
            for (run, codes) in block.codes.as_chunks_mut::<RUN>().0.iter_mut().take(self.block_runs()).enumerate() {
                let stored = &panel[self.places(index * self.block_runs() + run).1..][..self.run_bytes()];
                let (factors, vectors) = stored.split_at(self.factors_bytes());
                for (factor, set) in block.factors[run].iter_mut().zip(factors.chunks(LANES)) {
                    *factor = set[lane] as i8;
                }
                for (quad, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
                    let mut word = 0;
                    for field in self.fields(quad) {
                        let at = field.vector * VECTOR_BYTES + 4 * lane;
                        if field.bits > 0 {
                            let stored: u32 = bytemuck::pod_read_unaligned(&vectors[at..at + 4]);
                            word |= (stored >> field.from & field.mask()) << field.to;
                        }
                    }
                    *codes = word.to_ne_bytes();
                }
            }
            for (out, value) in out.iter_mut().zip(block.values()) {
                *out = value;
            }
        }
    }
}

impl Field {
    /// Its width, at the bottom of each of four bytes.
    #[inline(always)]
    pub const fn mask(&self) -> u32 {
        ((1 << self.bits) - 1) * 0x0101_0101
    }
}
