//! From embedded sources to loaded kernels, through a cache on disk.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::{env, fs};

use anyhow::{Context, Result};

use crate::driver::{Function, Gpu, Module, Stream};
use crate::launch::{Launch, Target, Variant};
use crate::nvrtc::Nvrtc;
use crate::{abi, parallel, wgmma};

macro_rules! sources {
    ($($file:literal),*) => { [$(($file, include_str!(concat!("../kernels/", $file)).to_owned())),*] };
}

static SOURCES: LazyLock<Vec<(&str, String)>> = LazyLock::new(|| {
    let written = sources![
        "activations.cuh",
        "attention.cuh",
        "attention_hopper.cu",
        "attention_plain.cu",
        "chain.cu",
        "common.cuh",
        "experts.cu",
        "gemm.cuh",
        "gemm_hopper.cu",
        "gemm_plain.cu",
        "group_norm.cu",
        "heads.cu",
        "hopper.cuh",
        "items.cu",
        "lookup.cu",
        "plain.cuh",
        "plan.cu",
        "row.cuh",
        "rows.cu",
        "sample.cu",
        "spans.cuh",
        "sparse.cu",
        "stream.cuh",
        "tensor.cuh",
        "wide.cu",
        "windows.cu"
    ];
    written.into_iter().chain([("abi.cuh", abi::header()), ("wgmma.cuh", wgmma::header())]).collect()
});

/// A variant's source and options.
fn recipe(variant: &Variant, target: Target) -> (String, Vec<String>) {
    let constants: String = variant.constants.iter().map(|(name, value)| format!("#define {name} {value}\n")).collect();
    let architecture = format!("-arch=sm_{}{}", target.capability, if target.hopper { "a" } else { "" });
    let options = [&architecture, "-std=c++17", "-default-device", "--fmad=false", "--ptxas-options=--verbose"];
    (
        format!("{constants}#define HOPPER {}\n#include \"{}\"\n", u32::from(target.hopper), variant.file),
        options.map(String::from).into(),
    )
}

/// Returns the machine code, and the compiler's report of registers and spills.
fn compile(variant: &Variant, target: Target) -> Result<(Vec<u8>, String)> {
    let (source, options) = recipe(variant, target);
    let headers = [&SOURCES[..], &[("generated.cuh", variant.generated.to_string())]].concat();
    let compiled = Nvrtc::get()?.compile(&source, &headers, &options);
    compiled.with_context(|| format!("compiling {} with {:?}", variant.file, variant.constants))
}

fn cache_folder() -> Option<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")))?;
    Some(cache.join("tokmill/kernels"))
}

/// A cache file is named for everything that shaped it, and starts with the hash of the code that follows.
fn cached(variant: &Variant, target: Target) -> Result<Vec<u8>> {
    let key = format!("{:?}", (Nvrtc::get()?.version, recipe(variant, target), &variant.generated, &*SOURCES));
    let path = cache_folder().map(|folder| folder.join(blake3::hash(key.as_bytes()).to_hex().as_str()));
    let stored = path.as_ref().and_then(|path| fs::read(path).ok()).unwrap_or_default();
    if let Some((hash, code)) = stored.split_first_chunk()
        && blake3::hash(code) == *hash
    {
        return Ok(code.to_vec());
    }
    let (code, _) = compile(variant, target)?;
    if let Err(error) = path.context("there is no home folder").and_then(|path| store(&path, &code)) {
        tracing::warn!("a compiled kernel could not be cached, so the next start compiles it again: {error:#}");
    }
    Ok(code)
}

fn store(path: &Path, code: &[u8]) -> Result<()> {
    let folder = path.parent().context("the cache has no folder")?;
    fs::create_dir_all(folder).with_context(|| format!("creating {}", folder.display()))?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[blake3::hash(code).as_bytes(), code].concat())?;
    file.persist(path)?;
    Ok(())
}

/// The entry points that some launches use, each with the most shared memory that any of them asks for.
fn needed(launches: impl IntoIterator<Item = Launch>) -> Vec<(Variant, BTreeMap<&'static str, u32>)> {
    let mut needed = BTreeMap::<Variant, BTreeMap<&str, u32>>::new();
    for launch in launches {
        let shared_bytes = needed.entry(launch.variant).or_default().entry(launch.entry).or_default();
        *shared_bytes = launch.shared_bytes.max(*shared_bytes);
    }
    needed.into_iter().collect()
}

pub struct Kernels {
    target: Target,
    functions: HashMap<Variant, HashMap<&'static str, Function>>,
    _modules: Vec<Module>,
}

