//! The layout of weights on the device, which weights.wgsl reads.
//!
//! A matrix is cut into tiles of 8 output channels, and its inputs into runs of 32. Within a tile, whatever a channel
//! has at some index lies next to the same of the other 7, so neighbouring threads read neighbouring bytes.
//!
//! | Part of a tile | For each | Holds |
//! |---|---|---|
//! | Quads, of 16 bytes | Run | Its floats, its 8-bit codes, or the low four bits of its codes |
//! | Side words | Low-bit block | Its scale and its zero point or offset; its factors; the top bits of 5- and 6-bit codes |

use std::ops::Range;

use tokmill_program::quant::{Block, Codes, Number, RUN, Scheme, Zero};
use tokmill_program::{Format, Weight};

use crate::kernels::Constants;

pub const LANES: usize = 8;
pub const QUAD: usize = 16;

/// How the tiles of some matrix are laid out.
#[derive(Clone, Copy, PartialEq)]
pub struct Layout {
    pub runs: usize,
    values: Values,
    /// Whether its runs have the inputs in an order of their own.
    pub is_reordered: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Values {
    F32,
    F16,
    Bf16,
    Codes(Scheme),
}

impl Layout {
    pub fn of(weight: &Weight) -> Self {
        let values = match &weight.format {
            Format::F32 => Values::F32,
            Format::F16 => Values::F16,
            Format::Bf16 => Values::Bf16,
            format => Values::Codes(format.scheme().expect("a program with FP8 weights is refused")),
        };
        Self { runs: weight.cols.div_ceil(RUN), values, is_reordered: weight.format.order().is_some() }
    }

    fn scheme(&self) -> Option<Scheme> {
        if let Values::Codes(scheme) = self.values { Some(scheme) } else { None }
    }

    pub fn is_quantised(&self) -> bool {
        self.scheme().is_some()
    }

    /// Codes of 2 and 3 bits take 4.
    fn bits(&self) -> usize {
        match self.values {
            Values::F32 => 32,
            Values::F16 | Values::Bf16 => 16,
            Values::Codes(scheme) => scheme.codes.bits().max(4),
        }
    }

    fn quads(&self) -> usize {
        self.bits() / 4
    }

    fn top_bits(&self) -> usize {
        self.bits() % 4
    }

    fn block_runs(&self) -> usize {
        self.scheme().map_or(1, Scheme::block_runs)
    }

    /// The side words of a block before its factors, before its top bits, and in all.
    fn side_words(&self) -> [usize; 3] {
        let Some(scheme) = self.scheme() else { return [0; 3] };
        let header = (scheme.scale.bytes().max(2) + scheme.zero.bytes()).div_ceil(4);
        let factors = (scheme.block_runs() * scheme.run_factors()).div_ceil(4);
        [header, header + factors, header + factors + scheme.block_runs() * self.top_bits()]
    }

    pub fn tile_bytes(&self) -> usize {
        LANES * (self.runs * self.quads() * QUAD + self.runs.div_ceil(self.block_runs()) * self.side_words()[2] * 4)
    }

    pub fn tile_quads(&self) -> usize {
        self.tile_bytes() / QUAD
    }

    /// weights.wgsl says what they mean. Those of a scheme are all 0 for floats.
    pub fn constants(&self) -> Constants {
        let [factors_at, tops_at, side_words] = self.side_words();
        let of_scheme = |constant: fn(Scheme) -> usize| self.scheme().map_or(0, constant);
        let levels = self.scheme().and_then(|scheme| scheme.codes.levels());
        let levels = bytemuck::cast::<_, [u32; 4]>(levels.unwrap_or_default()).map(|word| word as usize);
        let scale = self.scheme().map(|scheme| scheme.scale);
        vec![
            ("LANES", LANES),
            ("RUN", RUN),
            ("BITS", self.bits()),
            ("IS_F16", (self.values == Values::F16 || scale == Some(Number::F16)).into()),
            ("QUADS", self.quads()),
            ("BLOCK_RUNS", self.block_runs()),
            ("SIDE_WORDS", side_words),
            ("FACTORS_AT", factors_at),
            ("TOPS_AT", tops_at),
            ("TOP_BITS", self.top_bits()),
            ("SCALE_BITS", of_scheme(|scheme| 8 * scheme.scale.bytes().max(2))),
            ("ZERO", of_scheme(middle_code)),
            ("ZERO_BYTES", of_scheme(|scheme| scheme.zero.bytes())),
            ("PARTS", of_scheme(Scheme::run_parts)),
            ("FACTORS", of_scheme(Scheme::part_factors)),
            ("IS_FP8", of_scheme(|scheme| scheme.factors.is_some_and(|it| it.number == Number::E4M3).into())),
            ("PER_UNIT", of_scheme(|scheme| scheme.codes.levels().map_or(0, |_| scheme.codes.unit().recip() as usize))),
            ("LEVELS_0", levels[0]),
            ("LEVELS_1", levels[1]),
            ("LEVELS_2", levels[2]),
            ("LEVELS_3", levels[3]),
            ("IS_REORDERED", self.is_reordered.into()),
        ]
    }

