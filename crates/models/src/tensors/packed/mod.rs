//! The low-bit weights of safetensors checkpoints. Each is several tensors: its codes, which stay in their file, and their
//! scales, which are checked and copied into [`Groups`].

mod fp4;
mod integers;
mod parts;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use safetensors::Dtype;
use tokmill_program::quant::{Groups, Packing};
use tokmill_program::{Format, Weight};

use self::parts::{Parts, module};
use super::reorder::select_channels;
use super::tensor::Tensor;
use crate::config::quantization::{Method, Quantization};

/// What an index of tensors can show before any of them is at hand.
pub fn refuse_missing_scales<T>(tensors: &BTreeMap<String, T>) -> Result<()> {
    for (codes, scales) in
        [(".qweight", ".scales"), (".weight_packed", ".weight_scale"), ("_proj_blocks", "_proj_scales")]
    {
        for stem in tensors.keys().filter_map(|name| name.strip_suffix(codes)) {
            let name = format!("{stem}{scales}");
            ensure!(tensors.contains_key(&name), "the tensor {stem}{codes} is packed, but {name} is missing");
        }
    }
    Ok(())
}

/// A matrix, or a stack of matrices, that a checkpoint has packed.
pub struct Packed<'a> {
    tensors: &'a BTreeMap<String, Tensor>,
    /// What it would be called in 16 bits.
    name: &'a str,
    codes_name: &'a str,
    codes: &'a Tensor,
}

impl<'a> Packed<'a> {
    pub fn find(tensors: &'a BTreeMap<String, Tensor>, name: &'a str) -> Option<Self> {
        let (codes_name, codes) = match tensors.get_key_value(name) {
            Some(own) => Some(own).filter(|(_, tensor)| tensor.format == Err(Dtype::U8))?,
            None => [format!("{}.qweight", module(name)), format!("{name}_packed"), format!("{name}_blocks")]
                .iter()
                .find_map(|name| tensors.get_key_value(name))?,
        };
        Some(Self { tensors, name, codes_name, codes })
    }

    /// Each of its matrices, cut into runs of so many rows.
    pub fn slices(&self, scheme: Option<&Quantization>, shape: &[usize], runs: &[usize]) -> Result<Vec<Weight>> {
        let groups = Arc::new(self.read(scheme, shape)?);
        let cols = shape[shape.len() - 1];
        let rows = shape.iter().product::<usize>() / cols;
        let weight = |name: &str, rows: usize, first: usize, groups: Arc<Groups>| {
            let format = Format::Groups(groups);
            let offset = self.codes.bytes.start + first * format.bytes(cols);
            Weight::new(name, [rows, cols], format, self.codes.map.clone(), offset)
        };
        let whole = weight(self.name, rows, 0, groups.clone());
        if runs == [rows] {
            return Ok(vec![whole]);
        }
        let mut slices = Vec::new();
        let mut first = 0;
        for &run in runs.iter().cycle().take(rows / runs.iter().sum::<usize>() * runs.len()) {
            let name = format!("{}[{}]", self.name, slices.len());
            let own = Vec::from_iter(first..first + run);
            slices.push(match groups.packing {
                Packing::Rows => weight(&name, run, first, Arc::new(groups.of_rows(rows, &own))),
                Packing::Gptq | Packing::Awq => select_channels(&whole, &name, &own),
            });
            first += run;
        }
        Ok(slices)
    }

    fn read(&self, scheme: Option<&Quantization>, shape: &[usize]) -> Result<Groups> {
        let Self { tensors, name, codes_name, codes } = *self;
        let Some(scheme) = scheme else {
            bail!("the tensor {codes_name} is packed, but this part of the model has no quantization_config");
        };
        ensure!(shape.len() >= 2, "the tensor {codes_name} is packed, but only a matrix can be");
        let parts = Parts { tensors, name, codes_name, shape };
        let integers = &scheme.integers;
        match (scheme.method, codes_name.strip_prefix(name), codes.dtype()) {
            (Method::Gptq { is_v1 }, None, _) => integers::gptq(&parts, integers, is_v1),
            (Method::Awq, None, _) => integers::awq(&parts, integers),
            (Method::CompressedTensors, Some("_packed"), Dtype::U8) => fp4::compressed_tensors(&parts),
            (Method::CompressedTensors, Some("_packed"), _) if !integers.is_empty() => {
                integers::compressed_tensors(&parts, integers, scheme.targets.kind_of(module(name)))
            }
            (Method::ModelOpt, Some(""), _) => fp4::modelopt(&parts),
            (Method::Mxfp4, Some("_blocks"), _) => fp4::blocks(&parts),
            (_, _, dtype) => bail!("the tensor {codes_name} of {dtype} is no part of the quantization_config's scheme"),
        }
    }
}
