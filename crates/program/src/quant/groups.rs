//! The low-bit layouts of safetensors checkpoints, in which one tensor has the codes and others have their scales.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::block::Block;
use super::scheme::{Scheme, Zero};

/// All of a weight but its codes, which are of 4 or 8 bits. A row has a multiple of 8 of those.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Groups {
    pub scheme: Scheme,
    pub packing: Packing,
    /// For each block of each row in turn, in the scheme's type.
    #[serde(with = "serde_bytes")]
    pub scales: Vec<u8>,
    /// Likewise, if the scheme has zero points. It may not have offsets.
    #[serde(with = "serde_bytes")]
    pub zero_points: Vec<u8>,
    /// For each group of each row in turn, if the scheme has factors.
    #[serde(with = "serde_bytes")]
    pub factors: Vec<u8>,
    /// The columns in the order in which blocks hold them, where those that share a scale are not neighbours.
    pub order: Option<Vec<u32>>,
}

/// Where the code of each row and column lies. Codes fill little-endian words of 32 bits, the first lowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Packing {
    /// Row after row.
    Rows,
    /// A word has neighbouring columns of one row, and the next word has the same of the next row.
    Gptq,
    /// Column after column. A word has 4-bit codes of eight rows, in the order 0, 2, 4, 6, 1, 3, 5, 7.
    Awq,
}

impl Packing {
    /// The code of one row and column of a matrix.
    #[inline(always)]
    pub fn code(self, bytes: &[u8], bits: usize, shape: [usize; 2], row: usize, col: usize) -> u8 {
        let bit = self.first_bit(bits, shape, row, col);
        bytes[bit / 8] >> (bit % 8) & u8::MAX >> (8 - bits)
    }

    #[inline(always)]
    fn first_bit(self, bits: usize, [rows, cols]: [usize; 2], row: usize, col: usize) -> usize {
        match self {
            Self::Rows => (row * cols + col) * bits,
            Self::Gptq => (col * bits / 32 * rows + row) * 32 + col * bits % 32,
            Self::Awq => (col * rows + row / 8 * 8 + row % 8 / 2 + row % 2 * 4) * bits,
        }
    }
}

impl Groups {
    /// One block of a row of the matrix whose codes are `bytes`.
    pub(crate) fn unpack(&self, bytes: &[u8], shape: [usize; 2], row: usize, index: usize) -> Block {
        let scheme = self.scheme;
        let cols = shape[1];
        let first = index * scheme.block;
        let len = scheme.block.min(cols - first);
        let at = row * cols.div_ceil(scheme.block) + index;
        let mut block = Block::empty(scheme);
        block.scale = scheme.scale.read(&self.scales[at * scheme.scale.bytes()..]);
        if scheme.zero == Zero::Point {
            block.zero = self.zero_points[at].into();
        }
        if let Some(factors) = scheme.factors {
            let count = len / factors.group;
            block.factors[..count].copy_from_slice(&self.factors[(row * cols + first) / factors.group..][..count]);
        }
        match scheme.codes.bits() {
            4 => self.unpack_codes::<4>(bytes, shape, row, first, &mut block.codes[..len]),
            _ => self.unpack_codes::<8>(bytes, shape, row, first, &mut block.codes[..len]),
        }
        block
    }

    fn unpack_codes<const BITS: usize>(
        &self,
        bytes: &[u8],
        shape: [usize; 2],
        row: usize,
        first: usize,
        codes: &mut [u8],
    ) {
        let code = |col| self.packing.code(bytes, BITS, shape, row, col);
        if let Some(order) = &self.order {
            codes.iter_mut().zip(&order[first..]).for_each(|(to, &col)| *to = code(col as usize));
        } else if self.packing == Packing::Awq {
            codes.iter_mut().zip(first..).for_each(|(to, col)| *to = code(col));
        } else {
            for (word, codes) in codes.chunks_exact_mut(32 / BITS).enumerate() {
                let stored = &bytes[self.packing.first_bit(BITS, shape, row, first + word * 32 / BITS) / 8..][..4];
                for (at, to) in codes.iter_mut().enumerate() {
                    *to = Packing::Rows.code(stored, BITS, [1, 32 / BITS], 0, at);
                }
            }
        }
    }

    /// Writes a row's codes as [`Packing::Rows`] has them, over zeros.
    pub fn copy_row(&self, bytes: &[u8], shape: [usize; 2], row: usize, out: &mut [u8]) {
        let bits = self.scheme.codes.bits();
        for col in 0..shape[1] {
            out[col * bits / 8] |= self.packing.code(bytes, bits, shape, row, col) << (col * bits % 8);
        }
    }

    /// For a matrix of some of the `count` rows of this one, whose codes lie row after row.
    pub fn of_rows(&self, count: usize, rows: &[usize]) -> Self {
        let [scales, zero_points, factors] = [&self.scales, &self.zero_points, &self.factors].map(|table| {
            let stride = table.len() / count;
            rows.iter().flat_map(|row| &table[row * stride..][..stride]).copied().collect()
        });
        Self { scheme: self.scheme, packing: Packing::Rows, scales, zero_points, factors, order: self.order.clone() }
    }
}

/// Moves each value of a row that is in a weight's [order](Groups::order) to its own column.
pub fn restore_order(row: &mut [f32], order: &[u32]) {
    let ordered = row.to_vec();
    for (value, &col) in ordered.into_iter().zip(order) {
        row[col as usize] = value;
    }
}

/// Without the scales, which can take gigabytes.
impl fmt::Debug for Groups {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?}, {:?}", self.scheme, self.packing)
    }
}
