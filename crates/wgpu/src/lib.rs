//! The portable GPU platform: WGSL kernels, which wgpu runs on Vulkan, Metal or DirectX 12.
//!
//! Each folder imports only from those before it in this list:
//!
//! - `kernels` has the sources, and the structs that they share with the host.
//! - `device` chooses and opens the GPU, and compiles kernels.
//! - `plan` describes buffers and launches as plain data.
//! - `lower` turns a program into a plan.
//! - `run` puts a plan on the device, and runs steps.

mod device;
mod kernels;
mod lower;
mod plan;
mod run;
#[cfg(test)]
mod translation;

use anyhow::{Result, anyhow};
use tokmill_program::Program;
use tokmill_runtime::{Batching, Device, Feature, Options, Platform, Runner, Unavailable};

use crate::device::{Gpu, adapter, memory};
use crate::run::{WgpuRunner, budget};

/// The best GPU that wgpu finds.
pub struct Wgpu;

impl Wgpu {
    /// Compiles as if a binding could hold only this much of a matrix, or of a layer's KV.
    pub fn compile_in_pieces(program: &Program, options: &Options, piece_bytes: usize) -> Result<Box<dyn Runner>> {
        let adapter = adapter::get().map_err(|why| anyhow!("{}; {}", why.reason, why.remedy))?;
        let gpu = Gpu::get(adapter)?;
        let plan = budget::fit(program, options, adapter, piece_bytes)?;
        Ok(Box::new(gpu.checked(|| WgpuRunner::new(gpu, plan, options))?))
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
        Self::compile_in_pieces(program, options, usize::MAX)
    }
}
