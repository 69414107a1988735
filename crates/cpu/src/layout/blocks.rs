//! A panel of low-bit weights: 16 output channels, whose codes keep their bits and lie in the order of use.
//!
//! A block starts with its 16 scales, and then its 16 zero points or offsets if the scheme has them. Then come its runs of
//! 32 input channels, each with
//!
//! - its factors, as 16 bytes each;
//! - its codes, as vectors in which each output channel has 4 bytes. Unpacked, they are 8 vectors, for 4 input channels
//!   each. Packed, the first vectors hold the low 2, 4 or 8 bits of all, and further ones hold the higher bits.

use tokmill_program::quant::{Block, RUN, Scheme, Zero};

use super::matrix::LANES;

pub const VECTOR_BYTES: usize = 4 * LANES;
/// The vectors of a run's unpacked codes.
pub const QUADS: usize = RUN / 4;

#[derive(Clone, Copy, PartialEq)]
pub struct BlockLayout(pub Scheme);

/// Some bits of a code: they are bits `from..` of a byte in a stored vector, and bits `to..` of the code.
pub struct Field {
    pub vector: usize,
    pub from: u32,
    pub to: u32,
    pub bits: u32,
}

impl BlockLayout {
    #[inline(always)]
    pub const fn factors_bytes(self) -> usize {
        self.0.run_factors() * LANES
    }

    /// Where in a block its zero points or offsets start.
    #[inline(always)]
    pub const fn zeros_at(self) -> usize {
        self.0.scale.bytes() * LANES
    }

    #[inline(always)]
    pub const fn run_bytes(self) -> usize {
        self.factors_bytes() + self.0.codes.bits() * VECTOR_BYTES
    }

    /// Where in a panel a run's block starts, and where the run does.
    #[inline(always)]
    pub const fn places(self, run: usize) -> (usize, usize) {
        let header = self.zeros_at() + self.0.zero.bytes() * LANES;
        // Where the size of a block is not a constant, a division would be slow.
        let shift = self.0.block_runs().trailing_zeros();
        let block = run >> shift;
        (block * header + (block << shift) * self.run_bytes(), (block + 1) * header + run * self.run_bytes())
    }

    #[inline(always)]
    pub const fn panel_bytes(self, inputs: usize) -> usize {
        self.places(inputs.div_ceil(RUN) - 1).1 + self.run_bytes()
    }

    /// The low and the high bits of the codes in an unpacked vector. The second may have none.
    #[inline(always)]
    pub const fn fields(self, quad: usize) -> [Field; 2] {
        let low = 1 << self.0.codes.bits().ilog2();
        let high = self.0.codes.bits() - low;
        [
            Field { vector: quad * low / 8, from: (quad * low % 8) as u32, to: 0, bits: low as u32 },
            Field { vector: low + quad * high / 8, from: (quad * high % 8) as u32, to: low as u32, bits: high as u32 },
        ]
    }

    /// Fills in one block of one output channel, in a panel of zeros that has this many inputs.
    #[inline(always)]
    pub fn pack(self, block: &Block, index: usize, lane: usize, inputs: usize, panel: &mut [u8]) {
        let first = index * self.0.block_runs();
        let header = &mut panel[self.places(first).0..];
        put(header, lane, self.0.scale.bytes(), block.scale);
        put(&mut header[self.zeros_at()..], lane, self.0.zero.bytes(), block.zero.into());
        let runs = self.0.block_runs().min(inputs.div_ceil(RUN) - first);
        for (run, codes) in block.codes.as_chunks::<RUN>().0.iter().take(runs).enumerate() {
            let stored = &mut panel[self.places(first + run).1..][..self.run_bytes()];
            let (factors, vectors) = stored.split_at_mut(self.factors_bytes());
            for (set, factor) in factors.chunks_mut(LANES).zip(&block.factors[run * self.0.run_factors()..]) {
                set[lane] = *factor;
            }
            let mut words = [0; QUADS];
            for (quad, codes) in codes.as_chunks().0.iter().enumerate() {
                for field in self.fields(quad).into_iter().filter(|field| field.bits > 0) {
                    words[field.vector] |= (u32::from_ne_bytes(*codes) >> field.to & field.mask()) << field.from;
                }
            }
            for (vector, word) in vectors.as_chunks_mut::<VECTOR_BYTES>().0.iter_mut().zip(words) {
                vector[4 * lane..][..4].copy_from_slice(&word.to_ne_bytes());
            }
        }
    }

    /// Reads one output channel back: the reverse of `pack`.
    pub fn unpack(self, panel: &[u8], lane: usize, out: &mut [f32]) {
        for (index, out) in out.chunks_mut(self.0.block).enumerate() {
            let mut block = Block::empty(self.0);
            let first = index * self.0.block_runs();
            let header = &panel[self.places(first).0..];
            block.scale = self.0.scale.read(&header[lane * self.0.scale.bytes()..]);
            let zeros = &header[self.zeros_at()..];
            block.zero = match self.0.zero {
                Zero::Symmetric => 0,
                Zero::Point => zeros[lane].into(),
                Zero::Offset => u16::from_le_bytes(zeros.as_chunks().0[lane]),
            };
            for (run, codes) in block.codes.as_chunks_mut::<RUN>().0[..out.len().div_ceil(RUN)].iter_mut().enumerate() {
                let stored = &panel[self.places(first + run).1..][..self.run_bytes()];
                let (factors, vectors) = stored.split_at(self.factors_bytes());
                for (factor, set) in block.factors[run * self.0.run_factors()..].iter_mut().zip(factors.chunks(LANES)) {
                    *factor = set[lane];
                }
                for (quad, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
                    let mut word = 0;
                    for field in self.fields(quad).into_iter().filter(|field| field.bits > 0) {
                        let stored = u32::from_ne_bytes(vectors.as_chunks().0[field.vector * LANES + lane]);
                        word |= (stored >> field.from & field.mask()) << field.to;
                    }
                    *codes = word.to_ne_bytes();
                }
            }
            block.decode(out);
        }
    }
}

/// Sets one lane of a vector whose numbers have this many bytes.
#[inline(always)]
fn put(vector: &mut [u8], lane: usize, bytes: usize, bits: u32) {
    for at in 0..bytes {
        vector[lane * bytes + at] = (bits >> (8 * at)) as u8;
    }
}

impl Field {
    /// Its width, at the bottom of each of four bytes.
    #[inline(always)]
    pub const fn mask(&self) -> u32 {
        ((1 << self.bits) - 1) * 0x0101_0101
    }
}