    /// Puts rows in the lanes of a tile of zeros.
    pub fn pack(&self, weight: &Weight, rows: Range<usize>, tile: &mut [u8]) {
        let (quads, side) = tile.split_at_mut(LANES * self.runs * self.quads() * QUAD);
        let quads = quads.as_chunks_mut::<QUAD>().0;
        if self.is_quantised() {
            let side = side.as_chunks_mut().0;
            weight
                .unpack(rows.clone(), |row, index, block| self.pack_block(block, index, row - rows.start, quads, side));
        } else {
            rows.enumerate().for_each(|(lane, row)| pack_floats(weight.row_bytes(row), lane, quads));
        }
    }

    fn pack_block(&self, block: &Block, index: usize, lane: usize, quads: &mut [[u8; QUAD]], side: &mut [[u8; 4]]) {
        let scheme = block.scheme;
        let codes = &block.codes[..scheme.block];
        let low_bits = self.bits() - self.top_bits();
        let quads = quads[index * self.block_runs() * self.quads() * LANES + lane..].iter_mut().step_by(LANES);
        for (codes, to) in codes.chunks(8 * QUAD / low_bits).zip(quads) {
            let words = codes.chunks(32 / low_bits).map(|codes| fields(codes, 0, low_bits));
            words.zip(to.as_chunks_mut().0).for_each(|(word, to)| *to = word);
        }

        let [factors_at, tops_at, side_words] = self.side_words();
        let zero = u32::from(block.zero);
        let header = match scheme.scale {
            Number::F32 => [block.scale, zero],
            // As a bf16.
            Number::E8M0 => [block.scale << 7 | zero << 16, 0],
            _ => [block.scale | zero << 16, 0],
        };
        let header = header.into_iter().take(factors_at).map(u32::to_le_bytes);
        let factors = block.factors.as_chunks().0[..tops_at - factors_at].iter().copied();
        let tops = 32usize.checked_div(self.top_bits()).into_iter().flat_map(|count| codes.chunks(count));
        let words = header.chain(factors).chain(tops.map(|codes| fields(codes, 4, self.top_bits())));
        let side = side[index * side_words * LANES + lane..].iter_mut().step_by(LANES);
        words.zip(side).for_each(|(word, to)| *to = word);
    }
}

/// The integer code that stands for 0 in every block, or else 0.
fn middle_code(scheme: Scheme) -> usize {
    match (scheme.codes, scheme.zero) {
        (Codes::Int(bits), Zero::Symmetric) => 1 << (bits - 1),
        _ => 0,
    }
}

fn pack_floats(bytes: &[u8], lane: usize, quads: &mut [[u8; QUAD]]) {
    let mut quads = quads[lane..].iter_mut().step_by(LANES);
    let (whole, rest) = bytes.as_chunks();
    whole.iter().zip(&mut quads).for_each(|(from, to)| *to = *from);
    quads.take(1).for_each(|to| to[..rest.len()].copy_from_slice(rest));
}

/// A word of the `bits` bits from `from` up of each code, the first lowest.
fn fields(codes: &[u8], from: usize, bits: usize) -> [u8; 4] {
    codes.iter().rfold(0, |word, &code| word << bits | u32::from(code >> from) & ((1 << bits) - 1)).to_le_bytes()
}
