//! Compiles kernels, each variant once for the process.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use anyhow::{Result, anyhow};
use wgpu::{BindGroupLayout, BufferBindingType, ComputePipeline, Device, ShaderRuntimeChecks};

use super::gpu::Gpu;
use crate::kernels::{ARGS_BYTES, Args, Constants, Kernel};

#[derive(Clone)]
pub struct Pipeline {
    pub compiled: ComputePipeline,
    pub layout: BindGroupLayout,
}

/// Threads that need the same variant wait for one of them to compile it.
type Compiled = Arc<OnceLock<Result<Pipeline, String>>>;

/// A process opens one GPU.
static COMPILED: LazyLock<Mutex<HashMap<(Kernel, Constants), Compiled>>> = LazyLock::new(Mutex::default);

pub fn get(gpu: &Gpu, kernel: &Kernel, constants: &Constants, args: &Args) -> Result<Pipeline> {
    let variant = (kernel.clone(), constants.clone());
    let once = COMPILED.lock().expect("no lookup panics").entry(variant).or_default().clone();
    let pipeline = once.get_or_init(|| {
        let source = kernel.source(constants, args);
        gpu.checked(|| Ok(compile(&gpu.device, &kernel.name, source))).map_err(|error| format!("{error:#}"))
    });
    pipeline.clone().map_err(|error| anyhow!("the {} kernel does not compile: {error}", kernel.name))
}

#[allow(unsafe_code)]
fn compile(device: &Device, name: &str, source: String) -> Pipeline {
    let label = Some(name);
    let bindings = (0..).zip(source.lines().filter(|line| line.starts_with("@group(0)")));
    let entry = |(binding, line): (u32, &str)| {
        let ty = BufferBindingType::Storage { read_only: !line.contains("read_write") };
        let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
        wgpu::BindGroupLayoutEntry { binding, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None }
    };
    let entries = &bindings.map(entry).collect::<Vec<_>>();
    let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries });
    let whole = wgpu::PipelineLayoutDescriptor {
        label,
        bind_group_layouts: &[Some(&layout)],
        immediate_size: ARGS_BYTES as u32,
    };

    let descriptor = wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(source.into()) };
    let checks = ShaderRuntimeChecks { force_loop_bounding: false, ..ShaderRuntimeChecks::checked() };
    // SAFETY: every loop in the kernels counts towards a bound that it does not change, or narrows a range.
    let module = unsafe { device.create_shader_module_trusted(descriptor, checks) };
    let compiled = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: Some(&device.create_pipeline_layout(&whole)),
        module: &module,
        entry_point: None,
        compilation_options: wgpu::PipelineCompilationOptions {
            constants: &[],
            zero_initialize_workgroup_memory: false,
        },
        cache: None,
    });
    Pipeline { compiled, layout }
}
