//! The CUDA platform: our own kernels, compiled by NVRTC when a model is loaded.
//!
//! `lower` turns a program into a plan, and `launch` lists that plan's launches for a size of batch; neither needs a
//! device. `run` writes each step's spans and replays those launches as a graph. Each folder imports only from those
//! before it in this order: `abi`, `driver`, `lower`, `launch`, `memory`, `run`.
#![allow(unsafe_code)]

mod abi;
#[cfg(test)]
mod compile_tests;
mod driver;
mod launch;
mod lower;
mod memory;
mod run;

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use tokmill_program::{Extent, Program};
use tokmill_runtime::{
    Batching, Cost, Device, Encoder, Feature, Fusion, Options, Peers, Platform, Runner, StatePages, Unavailable,
};

use crate::abi::{Collective, Ptr, Target};
use crate::driver::device::{gpu, has_nvidia_card, target};
use crate::driver::{Collectives, Communicator, Nvrtc, Stream};
use crate::launch::{Addresses, EncoderLayout, Layout, Size, bucket};
pub use crate::memory::{DeviceBytes, DeviceReader};
use crate::run::CudaEncoder;

/// The first NVIDIA card that `CUDA_VISIBLE_DEVICES` leaves visible.
pub struct Cuda;

/// The launches of a step on an H100, a line each. It needs no GPU.
///
/// The step has `tokens` tokens in `picks` requests, each of which has a long context and samples one token.
pub fn launch_list(program: &Program, options: &Options, tokens: usize, picks: usize) -> Result<String> {
    let layout = Layout::new(program, options, Target::H100, Addresses::UNPLACED, 1)?;
    let decoder = &layout.decoders[0];
    let forward = decoder.forward(Size::with_everything(bucket(tokens)));
    let logits = decoder.logits(bucket(tokens), picks);
    let launches = forward.into_iter().chain(logits).chain(decoder.sample(picks, Ptr::default(), Ptr::default()));
    Ok(launches.map(|launch| format!("{launch}\n")).collect())
}

/// The same for an encoder's batch.
pub fn encoder_launch_list(program: &Program, batch: &Extent) -> Result<String> {
    let (layout, _) = EncoderLayout::new(program, batch, Fusion::On, Target::H100, [1 << 20; 3])?;
    Ok(layout.pass(batch).launches.iter().map(|launch| format!("{launch}\n")).collect())
}

/// A shard that exchanges nothing with the other ranks. Its results mean nothing, but one card can time its kernels.
pub fn compile_lone_shard(shard: &Program, options: &Options) -> Result<Box<dyn Runner>> {
    struct Alone;
    impl Collectives for Alone {
        fn start(&self, _: &[Collective], _: &Stream) -> Result<()> {
            Ok(())
        }
    }
    let gpu = gpu()?;
    Ok(Box::new(run::compile(gpu, target(gpu)?, shard, options, Some(Box::new(Alone)))?))
}

/// The multiplications in a step of about 50 ms on an H100.
const STEP_MULTIPLICATIONS: f32 = 1.8e13;

impl Platform for Cuda {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn features(&self) -> Vec<Feature> {
        [Feature::all(), vec![Feature::Ranks]].concat()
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
        let fitting = (STEP_MULTIPLICATIONS / Cost::new(program, device.break_even).per_token()) as usize;
        let least = device.batching.step_tokens;
        Batching { step_tokens: 1 << fitting.clamp(least, 4 * least).ilog2(), ..device.batching }
    }

    fn compile(&self, program: &Program, options: &Options) -> Result<Box<dyn Runner>> {
        let gpu = gpu()?;
        Ok(Box::new(run::compile(gpu, target(gpu)?, program, options, None)?))
    }

    fn compile_shard(&self, shard: &Program, options: &Options, peers: Arc<dyn Peers>) -> Result<Box<dyn Runner>> {
        let (gpu, rank) = (gpu()?, shard.shard().context("the program is no shard")?.rank);
        let communicator = Box::new(Communicator::new(gpu, rank, &*peers)?);
        Ok(Box::new(run::compile(gpu, target(gpu)?, shard, options, Some(communicator))?))
    }

    fn compile_encoder(&self, program: &Program, largest: &Extent, fusion: Fusion) -> Result<Box<dyn Encoder>> {
        let gpu = gpu()?;
        Ok(Box::new(CudaEncoder::new(gpu, target(gpu)?, program, largest, fusion)?))
    }

    fn state_pages(&self, program: &Program, options: &Options) -> Result<StatePages> {
        let layout = Layout::new(program, options, target(gpu()?)?, Addresses::UNPLACED, 1)?;
        Ok(layout.decoders[0].states.as_ref().map_or(StatePages::default(), |states| states.pages))
    }

    fn runner_bytes(&self, program: &Program, options: &Options, pages: usize) -> Result<u64> {
        let sizes = run::Sizes::of(target(gpu()?)?, program, options)?;
        Ok(sizes.fixed() + pages as u64 * sizes.page)
    }

    fn encoder_bytes(&self, program: &Program, largest: &Extent) -> Result<u64> {
        let (layout, _) = EncoderLayout::new(program, largest, Fusion::On, target(gpu()?)?, [0; 3])?;
        Ok(layout.ends.iter().sum())
    }
}
