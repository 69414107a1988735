//! A checkpoint tensor as stored: a matrix that borrows its bytes. A vector is a matrix of one row.

mod finite;
mod rows;

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use self::rows::Excerpt;
pub use self::rows::gcd;
use crate::fp8::fp8_to_f32;
use crate::quant::{Block, Groups, Packing, Quant, Scheme, restore_order};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Format {
    F32,
    F16,
    Bf16,
    /// E4M3 values, each multiplied by the scale of its block.
    Fp8(BlockScales),
    /// A row is a whole number of blocks.
    Blocks(Quant),
    /// The bytes are codes alone, and need not lie row by row.
    Groups(Arc<Groups>),
}

/// One scale for each block of `rows` by `cols` values, row-major; the last blocks may be partial.
/// Per-tensor and per-channel scales are blocks as large as the tensor, or as one of its rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlockScales {
    pub rows: usize,
    pub cols: usize,
    pub values: Arc<[f32]>,
}

impl BlockScales {
    pub fn new([rows, cols]: [usize; 2], values: Arc<[f32]>) -> Self {
        Self { rows, cols, values }
    }
}

impl Format {
    /// What this many values of a row take.
    pub fn bytes(&self, values: usize) -> usize {
        match self {
            Format::F32 => 4 * values,
            Format::F16 | Format::Bf16 => 2 * values,
            Format::Fp8(_) => values,
            Format::Blocks(quant) => values / quant.block().0 * quant.block().1,
            Format::Groups(groups) => values * groups.scheme.codes.bits() / 8,
        }
    }

    /// That of a low-bit format.
    pub fn scheme(&self) -> Option<Scheme> {
        match self {
            Format::F32 | Format::F16 | Format::Bf16 | Format::Fp8(_) => None,
            Format::Blocks(quant) => Some(quant.scheme()),
            Format::Groups(groups) => Some(groups.scheme),
        }
    }

    /// The column of each value in a row's [blocks](Weight::unpack), if they are not in order. A matmul on the blocks
    /// must take its inputs in this order too.
    pub fn order(&self) -> Option<&[u32]> {
        if let Format::Groups(groups) = self { groups.order.as_deref() } else { None }
    }

    /// Whether each row's bytes lie together.
    pub fn is_row_major(&self) -> bool {
        !matches!(self, Format::Groups(groups) if groups.packing != Packing::Rows)
    }
}

/// What weights borrow their bytes from.
pub trait Storage: AsRef<[u8]> + Send + Sync {
    /// A hint that these bytes will not be read again soon. They keep their values.
    fn evict(&self, _range: Range<usize>) {}

    /// The file that it maps, from its start.
    fn file(&self) -> Option<&Path> {
        None
    }

    /// Its file, if that has been written to or has failed to be read. Whatever was read of it is then of no use.
    fn changed_file(&self) -> Option<&Path> {
        None
    }

    /// Where a CUDA device has the bytes, if they are there. To read them on the host then takes a copy, which the next
    /// two methods do without.
    fn device_address(&self) -> Option<u64> {
        None
    }

    fn size(&self) -> usize {
        self.as_ref().len()
    }

    /// Whether all its bytes, as values of this format, are finite.
    fn all_finite(&self, format: &Format) -> anyhow::Result<bool> {
        Ok(format.all_finite(self.as_ref()))
    }
}

impl Storage for Vec<u8> {}

fn no_storage() -> Arc<dyn Storage> {
    Arc::new(Vec::new())
}

/// It is serialised without its storage: see [`Weight::attach`].
#[derive(Clone, Serialize, Deserialize)]
pub struct Weight {
    /// Unique to the values: tied weights have one name.
    pub name: Arc<str>,
    pub rows: usize,
    pub cols: usize,
    pub format: Format,
    #[serde(skip, default = "no_storage")]
    storage: Arc<dyn Storage>,
    range: Range<usize>,
    /// With this, it is only some of the bytes in `range`.
    excerpt: Option<Arc<Excerpt>>,
}

