//! The quantisation schemes that a config may name.

use std::num::NonZeroUsize;

use anyhow::{Result, bail, ensure};

use crate::files::Json;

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
