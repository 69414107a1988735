//! Finds the tensors of one packed weight, and checks their types, shapes and values.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use safetensors::Dtype;
use tokmill_program::quant::Number;

use crate::tensors::tensor::Tensor;

/// The scales that one thread checks at a time.
const TASK_BYTES: usize = 1 << 16;

pub struct Parts<'a> {
    pub tensors: &'a BTreeMap<String, Tensor>,
    /// The name and the shape that the weight would have in 16 bits.
    pub name: &'a str,
    pub shape: &'a [usize],
    pub codes_name: &'a str,
}

/// The name of the layer that has this weight.
pub fn module(weight: &str) -> &str {
    weight.strip_suffix(".weight").unwrap_or(weight)
}

impl<'a> Parts<'a> {
    /// Of all its matrices together.
    pub fn rows(&self) -> usize {
        self.shape[..self.shape.len() - 1].iter().product()
    }

    pub fn cols(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    /// Its shape, with these axes in place of the last.
    pub fn shape_with(&self, last: &[usize]) -> Vec<usize> {
        [&self.shape[..self.shape.len() - 1], last].concat()
    }

    pub fn expect_multiple(&self, count: usize, what: &str, unit: usize) -> Result<()> {
        let name = self.codes_name;
        ensure!(count.is_multiple_of(unit), "the tensor {name} must have a multiple of {unit} {what}, not {count}");
        Ok(())
    }

    pub fn get(&self, name: &str) -> Option<&'a Tensor> {
        self.tensors.get(name)
    }

    pub fn require(&self, name: &str) -> Result<&'a Tensor> {
        self.get(name).with_context(|| format!("the tensor {} is packed, but {name} is missing", self.codes_name))
    }

    /// A tensor of this shape and one of these types, which then counts as read.
    pub fn take(&self, name: &str, dtypes: &[Dtype], shape: &[usize]) -> Result<&'a Tensor> {
        let tensor = self.require(name)?;
        let (file, dtype) = (&tensor.file, tensor.dtype());
        ensure!(dtypes.contains(&dtype), "the tensor {name} in {file} is {dtype}, but must be one of {dtypes:?}");
        tensor.expect_shape(name, shape)?;
        tensor.is_unpacked.set(true);
        Ok(tensor)
    }

    /// A copy of a tensor of finite scales, and their type.
    pub fn scales(&self, name: &str, dtypes: &[Dtype], shape: &[usize]) -> Result<(Vec<u8>, Number)> {
        let tensor = self.take(name, dtypes, shape)?;
        let number = match tensor.dtype() {
            Dtype::F32 => Number::F32,
            Dtype::F16 => Number::F16,
            Dtype::BF16 => Number::Bf16,
            Dtype::F8_E4M3 => Number::E4M3,
            Dtype::U8 | Dtype::F8_E8M0 => Number::E8M0,
            other => unreachable!("no scheme has scales of {other}"),
        };
        let bytes = tensor.data().to_vec();
        tensor.evict();
        let is_finite = bytes.par_chunks(TASK_BYTES).all(|part| number.all_finite(part));
        ensure!(is_finite, "the tensor {name} in {} holds NaN or infinity", tensor.file);
        Ok((bytes, number))
    }

    /// The values of a vector of integers.
    pub fn integers(&self, name: &str, len: usize) -> Result<Vec<i64>> {
        let tensor = self.take(name, &[Dtype::I32, Dtype::I64], &[len])?;
        Ok(match tensor.dtype() {
            Dtype::I32 => tensor.data().as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes).into()).collect(),
            _ => tensor.data().as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect(),
        })
    }
}