impl Weight {
    /// The matrix whose little-endian values start at `offset` in `storage`.
    pub fn new(name: &str, [rows, cols]: [usize; 2], format: Format, storage: Arc<dyn Storage>, offset: usize) -> Self {
        let range = offset..offset + rows * format.bytes(cols);
        assert!(range.end <= storage.size(), "{name} ends past its storage");
        Self { name: name.into(), rows, cols, format, storage, range, excerpt: None }
    }

    /// A matrix that is worked out, not read.
    pub fn from_values(name: &str, [rows, cols]: [usize; 2], values: impl IntoIterator<Item = f32>) -> Self {
        let bytes: Vec<u8> = values.into_iter().flat_map(f32::to_le_bytes).collect();
        Self::new(name, [rows, cols], Format::F32, Arc::new(bytes), 0)
    }

    /// A vector of one value.
    pub fn filled(len: usize, value: f32) -> Self {
        Self::from_values(&format!("{len} times {value}"), [1, len], std::iter::repeat_n(value, len))
    }

    /// A copy that no longer reads the checkpoint.
    pub fn detached(&self) -> Self {
        Self::new(&self.name, [self.rows, self.cols], self.format.clone(), Arc::new(self.bytes().to_vec()), 0)
    }

    /// Its name, shape and kind of format, with no values and no scales.
    pub fn outline(&self) -> Self {
        let format = match &self.format {
            Format::Fp8(scales) => Format::Fp8(BlockScales::new([scales.rows, scales.cols], Arc::default())),
            Format::Groups(groups) => {
                Format::Groups(Arc::new(Groups { packing: groups.packing, ..groups.of_rows(self.rows, &[]) }))
            }
            other => other.clone(),
        };
        Self { name: self.name.clone(), format, storage: no_storage(), range: 0..0, excerpt: None, ..*self }
    }

    /// Gives one that has been deserialised a storage like the one that it had. False if that is too short.
    #[must_use]
    pub fn attach(&mut self, storage: Arc<dyn Storage>) -> bool {
        self.storage = storage;
        self.range.end <= (*self.storage).as_ref().len()
    }

    /// Whether the two are one weight, and not merely equal. Outlines have only their names to tell by.
    pub fn is_same(&self, other: &Self) -> bool {
        let shape = |weight: &Self| (weight.rows, weight.cols);
        let is_one = match (self.device_address(), other.device_address()) {
            _ if self.range.is_empty() => self.name == other.name,
            (None, None) => std::ptr::eq(self.bytes(), other.bytes()),
            (own, others) => own == others,
        };
        is_one && shape(self) == shape(other) && self.format == other.format
    }

    /// The stored bytes, at no particular alignment.
    pub fn bytes(&self) -> &[u8] {
        let stored = &(*self.storage).as_ref()[self.range.clone()];
        self.excerpt.as_ref().map_or(stored, |excerpt| excerpt.of(stored, || self.evict()))
    }

    /// Where a CUDA device has those bytes, if they are there.
    pub fn device_address(&self) -> Option<u64> {
        Some(self.storage.device_address().filter(|_| self.excerpt.is_none())? + self.range.start as u64)
    }

    pub fn storage(&self) -> &Arc<dyn Storage> {
        &self.storage
    }

    /// For whoever has made a copy, so that the checkpoint does not take memory beside it.
    pub fn evict(&self) {
        self.storage.evict(self.range.clone());
    }

    /// The same for some of its rows. Rows that do not lie together all go with the last.
    pub fn evict_rows(&self, rows: Range<usize>) {
        let stride = self.format.bytes(self.cols);
        if self.format.is_row_major() && self.excerpt.is_none() {
            self.storage.evict(self.range.start + rows.start * stride..self.range.start + rows.end * stride);
        } else if rows.end == self.rows {
            self.evict();
        }
    }

    pub fn row_bytes(&self, row: usize) -> &[u8] {
        assert!(self.format.is_row_major(), "{self:?} does not lie row by row");
        let stride = self.format.bytes(self.cols);
        &self.bytes()[row * stride..][..stride]
    }

