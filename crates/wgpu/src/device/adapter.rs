//! Chooses the GPU, without opening it.

use std::env;
use std::sync::OnceLock;

use tokmill_runtime::Unavailable;
use wgpu::{Adapter, Backend, Backends, DeviceType, Instance, InstanceDescriptor, InstanceFlags};

use crate::kernels::{ARGS_BYTES, MAX_BUFFERS, MAX_THREADS, MAX_WORKGROUP_BYTES};

const NAME_VARIABLE: &str = "WGPU_ADAPTER_NAME";
/// Which of several equally good devices, from 0. Each replica gets its own.
const INDEX_VARIABLE: &str = "TOKMILL_DEVICE";

/// Starting the drivers takes a good part of a second, so the process does it once.
pub fn get() -> Result<&'static Adapter, Unavailable> {
    static CHOSEN: OnceLock<Result<Adapter, Unavailable>> = OnceLock::new();
    CHOSEN.get_or_init(choose).as_ref().map_err(Clone::clone)
}

pub fn is_software(adapter: &Adapter) -> bool {
    adapter.get_info().device_type == DeviceType::Cpu
}

pub fn uses_host_memory(adapter: &Adapter) -> bool {
    adapter.get_info().device_type != DeviceType::DiscreteGpu
}

/// Each driver compiles the kernels in its own way, so only equal cards with equal drivers give the same bits.
pub fn identity(adapter: &Adapter) -> &'static str {
    static TEXT: OnceLock<String> = OnceLock::new();
    let info = adapter.get_info();
    TEXT.get_or_init(|| format!("{} {} {} {}", info.backend, info.name, info.driver, info.driver_info))
}

/// The most bytes that a kernel can see of one buffer.
pub fn binding_bytes(adapter: &Adapter) -> usize {
    let limits = adapter.limits();
    limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(i32::MAX as u64) as usize
}

fn choose() -> Result<Adapter, Unavailable> {
    let descriptor =
        InstanceDescriptor { flags: InstanceFlags::empty(), ..InstanceDescriptor::new_without_display_handle() };
    let instance = Instance::new(descriptor.with_env());
    let all = pollster::block_on(instance.enumerate_adapters(Backends::all()));
    let names: Vec<_> = all.iter().map(|adapter| adapter.get_info().name).collect();
    if names.is_empty() {
        let remedy = "install the GPU's driver, on Linux with the Vulkan loader, and check WGPU_BACKEND";
        return Err(Unavailable::new("no Vulkan, Metal or DirectX 12 device was found", remedy, false));
    }

    let wanted = env::var(NAME_VARIABLE).unwrap_or_default();
    let named = all.into_iter().filter(|it| it.get_info().name.to_lowercase().contains(&wanted.to_lowercase()));
    let rank = |adapter: &Adapter| {
        let info = adapter.get_info();
        // Only Vulkan says how much memory there is.
        (is_software(adapter), info.device_type != DeviceType::DiscreteGpu, info.backend != Backend::Vulkan)
    };
    let mut named: Vec<Adapter> = named.collect();
    let best = named.iter().map(rank).min().ok_or_else(|| {
        let remedy = format!("unset it, or set it to a part of one of: {}", names.join(", "));
        Unavailable::new(format!("{NAME_VARIABLE} is {wanted:?}, which no device is called"), remedy, true)
    })?;
    named.retain(|adapter| rank(adapter) == best);
    let index = env::var(INDEX_VARIABLE).unwrap_or("0".into());
    let adapter = index.parse().ok().and_then(|index: usize| named.get(index).cloned()).ok_or_else(|| {
        let reason =
            format!("there is no device {index} ({INDEX_VARIABLE}) among the {} of the best kind", named.len());
        Unavailable::new(reason, "lower that, or --data-parallel-size", true)
    })?;

    let limits = adapter.limits();
    for (what, has, needs) in [
        ("bytes of workgroup memory", limits.max_compute_workgroup_storage_size, MAX_WORKGROUP_BYTES),
        ("threads in a workgroup", limits.max_compute_invocations_per_workgroup, MAX_THREADS),
        ("buffers in a kernel", limits.max_storage_buffers_per_shader_stage, MAX_BUFFERS),
        ("bytes of immediate data", limits.max_immediate_size, ARGS_BYTES),
    ] {
        if (has as usize) < needs {
            let reason = format!("{} allows {has} {what}, and the kernels need {needs}", adapter.get_info().name);
            return Err(Unavailable::new(reason, "update its driver, or use another GPU", !is_software(&adapter)));
        }
    }
    Ok(adapter)
}
