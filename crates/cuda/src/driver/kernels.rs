//! From embedded sources to loaded kernels, through a cache on disk.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::{env, fs};

use anyhow::{Context, Result};

use super::api::{Function, Gpu, Module, Stream};
use super::nccl::Collectives;
use super::nvrtc::Nvrtc;
use super::{parallel, tables, wgmma};
use crate::abi;
use crate::abi::{Launch, Target, Variant};

macro_rules! sources {
    ($($file:literal),*) => { [$(($file, include_str!(concat!("../../kernels/", $file)).to_owned())),*] };
}

static SOURCES: LazyLock<Vec<(&str, String)>> = LazyLock::new(|| {
    let written = sources![
        "activations.cuh",
        "adapters.cuh",
        "attention.cuh",
        "attention_cluster.cu",
        "attention_hopper.cu",
        "attention_plain.cu",
        "attention_wide.cu",
        "causal_conv.cu",
        "common.cuh",
        "exchange.cu",
        "experts.cu",
        "fp8.cuh",
        "gated_delta.cu",
        "delta_tile.cuh",
        "gemm.cuh",
        "gemm_hopper.cu",
        "gemm_plain.cu",
        "group_norm.cu",
        "head.cu",
        "hopper.cuh",
        "items.cu",
        "lookup.cu",
        "lossless.cuh",
        "low_bit.cuh",
        "merge.cu",
        "packed.cuh",
        "packed_hopper.cu",
        "packed_plain.cu",
        "packed_rows.cu",
        "pages.cuh",
        "plain.cuh",
        "plan.cu",
        "residual.cuh",
        "given.cuh",
        "ring.cuh",
        "rotate.cu",
        "routing.cuh",
        "row.cuh",
        "rows.cu",
        "rowwise.cu",
        "sample.cu",
        "shrink.cu",
        "slab.cuh",
        "spans.cuh",
        "sparse.cu",
        "state.cu",
        "state.cuh",
        "tensor.cuh",
        "tiles.cuh",
        "wide.cu",
        "windows.cu"
    ];
    let generated = [("abi.cuh", abi::header()), ("tables.cuh", tables::header()), ("wgmma.cuh", wgmma::header())];
    written.into_iter().chain(generated).collect()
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
pub fn compile(variant: &Variant, target: Target) -> Result<(Vec<u8>, String)> {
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
    for launch in launches.into_iter().filter(|launch| launch.collectives().is_none()) {
        let shared_bytes = needed.entry(launch.variant).or_default().entry(launch.entry).or_default();
        *shared_bytes = launch.shared_bytes.max(*shared_bytes);
    }
    needed.into_iter().collect()
}

pub struct Kernels {
    target: Target,
    functions: HashMap<Variant, HashMap<&'static str, Function>>,
    _modules: Vec<Module>,
    /// Those of a rank.
    pub collectives: Option<Box<dyn Collectives>>,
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
        Ok(Self { target, functions, _modules, collectives: None })
    }

    pub fn function(&self, launch: &Launch) -> Function {
        self.functions[&launch.variant][launch.entry]
    }

    /// The first launch waits for all earlier work, so each of them can read the step's plan as soon as it starts.
    pub fn run(&self, stream: &Stream, launches: &[Launch]) -> Result<()> {
        let mut follows_kernel = false;
        for launch in launches {
            match launch.collectives() {
                Some(all) => self.collectives.as_ref().context("a shard has no peers")?.start(all, stream)?,
                None => stream.launch(
                    self.function(launch),
                    launch,
                    self.target.hopper && follows_kernel && !launch.waits,
                )?,
            }
            follows_kernel = launch.collectives().is_none();
        }
        Ok(())
    }
}
