//! The portable GPU platform: WGSL kernels, which wgpu runs on Vulkan, Metal or DirectX 12.
//!
//! Each folder imports only from those before it in this list:
//!
//! - `kernels` has the sources, and the structs that they share with the host.
//! - `device` chooses and opens the GPU, and compiles kernels.
//! - `plan` describes buffers and launches as plain data.
//! - `lower` turns a program into a plan.
//! - `run` puts a plan on the device, and runs a decoder's steps or an encoder's batches.

mod device;
mod kernels;
mod lower;
mod plan;
mod run;
#[cfg(test)]
mod translation;

use anyhow::{Result, anyhow};
use tokmill_program::{Extent, Program};
use tokmill_runtime::{Batching, Device, Encoder, Feature, Fusion, Options, Platform, Runner, Unavailable};

use crate::device::{Gpu, adapter, memory};
pub use crate::lower::Limits;
use crate::plan::{Capacity, Plan};
use crate::run::{WgpuEncoder, WgpuRunner, budget};

/// The best GPU that wgpu finds.
pub struct Wgpu;

fn chosen() -> Result<&'static wgpu::Adapter> {
    adapter::get().map_err(|why| anyhow!("{}; {}", why.reason, why.remedy))
}

/// What a stage claims of the device's memory. Where that is unknown, there is none to divide.
fn claimed(bytes: u64) -> Result<u64> {
    Ok(memory::of(chosen()?).map_or(0, |_| bytes))
}

impl Wgpu {
    /// Compiles as if the GPU allowed no more than `limits`.
    pub fn compile_within(program: &Program, options: &Options, limits: Limits) -> Result<Box<dyn Runner>> {
        let gpu = Gpu::get(chosen()?)?;
        let plan = budget::fit_decoder(program, options, chosen()?, limits)?;
        Ok(Box::new(gpu.checked(|| WgpuRunner::new(gpu, plan, options))?))
    }

    /// The same for an encoder.
    pub fn compile_encoder_within(
        program: &Program,
        largest: &Extent,
        fusion: Fusion,
        limits: Limits,
    ) -> Result<Box<dyn Encoder>> {
        let gpu = Gpu::get(chosen()?)?;
        let (plan, capacity) = Self::plan_encoder(program, largest, fusion, limits)?;
        Ok(Box::new(gpu.checked(|| WgpuEncoder::new(gpu, program, largest, plan, capacity))?))
    }

    fn plan_encoder(program: &Program, largest: &Extent, fusion: Fusion, limits: Limits) -> Result<(Plan, Capacity)> {
        // Default options need nothing, so this refuses what the ops and weights themselves need, such as FP8.
        Options::new(Batching::new(1, 1, 1), 1, 1).require(program, &Self)?;
        budget::fit_encoder(program, largest, fusion, chosen()?, limits)
    }
}

impl Platform for Wgpu {
    fn name(&self) -> &'static str {
        "wgpu"
    }

    fn features(&self) -> Vec<Feature> {
        vec![
            Feature::Experts,
            Feature::Lookup,
            Feature::Blocks,
            Feature::PartialRope,
            Feature::ValueWidth,
            Feature::CacheGroups,
            Feature::Embeddings,
            Feature::CrossAttention,
            Feature::Encoders,
        ]
    }

    fn probe(&self) -> Result<Device, Unavailable> {
        let adapter = adapter::get()?;
        let info = adapter.get_info();
        let software = if adapter::is_software(adapter) { ", in software" } else { "" };
        let description = format!("{} on {:?}{software}", info.name, info.backend);
        // Matmuls are at full speed well below 512 tokens, and a longer step only makes the other streams wait.
        let mut device = Device::new(description, adapter::identity(adapter), Batching::new(64, 64, 512));
        (device.total_memory, device.free_memory) = memory::of(adapter).unwrap_or_default();
        Ok(device)
    }

    fn is_emulated(&self) -> bool {
        adapter::get().is_ok_and(adapter::is_software)
    }

    fn compile(&self, program: &Program, options: &Options) -> Result<Box<dyn Runner>> {
        Self::compile_within(program, options, Limits::NONE)
    }

    fn compile_encoder(&self, program: &Program, largest: &Extent, fusion: Fusion) -> Result<Box<dyn Encoder>> {
        Self::compile_encoder_within(program, largest, fusion, Limits::NONE)
    }

    fn runner_bytes(&self, program: &Program, options: &Options, pages: usize) -> Result<u64> {
        let plan = budget::fit_decoder(program, options, chosen()?, Limits::NONE)?;
        let fixed_bytes = plan.total_bytes() - (plan.pages * plan.page_bytes) as u64;
        claimed(fixed_bytes + (pages * plan.page_bytes) as u64)
    }

    fn encoder_bytes(&self, program: &Program, largest: &Extent) -> Result<u64> {
        let (plan, _) = Self::plan_encoder(program, largest, Fusion::On, Limits::NONE)?;
        claimed(plan.total_bytes())
    }

    fn uses_host_memory(&self) -> bool {
        adapter::get().is_ok_and(adapter::uses_host_memory)
    }
}
