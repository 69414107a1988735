//! Tensors that a trainer in this process has on the device, as the storage of new weights.
//!
//! `load` arranges their rows where they lie. Only what the host must work on, such as a norm's gains, is copied to it.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use anyhow::Result;
use tokmill_program::{Format, Storage};

use crate::abi::{Launch, Ptr, Variant};
use crate::driver::device::{gpu, target};
use crate::driver::{Allocation, Kernels, Stream};

const THREADS: u32 = 256;
/// Enough to fill any card. More would leave each thread too few values to keep its loads in flight.
const MOST_BLOCKS: usize = 1024;

/// Looks at the tensors of one update, and copies some to the host.
pub struct DeviceReader(Mutex<Reader>);

struct Reader {
    stream: Stream,
    kernels: Kernels,
    /// A word that the kernel sets.
    found: Allocation,
}

/// One tensor.
pub struct DeviceBytes {
    reader: Arc<DeviceReader>,
    address: u64,
    size: usize,
    on_host: OnceLock<Vec<u8>>,
    has_failed: AtomicBool,
    _owner: Box<dyn Send + Sync>,
}

/// `args` are those of `finite.cu`.
fn search(values: usize, args: [u64; 5]) -> Launch {
    let variant = Variant { generated: include_str!("finite.cu").into(), ..Variant::of("generated.cuh") };
    Launch::new(variant, "find_not_finite", values.div_ceil(THREADS as usize).clamp(1, MOST_BLOCKS), THREADS, args)
}

impl DeviceReader {
    /// It waits for the legacy default stream, which must follow the work that writes the tensors. It makes the device
    /// current on this thread.
    pub fn new() -> Result<Arc<Self>> {
        let gpu = gpu()?;
        gpu.wait_for_default_stream()?;
        let kernels = Kernels::load(gpu, target(gpu)?, [search(0, [0; 5])])?;
        let reader = Reader { stream: Stream::new(gpu)?, kernels, found: Allocation::new(gpu, size_of::<u32>())? };
        Ok(Arc::new(Self(reader.into())))
    }

    /// `owner` keeps `size` bytes at `address` on the device, aligned for their values.
    pub fn bytes(self: &Arc<Self>, address: u64, size: usize, owner: Box<dyn Send + Sync>) -> DeviceBytes {
        let (on_host, has_failed) = Default::default();
        DeviceBytes { reader: self.clone(), address, size, on_host, has_failed, _owner: owner }
    }

    fn lock(&self) -> Result<MutexGuard<'_, Reader>> {
        let reader = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        reader.stream.gpu().bind()?;
        Ok(reader)
    }
}

impl AsRef<[u8]> for DeviceBytes {
    /// If the copy fails, they are zeros, and [`Storage::changed_file`] fails the update.
    fn as_ref(&self) -> &[u8] {
        self.on_host.get_or_init(|| {
            let mut bytes = vec![0; self.size];
            let copied = self.reader.lock().and_then(|it| it.stream.download_into(Ptr::new(self.address), &mut bytes));
            if let Err(error) = copied {
                tracing::warn!("a tensor could not be copied from the device: {error:#}");
                self.has_failed.store(true, Relaxed);
            }
            bytes
        })
    }
}

impl Storage for DeviceBytes {
    fn changed_file(&self) -> Option<&Path> {
        self.has_failed.load(Relaxed).then_some(Path::new("a tensor on the device"))
    }

    fn device_address(&self) -> Option<u64> {
        Some(self.address)
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_finite(&self, format: &Format) -> Result<bool> {
        let Some(mask) = format.not_finite_mask() else { return Ok(format.all_finite(self.as_ref())) };
        let Reader { stream, kernels, found } = &*self.reader.lock()?;
        let value_bytes = format.bytes(1);
        let values = self.size / value_bytes;
        let launch = search(values, [self.address, values as u64, value_bytes as u64, mask.into(), found.address()]);
        let (flag, mut word) = (Ptr::new(found.address()), [0; size_of::<u32>()]);
        stream.zero(flag, word.len())?;
        stream.launch(kernels.function(&launch), &launch, false)?;
        stream.download_into(flag, &mut word)?;
        Ok(u32::from_le_bytes(word) == 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi::Target;

    #[test]
    #[ignore = "needs libnvrtc"]
    fn the_search_for_nan_compiles() {
        let (code, _) = crate::driver::kernels::compile(&search(0, [0; 5]).variant, Target::H100).unwrap();
        assert!(!code.is_empty());
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_value_that_is_not_finite_is_found_at_either_end_of_a_tensor() {
        let reader = DeviceReader::new().unwrap();
        let stream = Stream::new(gpu().unwrap()).unwrap();
        const VALUES: usize = 1_000_003;
        for (at, is_finite) in [(None, true), (Some(0), false), (Some(VALUES - 1), false)] {
            let mut values = vec![f32::MAX; VALUES];
            at.into_iter().for_each(|at| values[at] = f32::NEG_INFINITY);
            let memory = Allocation::new(stream.gpu(), 4 * VALUES).unwrap();
            stream.upload(Ptr::new(memory.address()), &values).and_then(|()| stream.wait()).unwrap();
            let bytes = reader.bytes(memory.address(), 4 * VALUES, Box::new(()));
            assert_eq!(bytes.all_finite(&Format::F32).unwrap(), is_finite);
            assert_eq!(Format::F32.all_finite(bytes.as_ref()), is_finite);
        }
    }
}
