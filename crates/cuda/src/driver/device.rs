//! Finds the card, and chooses its kernel path.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow, bail};

use super::api::Gpu;
use crate::abi::Target;

/// Starting the driver takes a good part of a second, so the process does it once.
pub fn gpu() -> Result<&'static Arc<Gpu>> {
    static OPENED: OnceLock<Result<Arc<Gpu>>> = OnceLock::new();
    OPENED.get_or_init(Gpu::open).as_ref().map_err(|error| anyhow!("{error:#}"))
}

pub fn target(gpu: &Gpu) -> Result<Target> {
    let capability = gpu.capability()?;
    let hopper = match std::env::var("TOKMILL_CUDA_PATH").as_deref() {
        Ok("plain") => false,
        Ok(other) => bail!("TOKMILL_CUDA_PATH is {other:?}; the only path that can be forced is \"plain\""),
        Err(_) => capability == 90,
    };
    Ok(Target { capability, multiprocessors: gpu.multiprocessors()?, shared_bytes: gpu.shared_bytes()?, hopper })
}

pub fn has_nvidia_card() -> bool {
    let says = |device: &Path, file: &str, start: &str| {
        std::fs::read_to_string(device.join(file)).is_ok_and(|text| text.starts_with(start))
    };
    let mut devices = Path::new("/sys/bus/pci/devices").read_dir().into_iter().flatten().flatten().map(|d| d.path());
    Path::new("/dev/nvidiactl").exists() || devices.any(|d| says(&d, "vendor", "0x10de") && says(&d, "class", "0x03"))
}
