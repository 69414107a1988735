//! The quantisation schemes that a config may name.
//!
//! A config may give several, with patterns for the layers that have each or none. A layer's own tensors show which of
//! the schemes it has. Only where one of them may be missing are the [`Targets`] asked.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use regex::Regex;
use serde_json::Value;
use tokmill_program::quant::RUN;

use crate::files::Json;

/// Where older ModelOpt checkpoints have their scheme.
pub const MODELOPT_FILE: &str = "hf_quant_config.json";
const KEY: &str = "quantization_config";

#[derive(Clone)]
pub struct Quantization {
    pub method: Method,
    /// The rows and columns that share one FP8 scale, in a checkpoint that has block scales.
    pub fp8_block: Option<[usize; 2]>,
    /// The kinds of integer weights that layers may have.
    pub integers: Vec<Integers>,
    pub targets: Targets,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    Fp8,
    /// The first version stores each zero point less one.
    Gptq {
        is_v1: bool,
    },
    Awq,
    CompressedTensors,
    ModelOpt,
    Mxfp4,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Integers {
    pub bits: u8,
    /// The inputs that share a scale. `None` is all of them.
    pub group: Option<usize>,
    pub is_symmetric: bool,
    /// The inputs of a group are not neighbours.
    pub is_reordered: bool,
}

/// The layers that compressed-tensors gives each kind of integers.
#[derive(Clone, Default)]
pub struct Targets {
    /// By the name of a layer, or of its class.
    names: BTreeMap<String, Integers>,
    /// The library tries them in this order. One in a syntax that only Python has is `None`.
    patterns: BTreeMap<String, (Option<Regex>, Integers)>,
}

impl Targets {
    fn add(&mut self, target: String, kind: Integers) {
        if let Some(pattern) = target.strip_prefix("re:") {
            let regex = Regex::new(&format!("^(?:{pattern})")).ok();
            self.patterns.insert(target, (regex, kind));
        } else {
            self.names.insert(target, kind);
        }
    }