impl Kernels {
    pub fn load(gpu: &Arc<Gpu>, target: Target, launches: impl IntoIterator<Item = Launch>) -> Result<Self> {
        let load = |(): &mut (), (variant, entries): &(Variant, BTreeMap<&'static str, u32>)| {
            let module = Module::load(gpu, &cached(variant, target)?)?;
            let functions = entries.iter().map(|(&entry, &bytes)| Ok((entry, module.function(entry, bytes)?)));
            Ok(((variant.clone(), functions.collect::<Result<_>>()?), module))
        };
        let (functions, _modules) =
            parallel::map(&needed(launches), usize::MAX, || gpu.bind(), load)?.into_iter().unzip();
        Ok(Self { target, functions, _modules })
    }

    pub fn function(&self, launch: &Launch) -> Function {
        self.functions[&launch.variant][launch.entry]
    }

    /// The first launch waits for all earlier work, so each of them can read the step's plan as soon as it starts.
    pub fn run(&self, stream: &Stream, launches: &[Launch]) -> Result<()> {
        for (index, launch) in launches.iter().enumerate() {
            stream.launch(self.function(launch), launch, self.target.hopper && index > 0)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tokmill_program::Attention;
    use tokmill_runtime::Precision;

    use super::*;
    use crate::abi::*;

    /// Each source with the constants that choose between its branches, and its narrowest and widest tiles.
    fn variants(hopper: bool) -> Vec<Variant> {
        let (gemm, attention) =
            if hopper { ("gemm_hopper.cu", "attention_hopper.cu") } else { ("gemm_plain.cu", "attention_plain.cu") };
        let experts = Variant::with("experts.cu", vec![("EXPERTS", 40), ("TOP_K", 8)]);
        let mut all = Vec::from(["rows.cu", "sample.cu", "plan.cu", "items.cu", "lookup.cu"].map(Variant::of));
        all.push(experts);
        for (head, group, fp8) in [(64, 3, 0), (128, 4, 0), (128, 7, 1)] {
            let constants = vec![("HEAD", head), ("GROUP", group), ("KV_FP8", fp8)];
            let files = [attention, "heads.cu"].into_iter().filter(|_| hopper || fp8 == 0);
            all.extend(files.map(|file| Variant::with(file, constants.clone())));
        }
        for (head_dim, heads, kv) in [(128, 4, Precision::Auto), (64, 3, Precision::Fp8)] {
            let shape = Attention { scale: 1.0, ..Attention::new(heads, 1, head_dim) };
            let kv = if hopper { kv } else { Precision::Auto };
            all.push(crate::sparse::variant(&tokmill_conformance::policies(&shape).unwrap(), &shape, kv));
        }
        let target = Target { capability: 90, multiprocessors: 132, hopper };
        let launches = tokmill_conformance::encoders()
            .into_iter()
            .flat_map(|it| crate::encoder::every_launch(target, &it.0, &it.1));
        all.extend(needed(launches).into_iter().map(|it| it.0).filter(|it| ![gemm, attention].contains(&it.file)));
        let widest: &[_] = if hopper { &[(BF16, 256), (FP8, 256), (FP8_BLOCKS, 128)] } else { &[(BF16, 128)] };
        for epilogue in [STORE_BF16, STORE_F32, SWIGLU, ADD_TO_STREAM, GELU] {
            for (m, (operands, n)) in widest.iter().map(|tile| (128, *tile)).chain([(64, (BF16, 32))]) {
                let constants = vec![
                    ("TILE_M", m),
                    ("TILE_N", n),
                    ("EPILOGUE", epilogue),
                    ("OPERANDS", operands),
                    ("BIAS", u32::from(m == 64)),
                ];
                all.push(Variant::with(gemm, constants));
            }
        }
        all
    }

    #[test]
    #[ignore = "needs NVRTC, but no GPU"]
    fn every_kernel_compiles_without_warnings() {
        for (capability, hopper) in [(90, true), (80, false)] {
            let target = Target { capability, multiprocessors: 132, hopper };
            let compile = |(): &mut (), variant: &Variant| {
                let (_, report) = compile(variant, target)?;
                println!("{} {:?}\n{report}", variant.file, variant.constants);
                Ok(report)
            };
            for report in parallel::map(&variants(hopper), usize::MAX, || Ok(()), compile).unwrap() {
                assert!(!report.contains("warning") && !report.contains("Performance Loss"), "{report}");
            }
        }
    }
}