    pub fn row(&self, row: usize) -> Vec<f32> {
        let bytes = || self.row_bytes(row);
        match &self.format {
            Format::F32 => bytes().as_chunks().0.iter().map(|b| f32::from_le_bytes(*b)).collect(),
            Format::F16 => bytes().as_chunks().0.iter().map(|b| f16::from_le_bytes(*b).to_f32()).collect(),
            Format::Bf16 => bytes().as_chunks().0.iter().map(|b| bf16::from_le_bytes(*b).to_f32()).collect(),
            Format::Fp8(blocks) => {
                let scales = &blocks.values[row / blocks.rows * self.cols.div_ceil(blocks.cols)..];
                bytes().iter().enumerate().map(|(col, b)| fp8_to_f32(*b) * scales[col / blocks.cols]).collect()
            }
            Format::Blocks(_) | Format::Groups(_) => self.values(row..row + 1),
        }
    }

    /// Some rows, one after another. Where they do not lie together, this is much faster than a row at a time.
    pub fn values(&self, rows: Range<usize>) -> Vec<f32> {
        let Some(scheme) = self.format.scheme() else { return rows.flat_map(|row| self.row(row)).collect() };
        let mut values = vec![0.0; rows.len() * self.cols];
        self.unpack(rows.clone(), |row, index, block| {
            let row = &mut values[(row - rows.start) * self.cols..][..self.cols];
            block.decode(&mut row[index * scheme.block..self.cols.min((index + 1) * scheme.block)]);
        });
        if let Some(order) = self.format.order() {
            values.chunks_mut(self.cols).for_each(|row| restore_order(row, order));
        }
        values
    }

    /// The same, rounded to bf16.
    pub fn bf16_values(&self, rows: Range<usize>) -> Vec<bf16> {
        let stride = self.format.bytes(self.cols);
        let bytes = || &self.bytes()[rows.start * stride..rows.end * stride];
        match self.format {
            Format::Bf16 => bytes().as_chunks().0.iter().map(|b| bf16::from_le_bytes(*b)).collect(),
            Format::F32 => bytes().as_chunks().0.iter().map(|b| round_to_bf16(f32::from_le_bytes(*b))).collect(),
            _ => self.values(rows).into_iter().map(round_to_bf16).collect(),
        }
    }

    /// Shows each block of these rows of a low-bit weight, with its row and its index in that row. They come in the
    /// order that is fastest to read.
    pub fn unpack(&self, rows: Range<usize>, mut visit: impl FnMut(usize, usize, &Block)) {
        match &self.format {
            Format::Blocks(quant) => {
                for row in rows {
                    for (index, bytes) in self.row_bytes(row).chunks(quant.block().1).enumerate() {
                        visit(row, index, &quant.unpack(bytes));
                    }
                }
            }
            Format::Groups(groups) => {
                let bytes = self.bytes();
                for index in 0..self.cols.div_ceil(groups.scheme.block) {
                    for row in rows.clone() {
                        visit(row, index, &groups.unpack(bytes, [self.rows, self.cols], row, index));
                    }
                }
            }
            _ => panic!("{self:?} is not a low-bit weight"),
        }
    }
}

/// `bf16::from_f32` without its branch, which random values mispredict.
fn round_to_bf16(value: f32) -> bf16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff).wrapping_add(bits >> 16 & 1) >> 16;
    if value.is_nan() { bf16::NAN } else { bf16::from_bits(rounded as u16) }
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} [{}, {}]", self.name, self.rows, self.cols)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_round_to_the_nearest_bf16_and_ties_to_an_even_one() {
        let all = (0..=0xffff).flat_map(|high| [0, 0x7fff, 0x8000, 0x8001].map(|low| f32::from_bits(high << 16 | low)));
        for value in all {
            let [got, expected] = [round_to_bf16(value), bf16::from_f32(value)];
            assert!(got.to_bits() == expected.to_bits() || got.is_nan() && value.is_nan(), "{value}");
        }
    }

    #[test]
    fn partial_blocks_take_their_own_scale() {
        let scales = BlockScales { rows: 2, cols: 2, values: [1.0, 2.0, 3.0, 4.0].into() };
        let weight = Weight::new("w", [3, 3], Format::Fp8(scales), Arc::new(vec![0x38; 9]), 0);
        assert_eq!([weight.row(1), weight.row(2)], [[1.0, 1.0, 2.0], [3.0, 3.0, 4.0]]);
    }
}
