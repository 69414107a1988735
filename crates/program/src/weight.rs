//! A checkpoint tensor as stored: a row-major matrix that borrows its bytes. A vector is a matrix of one row.

mod finite;

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use half::{bf16, f16};

use crate::quant::Quant;

#[derive(Clone, Debug, PartialEq)]
pub enum Format {
    F32,
    F16,
    Bf16,
    /// E4M3 values, each multiplied by the scale of its block.
    Fp8(BlockScales),
    /// A row is a whole number of blocks.
    Blocks(Quant),
}

/// One scale for each block of `rows` by `cols` values, row-major; the last blocks may be partial.
/// Per-tensor and per-channel scales are blocks as large as the tensor, or as one of its rows.
#[derive(Clone, Debug, PartialEq)]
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
        }
    }
}

/// What weights borrow their bytes from.
pub trait Storage: AsRef<[u8]> + Send + Sync {
    /// A hint that these bytes will not be read again soon. They keep their values.
    fn evict(&self, _range: Range<usize>) {}

    /// Its file, if that has been written to or has failed to be read. Whatever was read of it is then of no use.
    fn changed_file(&self) -> Option<&Path> {
        None
    }
}

impl Storage for Vec<u8> {}

#[derive(Clone)]
pub struct Weight {
    /// Unique to the values: tied weights have one name.
    pub name: Arc<str>,
    pub rows: usize,
    pub cols: usize,
    pub format: Format,
    storage: Arc<dyn Storage>,
    range: Range<usize>,
}

impl Weight {
    /// The matrix whose little-endian values start at `offset` in `storage`.
    pub fn new(name: &str, [rows, cols]: [usize; 2], format: Format, storage: Arc<dyn Storage>, offset: usize) -> Self {
        let range = offset..offset + rows * format.bytes(cols);
        assert!(range.end <= (*storage).as_ref().len(), "{name} ends past its storage");
        Self { name: name.into(), rows, cols, format, storage, range }
    }

    /// A matrix that is worked out, not read.
    pub fn from_values(name: &str, [rows, cols]: [usize; 2], values: impl IntoIterator<Item = f32>) -> Self {
        let bytes: Vec<u8> = values.into_iter().flat_map(f32::to_le_bytes).collect();
        Self::new(name, [rows, cols], Format::F32, Arc::new(bytes), 0)
    }

    /// A copy that no longer reads the checkpoint.
    pub fn detached(&self) -> Self {
        Self::new(&self.name, [self.rows, self.cols], self.format.clone(), Arc::new(self.bytes().to_vec()), 0)
    }

    /// The stored bytes, at no particular alignment.
    pub fn bytes(&self) -> &[u8] {
        &(*self.storage).as_ref()[self.range.clone()]
    }

    pub fn storage(&self) -> &Arc<dyn Storage> {
        &self.storage
    }

    /// For whoever has made a copy, so that the checkpoint does not take memory beside it.
    pub fn evict(&self) {
        self.storage.evict(self.range.clone());
    }

    /// The same for some of its rows.
    pub fn evict_rows(&self, rows: Range<usize>) {
        let stride = self.format.bytes(self.cols);
        self.storage.evict(self.range.start + rows.start * stride..self.range.start + rows.end * stride);
    }

    pub fn row_bytes(&self, row: usize) -> &[u8] {
        let stride = self.format.bytes(self.cols);
        &self.bytes()[row * stride..][..stride]
    }

    pub fn row(&self, row: usize) -> Vec<f32> {
        let bytes = self.row_bytes(row);
        match &self.format {
            Format::F32 => bytes.as_chunks().0.iter().map(|b| f32::from_le_bytes(*b)).collect(),
            Format::F16 => bytes.as_chunks().0.iter().map(|b| f16::from_le_bytes(*b).to_f32()).collect(),
            Format::Bf16 => bytes.as_chunks().0.iter().map(|b| bf16::from_le_bytes(*b).to_f32()).collect(),
            Format::Fp8(blocks) => {
                let scales = &blocks.values[row / blocks.rows * self.cols.div_ceil(blocks.cols)..];
                bytes.iter().enumerate().map(|(col, b)| fp8_to_f32(*b) * scales[col / blocks.cols]).collect()
            }
            Format::Blocks(quant) => {
                let mut row = Vec::with_capacity(self.cols);
                bytes.chunks(quant.block().1).for_each(|block| row.extend(quant.unpack(block).values()));
                row
            }
        }
    }
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} [{}, {}]", self.name, self.rows, self.cols)
    }
}

/// Decodes E4M3: a sign, four exponent bits with bias 7, three fraction bits, and no infinity.
pub fn fp8_to_f32(byte: u8) -> f32 {
    if byte & 0x7f == 0x7f {
        return f32::NAN;
    }
    // The same fields in an f16, whose bias is 8 larger; subnormals line up too.
    f16::from_bits(u16::from(byte & 0x80) << 8 | u16::from(byte & 0x7f) << 7).to_f32() * 256.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_decodes_its_extremes() {
        assert_eq!([0x00, 0x01, 0x38, 0x7e, 0xfe].map(fp8_to_f32), [0.0, 1.0 / 512.0, 1.0, 448.0, -448.0]);
        assert!(fp8_to_f32(0xff).is_nan());
    }

    #[test]
    fn partial_blocks_take_their_own_scale() {
        let scales = BlockScales { rows: 2, cols: 2, values: [1.0, 2.0, 3.0, 4.0].into() };
        let weight = Weight::new("w", [3, 3], Format::Fp8(scales), Arc::new(vec![0x38; 9]), 0);
        assert_eq!([weight.row(1), weight.row(2)], [[1.0, 1.0, 2.0], [3.0, 3.0, 4.0]]);
    }
}
