//! One tensor of a mapped file, or of those that a trainer lends.

use std::cell::{Cell, OnceCell};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use safetensors::Dtype;
use tokmill_program::{Format, Storage, Weight};

pub struct Tensor {
    pub file: Arc<str>,
    pub map: Arc<dyn Storage>,
    pub bytes: Range<usize>,
    /// Or the type of one that cannot be read by itself.
    pub format: Result<Format, Dtype>,
    pub shape: Vec<usize>,
    /// Set once a family has asked for it.
    pub read_as: OnceCell<Format>,
    /// Set instead once it is part of a packed weight, whose reader checks its values, or is passed over.
    pub is_unpacked: Cell<bool>,
}

impl Tensor {
    pub fn new(
        file: &Arc<str>,
        map: &Arc<dyn Storage>,
        bytes: Range<usize>,
        format: Result<Format, Dtype>,
        shape: &[usize],
    ) -> Self {
        let (file, map, shape) = (file.clone(), map.clone(), shape.to_vec());
        Self { file, map, bytes, format, shape, read_as: OnceCell::new(), is_unpacked: Cell::new(false) }
    }

    pub fn data(&self) -> &[u8] {
        &(*self.map).as_ref()[self.bytes.clone()]
    }

    pub fn evict(&self) {
        self.map.evict(self.bytes.clone());
    }

    /// Of a tensor of a safetensors file.
    pub fn dtype(&self) -> Dtype {
        match &self.format {
            Ok(Format::Bf16) => Dtype::BF16,
            Ok(Format::F16) => Dtype::F16,
            Ok(_) => Dtype::F32,
            Err(other) => *other,
        }
    }

    pub fn expect_shape(&self, name: &str, shape: &[usize]) -> Result<()> {
        let Self { file, shape: own, .. } = self;
        ensure!(own == shape, "the tensor {name} in {file} has shape {own:?}, but the config implies {shape:?}");
        Ok(())
    }

    pub fn read(&self, name: &str, [rows, cols]: [usize; 2], format: Format, first_row: usize) -> Weight {
        self.read_as.get_or_init(|| format.clone());
        let offset = self.bytes.start + first_row * format.bytes(cols);
        Weight::new(name, [rows, cols], format, self.map.clone(), offset)
    }

    pub fn format(&self, name: &str) -> Result<Format> {
        match &self.format {
            Ok(format) => Ok(format.clone()),
            Err(other) => bail!(
                "the tensor {name} in {} is {other}; supported are BF16, F16, F32, and F8_E4M3 with scales in those",
                self.file
            ),
        }
    }
}