    /// By its name, or else a pattern, or else its class. `None` if that cannot be told.
    pub fn kind_of(&self, layer: &str) -> Option<Integers> {
        if let Some(kind) = self.names.get(layer) {
            return Some(*kind);
        }
        for (regex, kind) in self.patterns.values() {
            if regex.as_ref()?.is_match(layer) {
                return Some(*kind);
            }
        }
        self.names.get(if layer.ends_with("embed_tokens") { "Embedding" } else { "Linear" }).copied()
    }
}

/// Gives a config that names no scheme the one in ModelOpt's own file, if its folder has that.
pub fn add_modelopt_file(config: &mut Json, folder: &Path) -> Result<()> {
    let path = folder.join(MODELOPT_FILE);
    if config.object(KEY)?.is_none() && path.exists() {
        let mut scheme = Json::read(&path)?.require_object("quantization")?;
        // Here, so that an error names that file.
        check_modelopt(&scheme)?;
        scheme.set("quant_method", "modelopt");
        config.set(KEY, scheme.fields_mut().clone());
    }
    Ok(())
}

/// Refuses what cannot be read. `None` if the checkpoint is not quantised.
pub fn read(config: &Json) -> Result<Option<Quantization>> {
    let Some(scheme) = config.object(KEY)?.or(config.object("compression_config")?) else { return Ok(None) };
    Ok(Some(match scheme.require::<String>("quant_method")?.as_str() {
        "fp8" => Quantization { fp8_block: block(&scheme, "weight_block_size")?, ..Quantization::of(Method::Fp8) },
        "gptq" => gptq(&scheme)?,
        "awq" => awq(&scheme)?,
        "compressed-tensors" => compressed_tensors(&scheme)?,
        "modelopt" | "modelopt_fp4" => check_modelopt(&scheme).map(|()| Quantization::of(Method::ModelOpt))?,
        "mxfp4" => Quantization::of(Method::Mxfp4),
        method => bail!(
            "{} is `{method}`, but the supported methods are awq, compressed-tensors, fp8, gptq, modelopt and mxfp4",
            scheme.name("quant_method")
        ),
    }))
}

impl Quantization {
    fn of(method: Method) -> Self {
        Self { method, fp8_block: None, integers: Vec::new(), targets: Targets::default() }
    }
}

fn gptq(scheme: &Json) -> Result<Quantization> {
    // The last two name a rotation of some layers' inputs, and a low-rank correction in another file.
    for (key, wanted) in [
        ("is_marlin_format", false.into()),
        ("pack_dtype", "int32".into()),
        ("rotation", Value::Null),
        ("adapter", Value::Null),
    ] {
        scheme.expect(key, wanted)?;
    }
    let formats = ["gptq", "gptq_v2"];
    let format = one_of(scheme, "checkpoint_format", &formats)?.or(one_of(scheme, "format", &formats)?);
    let bits = integer_bits(scheme, "bits")?;
    let usual = Integers { bits, group: Some(128), is_symmetric: true, is_reordered: false };
    let integers = with_dynamic(scheme, usual)?;
    Ok(Quantization { integers, ..Quantization::of(Method::Gptq { is_v1: format != Some("gptq_v2") }) })
}

fn awq(scheme: &Json) -> Result<Quantization> {
    for key in ["version", "format", "checkpoint_format"] {
        one_of(scheme, key, &["gemm"])?;
    }
    ensure!(
        scheme.get::<String>("backend")?.as_deref() != Some("llm-awq"),
        "{} is `llm-awq`, whose layout is not supported",
        scheme.name("backend")
    );
    scheme.expect("rotation", ())?;
    let integers =
        with_dynamic(scheme, Integers { bits: 4, group: Some(128), is_symmetric: false, is_reordered: false })?;
    ensure!(integers.iter().all(|it| it.bits == 4), "{} is 8, but AWQ is supported with 4", scheme.name("bits"));
    Ok(Quantization { integers, ..Quantization::of(Method::Awq) })
}

/// The scheme's own integers, and those of each entry of its `dynamic`.
fn with_dynamic(scheme: &Json, defaults: Integers) -> Result<Vec<Integers>> {
    let overridden = |json: &Json, base: Integers| -> Result<Integers> {
        Ok(Integers {
            bits: json.get::<Value>("bits")?.map_or(Ok(base.bits), |_| integer_bits(json, "bits"))?,
            group: json.get::<Value>("group_size")?.map_or(Ok(base.group), |_| group_size(json))?,
            is_symmetric: json.get("sym")?.unwrap_or(base.is_symmetric),
            is_reordered: json.get("desc_act")?.unwrap_or(base.is_reordered),
        })
    };
    let mut all = vec![overridden(scheme, defaults)?];
    let dynamic = scheme.object("dynamic")?.unwrap_or_default();
    // The layers of a pattern that starts with `-:` are not quantised.
    for pattern in dynamic.keys().filter(|pattern| !pattern.starts_with("-:")) {
        all.push(overridden(&dynamic.object(pattern)?.unwrap_or_default(), all[0])?);
    }
    Ok(all)
}

fn compressed_tensors(scheme: &Json) -> Result<Quantization> {
    let key = "transform_config";
    ensure!(scheme.object(key)?.is_none(), "{} rotates the weights, which is not supported", scheme.name(key));
    if let Some(sparsity) = scheme.object("sparsity_config")? {
        let format: String = sparsity.require("format")?;
        ensure!(format == "dense", "{} is `{format}`, but only dense weights are supported", sparsity.name("format"));
    }
    let groups = scheme.object("config_groups")?.unwrap_or_default();
    let mut all = Quantization::of(Method::CompressedTensors);
    for name in groups.keys() {
        let group = groups.object(name)?.unwrap_or_default();
        let Some(weights) = group.object("weights")? else { continue };
        let has_format = if group.get::<String>("format")?.is_some() { &group } else { scheme };
        let (kind, bits): (String, u32) = (weights.require("type")?, weights.require("num_bits")?);
        match (kind.as_str(), bits) {
            ("float", 8) => {
                one_of(&weights, "strategy", &["tensor", "channel", "block"])?;
                weights.expect("symmetric", true)?;
                all.fp8_block = all.fp8_block.or(block(&weights, "block_structure")?);
            }
            ("float", 4) => {
                one_of(has_format, "format", &["nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"])?;
                weights.expect("symmetric", true)?;
                let size = weights.size("group_size")?;
                let name = weights.name("group_size");
                ensure!(size == 16 || size == 32, "{name} is {size}, but NVFP4 has groups of 16, and MXFP4 of 32");
            }
            ("int", 4 | 8) => {
                one_of(has_format, "format", &["pack-quantized", "mixed-precision"])?;
                let is_by_channel = one_of(&weights, "strategy", &["group", "channel"])? == Some("channel");
                let order = weights.get::<Value>("actorder")?.unwrap_or_default();
                let kind = Integers {
                    bits: bits as u8,
                    group: if is_by_channel { None } else { group_size(&weights)? },
                    is_symmetric: weights.get("symmetric")?.unwrap_or(true),
                    is_reordered: order == true || order == "group" || order == "dynamic",
                };
                all.integers.push(kind);
                for target in group.get::<Vec<String>>("targets")?.unwrap_or_default() {
                    all.targets.add(target, kind);
                }
            }
            _ => bail!(
                "{} has {bits}-bit {kind} weights, but only int and float of 4 or 8 bits are supported",
                groups.name(name)
            ),
        }
    }
    Ok(all)
}

fn check_modelopt(scheme: &Json) -> Result<()> {
    const ALGORITHMS: [&str; 5] = ["NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MIXED_PRECISION"];
    let check = |json: &Json| {
        if one_of(json, "quant_algo", &ALGORITHMS)?.is_some_and(|name| name.ends_with("NVFP4")) {
            json.expect("group_size", 16)?;
        }
        Ok(())
    };
    let scheme = scheme.object("quantization")?.unwrap_or(scheme.clone());
    let layers = scheme.object("quantized_layers")?.unwrap_or_default();
    for layer in layers.keys() {
        check(&layers.object(layer)?.unwrap_or_default())?;
    }
    check(&scheme)
}

/// A field that is absent, or one of these in either case.
fn one_of(json: &Json, key: &str, supported: &[&'static str]) -> Result<Option<&'static str>> {
    let Some(given) = json.get::<String>(key)? else { return Ok(None) };
    let found = supported.iter().copied().find(|name| name.eq_ignore_ascii_case(&given));
    ensure!(found.is_some(), "{} is `{given}`, but here it must be one of: {}", json.name(key), supported.join(", "));
    Ok(found)
}

fn integer_bits(json: &Json, key: &str) -> Result<u8> {
    let bits = json.require(key)?;
    ensure!(bits == 4 || bits == 8, "{} is {bits}, but only 4 and 8 are supported", json.name(key));
    Ok(bits)
}

fn group_size(json: &Json) -> Result<Option<usize>> {
    let size: i32 = json.require("group_size")?;
    let group = usize::try_from(size).ok().filter(|&group| group > 0 && group.is_multiple_of(RUN));
    let name = json.name("group_size");
    ensure!(group.is_some() || size == -1, "{name} is {size}, but only -1 and multiples of {RUN} are supported");
    Ok(group)
}

fn block(json: &Json, key: &str) -> Result<Option<[usize; 2]>> {
    Ok(json.get::<[NonZeroUsize; 2]>(key)?.map(|block| block.map(NonZeroUsize::get)))
}
