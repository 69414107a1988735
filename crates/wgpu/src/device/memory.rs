//! How much memory a GPU has, which wgpu does not say.

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// Its total and free bytes, if they are known. A GPU without memory of its own has the host's.
pub fn of(adapter: &wgpu::Adapter) -> Option<(u64, u64)> {
    let host = || {
        let system = System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()));
        (system.total_memory(), system.available_memory())
    };
    largest_heap(adapter).or_else(|| (adapter.get_info().device_type == wgpu::DeviceType::IntegratedGpu).then(host))
}

/// Only Vulkan tells it.
#[cfg(any(target_os = "linux", windows))]
#[allow(unsafe_code)]
fn largest_heap(adapter: &wgpu::Adapter) -> Option<(u64, u64)> {
    use ash::vk;

    // SAFETY: the adapter is only read, and nothing of it is destroyed.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let (instance, device) = (adapter.shared_instance(), adapter.raw_physical_device());
    // SAFETY: the device is of this instance, and both live as long as the adapter.
    let memory = unsafe { instance.raw_instance().get_physical_device_memory_properties(device) };
    let heaps = memory.memory_heaps_as_slice().iter().enumerate();
    let local = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let (index, heap) = local.max_by_key(|(_, heap)| heap.size)?;

    let capabilities = adapter.physical_device_capabilities();
    let version = instance.instance_api_version().min(capabilities.properties().api_version);
    if version < vk::API_VERSION_1_1 || !capabilities.supports_extension(ash::ext::memory_budget::NAME) {
        return Some((heap.size, heap.size));
    }
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut query = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
    // SAFETY: as above, and the version and extension that this query needs are there.
    unsafe { instance.raw_instance().get_physical_device_memory_properties2(device, &mut query) };
    Some((heap.size, budget.heap_budget[index].saturating_sub(budget.heap_usage[index])))
}

#[cfg(not(any(target_os = "linux", windows)))]
fn largest_heap(_: &wgpu::Adapter) -> Option<(u64, u64)> {
    None
}
