//! Published FP8 checkpoints: the schemes that a config may name, and the layouts of their scales.
//!
//! Scales for activations and KV (`input_scale`, `k_scale`, `v_scale`) are not read: platforms choose their own.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, bail, ensure};
use tokmill_program::BlockScales;

use crate::json::Json;

/// What follows a tensor's name in the name of its scales. Despite `_inv`, both multiply the stored values.
pub const SCALE_SUFFIXES: [&str; 2] = ["_scale", "_scale_inv"];

/// Refuses every quantisation but FP8, and returns the block size if the scheme has one.
pub fn read_scheme(config: &Json) -> Result<Option<[usize; 2]>> {
    let Some(scheme) = config.object("quantization_config")?.or(config.object("compression_config")?) else {
        return Ok(None);
    };
    match scheme.require::<String>("quant_method")?.as_str() {
        "fp8" => block(&scheme, "weight_block_size"),
        "compressed-tensors" => compressed_tensors(&scheme),
        method => bail!(
            "{} is `{method}`, but the supported methods are fp8 and compressed-tensors; use an FP8 or bf16 checkpoint",
            scheme.name("quant_method")
        ),
    }
}

fn block(json: &Json, key: &str) -> Result<Option<[usize; 2]>> {
    Ok(json.get::<[NonZeroUsize; 2]>(key)?.map(|block| block.map(NonZeroUsize::get)))
}

fn compressed_tensors(scheme: &Json) -> Result<Option<[usize; 2]>> {
    let key = "transform_config";
    ensure!(scheme.object(key)?.is_none(), "{} rotates the weights, which is not supported", scheme.name(key));
    if let Some(sparsity) = scheme.object("sparsity_config")? {
        let format: String = sparsity.require("format")?;
        ensure!(format == "dense", "{} is `{format}`, but only dense weights are supported", sparsity.name("format"));
    }
    let groups = scheme.object("config_groups")?.unwrap_or_default();
    let mut size = None;
    for name in groups.keys() {
        let Some(weights) = groups.object(name)?.unwrap_or_default().object("weights")? else { continue };
        let (kind, bits): (String, u32) = (weights.require("type")?, weights.require("num_bits")?);
        ensure!(
            kind == "float" && bits == 8,
            "{} has {bits}-bit {kind} weights, but only 8-bit float is supported; use an FP8 or bf16 checkpoint",
            groups.name(name)
        );
        let strategy = weights.get("strategy")?.unwrap_or(String::from("tensor"));
        ensure!(
            ["tensor", "channel", "block"].contains(&strategy.as_str()),
            "{} is `{strategy}`, but the supported strategies are tensor, channel and block",
            weights.name("strategy")
        );
        size = size.or(block(&weights, "block_structure")?);
    }
    Ok(size)
}

/// The scales of a matrix, or of a stack of matrices.
pub struct Scales {
    values: Vec<f32>,
    block: [usize; 2],
    /// Blocks down and across one matrix.
    grid: [usize; 2],
}

impl Scales {
    /// Tells the layout from the shape of the scales. `stack` is the tensor's count of matrices, rows and columns.
    pub fn new(values: Vec<f32>, shape: &[usize], stack: [usize; 3], block: Option<[usize; 2]>) -> Result<Self> {
        let [count, rows, cols] = stack;
        let significant = |shape: &[usize]| -> Vec<usize> { shape.iter().copied().filter(|&len| len != 1).collect() };
        let values = if let [only] = values[..] { vec![only; count] } else { values };
        let shape = if values.len() == count { &[count] } else { shape };
        let (block, grid) = (block.into_iter().chain([[rows, cols], [1, cols]]))
            .map(|block| (block, [rows.div_ceil(block[0]), cols.div_ceil(block[1])]))
            .find(|(_, [down, across])| significant(shape) == significant(&[count, *down, *across]))
            .with_context(|| {
                format!(
                    "its shape {shape:?} is not one scale per tensor, per channel or per block of the config's size"
                )
            })?;
        Ok(Self { values, block, grid })
    }

    /// The scales of one of the runs of `rows` rows into which a matrix is cut.
    pub fn of(&self, matrix: usize, run: usize, rows: usize, runs: usize) -> BlockScales {
        let ([block_rows, cols], [down, across]) = (self.block, self.grid);
        // A cut through a block leaves lower blocks, which repeat its scale.
        let step = if runs == 1 { block_rows } else { gcd(block_rows, rows) };
        let lines = (run * rows..(run + 1) * rows).step_by(step).map(|row| matrix * down + row / block_rows);
        let values = lines.flat_map(|line| &self.values[line * across..][..across]).copied().collect();
        BlockScales::new([step, cols], values)
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
