//! The CUDA platform: our own kernels, compiled by NVRTC when a model is loaded.
//!
//! `fuse` recognises the program's blocks, `layout` gives everything an address, and `pass` lists a step's
//! launches. `runner` writes each step's spans and replays those launches as a graph. Programs without KV have a
//! lowering of their own, in `encoder`, over the same products and attention.
#![allow(unsafe_code)]

mod abi;
mod centre;
mod compile;
mod driver;
mod embeddings;
mod encoder;
mod flight;
mod fuse;
mod groups;
mod heads;
mod kernels;
mod launch;
mod layout;
mod load;
mod matrices;
mod memory;
mod model;
mod mover;
mod nvrtc;
mod parallel;
mod pass;
mod patches;
mod policies;
mod recitals;
mod replay;
mod reports;
mod residence;
mod rows;
mod runner;
mod scratch;
mod spans;
mod sparse;
mod tiling;
mod wgmma;

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow, bail};
use tokmill_program::{Extent, Program};
use tokmill_runtime::{Batching, Cost, Device, Encoder, Feature, Fusion, Options, Platform, Runner, Unavailable};

use crate::centre::centre;
use crate::driver::Gpu;
use crate::encoder::CudaEncoder;
use crate::launch::Target;
use crate::nvrtc::Nvrtc;

/// The first NVIDIA card that `CUDA_VISIBLE_DEVICES` leaves visible.
pub struct Cuda;

/// The launches of a step on an H100, a line each. It needs no GPU.
///
/// The step has `tokens` tokens in `picks` requests, each of which has a long context and samples one token.
pub fn launch_list(program: &Program, options: &Options, tokens: usize, picks: usize) -> Result<String> {
    let layout = layout::Layout::new(&centre(program), options, Target::H100, [1 << 20; 3], 1)?;
    let (placed, tokens) = (&layout.programs[0], pass::bucket(tokens));
    let size =
        pass::Size { tokens, resumes: false, merges: true, selects: true, summarize: sparse::Summarize::AtTheEnd };
    let sample = placed.sample(picks, Default::default(), Default::default());
    let launches = placed.forward(size).into_iter().chain(placed.logits(tokens, picks)).chain(sample);
    Ok(launches.map(|launch| format!("{launch}\n")).collect())
}

/// Starting the driver takes a good part of a second, so the process does it once.
fn gpu() -> Result<&'static Arc<Gpu>> {
    static OPENED: OnceLock<Result<Arc<Gpu>>> = OnceLock::new();
    OPENED.get_or_init(Gpu::open).as_ref().map_err(|error| anyhow!("{error:#}"))
}

fn target(gpu: &Gpu) -> Result<Target> {
    let capability = gpu.capability()?;
    let hopper = match std::env::var("TOKMILL_CUDA_PATH").as_deref() {
        Ok("plain") => false,
        Ok(other) => bail!("TOKMILL_CUDA_PATH is {other:?}; the only path that can be forced is \"plain\""),
        Err(_) => capability == 90,
    };
    Ok(Target { capability, multiprocessors: gpu.multiprocessors()?, hopper })
}

fn has_nvidia_card() -> bool {
    let says = |device: &Path, file: &str, start: &str| {
        std::fs::read_to_string(device.join(file)).is_ok_and(|text| text.starts_with(start))
    };
    let mut devices = Path::new("/sys/bus/pci/devices").read_dir().into_iter().flatten().flatten().map(|d| d.path());
    Path::new("/dev/nvidiactl").exists() || devices.any(|d| says(&d, "vendor", "0x10de") && says(&d, "class", "0x03"))
}

/// The multiplications in a step of about 50 ms on an H100.
const STEP_PRODUCTS: f32 = 1.8e13;

impl Platform for Cuda {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn features(&self) -> Vec<Feature> {
        let lacking = [Feature::Int8Weights, Feature::PartialRope, Feature::ValueWidth, Feature::CacheGroups];
        Feature::all().into_iter().filter(|feature| !lacking.contains(feature)).collect()
    }

    fn probe(&self) -> Result<Device, Unavailable> {
        const DRIVER: &str = "install NVIDIA's driver, version 580 or later, and check CUDA_VISIBLE_DEVICES";
        let lacking =
            |remedy: &'static str| move |error: anyhow::Error| Unavailable::new(format!("{error:#}"), remedy, true);
        let gpu =
            gpu().map_err(|error| Unavailable { hardware_present: has_nvidia_card(), ..lacking(DRIVER)(error) })?;
        let read = || anyhow::Ok((gpu.name()?, gpu.driver_major()?, gpu.memory()?));
        let (name, driver, (free_memory, total_memory)) = read().map_err(lacking(DRIVER))?;
        let target = target(gpu).map_err(lacking("unset the variable"))?;
        let capability = format!("compute capability {}.{}", target.capability / 10, target.capability % 10);
        if target.capability < 80 {
            return Err(lacking("use a card with compute capability 8.0 or later")(anyhow!("{name} has {capability}")));
        }
        if driver < 13 {
            return Err(lacking(DRIVER)(anyhow!("the driver runs CUDA {driver}, and the kernels need CUDA 13")));
        }
        Nvrtc::get().map_err(lacking(
            "run `pip install 'nvidia-cuda-nvrtc==13.0.*'` in the active Python environment, install the CUDA 13 \
             toolkit, or set TOKMILL_NVRTC to the path of libnvrtc.so.13",
        ))?;
        let path = if target.hopper { "Hopper" } else { "plain" };
        let batching = Batching::new(if total_memory > 32 << 30 { 512 } else { 128 }, 128, 2048);
        let description = format!("{name}, {capability}, {path} kernels");
        Ok(Device {
            total_memory,
            free_memory,
            break_even: if target.hopper { 220.0 } else { 64.0 },
            ..Device::new(description, path, batching)
        })
    }

    fn batching(&self, device: &Device, program: &Program) -> Batching {
        // Each step reads every weight, so longer steps are cheaper by the token; but streams pause for a whole step.
        let fitting = (STEP_PRODUCTS / Cost::new(program, device.break_even).per_token()) as usize;
        let least = device.batching.step_tokens;
        Batching { step_tokens: 1 << fitting.clamp(least, 4 * least).ilog2(), ..device.batching }
    }

    fn compile(&self, program: &Program, options: &Options) -> Result<Box<dyn Runner>> {
        let gpu = gpu()?;
        Ok(Box::new(compile::compile(gpu, target(gpu)?, &centre(program), options)?))
    }

    fn compile_encoder(&self, program: &Program, largest: &Extent, _: Fusion) -> Result<Box<dyn Encoder>> {
        let gpu = gpu()?;
        Ok(Box::new(CudaEncoder::new(gpu, target(gpu)?, program, largest)?))
    }

    fn runner_bytes(&self, program: &Program, options: &Options, pages: usize) -> Result<u64> {
        let [weights, scratch, page] = compile::sizes(target(gpu()?)?, &centre(program), options)?;
        Ok(weights + scratch + pages as u64 * page)
    }

    fn encoder_bytes(&self, program: &Program, largest: &Extent) -> Result<u64> {
        Ok(encoder::sizes(target(gpu()?)?, program, largest)?.iter().sum())
    }
}
