//! Owned wrappers for the few CUDA driver objects in use.

use std::ffi::{CStr, CString, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::{self, null_mut};
use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use crate::abi::{Launch, Ptr, Shared};

/// Calls the driver, and turns its status into an error that names the call.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: `Gpu::open` has found the library. Every use passes handles that a live wrapper owns, and host
        // pointers to values or slices, of the stated size, that outlive the call.
        check(stringify!($function), unsafe { sys::$function($($argument),*) })
    };
}

fn check(function: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(anyhow!("{function} failed with {status:?}")) }
}

/// Defines the owner of a driver handle.
macro_rules! owner {
    ($(#[$doc:meta])* $name:ident($handle:ty), $destroy:ident) => {
        $(#[$doc])*
        pub struct $name {
            handle: $handle,
            gpu: Arc<Gpu>,
        }

        // SAFETY: driver handles may be used from any thread.
        unsafe impl Send for $name {}

        impl Drop for $name {
            fn drop(&mut self) {
                // An error here follows one that has been reported.
                let _ = self.gpu.bind().and_then(|()| call!($destroy(self.handle)));
            }
        }
    };
}

pub fn is_installed() -> bool {
    // SAFETY: loading the driver's library has no preconditions.
    unsafe { sys::is_culib_present() }
}

/// The first visible device, with its primary context.
pub struct Gpu {
    device: sys::CUdevice,
    context: sys::CUcontext,
}

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

impl Gpu {
    pub fn open() -> Result<Arc<Self>> {
        anyhow::ensure!(is_installed(), "the NVIDIA driver's library (libcuda) was not found");
        let (mut device, mut context) = (0, null_mut());
        call!(cuInit(0))?;
        call!(cuDeviceGet(&mut device, 0))?;
        call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        Ok(Arc::new(Self { device, context }))
    }

    /// Makes the context current on this thread, as every other call requires.
    pub fn bind(&self) -> Result<()> {
        call!(cuCtxSetCurrent(self.context))
    }

    pub fn name(&self) -> Result<String> {
        let mut name = [0u8; 256];
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, self.device))?;
        Ok(CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned())
    }

    /// The newest CUDA major version that the driver runs.
    pub fn driver_major(&self) -> Result<u32> {
        let mut version = 0;
        call!(cuDriverGetVersion(&mut version))?;
        Ok(version as u32 / 1000)
    }

    fn attribute(&self, attribute: Attribute) -> Result<u32> {
        let mut value = 0;
        call!(cuDeviceGetAttribute(&mut value, attribute, self.device))?;
        Ok(value as u32)
    }

    /// As one number: 90 for 9.0.
    pub fn capability(&self) -> Result<u32> {
        let major = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok(10 * major + self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
    }

    pub fn multiprocessors(&self) -> Result<u32> {
        self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    }

    pub fn shared_bytes(&self) -> Result<u32> {
        self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    }

    /// The description of ordinary memory on this device.
    fn plain_memory(&self) -> sys::CUmemAllocationProp {
        // SAFETY: zero is a value of every field: the invalid or empty kind, a null pointer, and no flags.
        let mut kind: sys::CUmemAllocationProp = unsafe { MaybeUninit::zeroed().assume_init() };
        kind.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        kind.location =
            sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: self.device };
        kind
    }

    /// Waits for what other libraries have put on the legacy default stream. Our own streams do not follow that one.
    pub fn wait_for_default_stream(&self) -> Result<()> {
        self.bind()?;
        call!(cuStreamSynchronize(null_mut()))
    }

    /// Free and total bytes.
    pub fn memory(&self) -> Result<(u64, u64)> {
        let (mut free, mut total) = (0, 0);
        self.bind()?;
        call!(cuMemGetInfo_v2(&mut free, &mut total))?;
        Ok((free as u64, total as u64))
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let _ = call!(cuDevicePrimaryCtxRelease_v2(self.device));
    }
}

owner!(
    /// Device memory.
    Allocation(sys::CUdeviceptr),
    cuMemFree_v2
);

impl Allocation {
    pub fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        let mut handle = 0;
        call!(cuMemAlloc_v2(&mut handle, bytes))?;
        Ok(Self { handle, gpu: gpu.clone() })
    }

    pub fn address(&self) -> u64 {
        self.handle
    }
}

/// Device addresses that stay fixed while the memory behind them comes and goes.
pub struct Reserved {
    address: sys::CUdeviceptr,
    bytes: usize,
    is_backed: bool,
    gpu: Arc<Gpu>,
}

impl Reserved {
    /// It has no memory yet.
    pub fn new(gpu: &Arc<Gpu>, bytes: u64) -> Result<Self> {
        let (mut address, mut unit) = (0, 0);
        let recommended = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
        call!(cuMemGetAllocationGranularity(&mut unit, &gpu.plain_memory(), recommended))?;
        let bytes = (bytes as usize).next_multiple_of(unit);
        call!(cuMemAddressReserve(&mut address, bytes, 0, 0, 0))?;
        Ok(Self { address, bytes, is_backed: false, gpu: gpu.clone() })
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_backed(&self) -> bool {
        self.is_backed
    }

    /// Puts memory behind the addresses. It may hold anything.
    pub fn back(&mut self) -> Result<()> {
        let (mut memory, kind) = (0, self.gpu.plain_memory());
        call!(cuMemCreate(&mut memory, self.bytes, &kind, 0))?;
        let mapped = call!(cuMemMap(self.address, self.bytes, 0, memory, 0));
        self.is_backed = mapped.is_ok();
        // The mapping alone now keeps the memory.
        mapped.and(call!(cuMemRelease(memory)))?;
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        call!(cuMemSetAccess(self.address, self.bytes, &sys::CUmemAccessDesc { location: kind.location, flags }, 1))
    }

    /// Gives the memory back to the driver, if it has any. No work may be using it.
    pub fn release(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_backed) { call!(cuMemUnmap(self.address, self.bytes)) } else { Ok(()) }
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        // An error here follows one that has been reported.
        let _ = self
            .gpu
            .bind()
            .and_then(|()| self.release())
            .and_then(|()| call!(cuMemAddressFree(self.address, self.bytes)));
    }
}

owner!(HostAllocation(*mut c_void), cuMemFreeHost);

/// Host memory that kernels can address. Its user keeps host and device from touching one part at the same time.
pub struct Pinned<T> {
    memory: HostAllocation,
    first: Ptr<T>,
    len: usize,
}

// SAFETY: through a shared reference, the host only reads it, unless a caller of `write_shared` vouches for that.
unsafe impl<T: Sync> Sync for Pinned<T> {}

impl<T: Shared> Pinned<T> {
    pub fn new(gpu: &Arc<Gpu>, len: usize) -> Result<Self> {
        let mut handle = null_mut();
        call!(cuMemAllocHost_v2(&mut handle, len * size_of::<T>()))?;
        // With unified addressing, the device sees it at the host's address.
        Ok(Self { memory: HostAllocation { handle, gpu: gpu.clone() }, first: Ptr::new(handle as u64), len })
    }

    pub fn ptr(&self) -> Ptr<T> {
        self.first
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Stores `values`, of any type, from element `index` on.
    pub fn write<V: Shared>(&mut self, index: usize, values: &[V]) {
        // SAFETY: the borrow keeps all others out.
        unsafe { self.write_shared(index, values) }
    }

    /// # Safety
    ///
    /// No other thread may read or write these elements meanwhile.
    pub unsafe fn write_shared<V: Shared>(&self, index: usize, values: &[V]) {
        assert!(index * size_of::<T>() + size_of_val(values) <= self.len * size_of::<T>());
        // SAFETY: the range is inside the allocation, which no reference points into.
        unsafe {
            let to = self.memory.handle.cast::<T>().add(index).cast::<u8>();
            ptr::copy_nonoverlapping(values.as_ptr().cast(), to, size_of_val(values));
        }
    }

    /// Fills `to` from element `index` on.
    pub fn read_into(&self, index: usize, to: &mut [T]) {
        assert!(index + to.len() <= self.len);
        // SAFETY: the elements are inside the allocation, which `to` is not, and any bits are a `Shared` value.
        unsafe { ptr::copy_nonoverlapping(self.memory.handle.cast::<T>().add(index), to.as_mut_ptr(), to.len()) }
    }

    pub fn read(&self, range: Range<usize>) -> Vec<T>
    where
        T: Default,
    {
        let mut values = vec![T::default(); range.len()];
        self.read_into(range.start, &mut values);
        values
    }
}

owner!(Module(sys::CUmodule), cuModuleUnload);

/// A kernel. It is launched only while its module is loaded.
#[derive(Clone, Copy)]
pub struct Function(sys::CUfunction);

// SAFETY: driver handles may be used from any thread.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Module {
    pub fn load(gpu: &Arc<Gpu>, cubin: &[u8]) -> Result<Self> {
        let mut handle = null_mut();
        call!(cuModuleLoadData(&mut handle, cubin.as_ptr().cast()))?;
        Ok(Self { handle, gpu: gpu.clone() })
    }

    pub fn function(&self, name: &str, shared_bytes: u32) -> Result<Function> {
        use sys::CUfunction_attribute::*;
        let (mut function, name) = (null_mut(), CString::new(name)?);
        call!(cuModuleGetFunction(&mut function, self.handle, name.as_ptr()))?;
        call!(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes as i32))?;
        // Kernels can share a multiprocessor only if they agree on how its memory is divided.
        call!(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100))?;
        Ok(Function(function))
    }
}

owner!(Event(sys::CUevent), cuEventDestroy_v2);

impl Event {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let mut handle = null_mut();
        call!(cuEventCreate(&mut handle, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
        Ok(Self { handle, gpu: gpu.clone() })
    }

    pub fn wait(&self) -> Result<()> {
        call!(cuEventSynchronize(self.handle))
    }

    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: `Gpu::open` has found the library, and the handle is this owner's.
        let status = unsafe { sys::cuEventQuery(self.handle) };
        if status == CUresult::CUDA_ERROR_NOT_READY { Ok(false) } else { check("cuEventQuery", status).map(|()| true) }
    }
}

owner!(Graph(sys::CUgraphExec), cuGraphExecDestroy);
owner!(Stream(sys::CUstream), cuStreamDestroy_v2);

impl Stream {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let mut handle = null_mut();
        gpu.bind()?;
        call!(cuStreamCreate(&mut handle, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        Ok(Self { handle, gpu: gpu.clone() })
    }

    /// For another library to put work on it.
    pub(super) fn handle(&self) -> *mut c_void {
        self.handle.cast()
    }

    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.gpu
    }

    pub fn wait(&self) -> Result<()> {
        call!(cuStreamSynchronize(self.handle))
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        call!(cuEventRecord(event.handle, self.handle))
    }

    /// Copies between device or pinned memory.
    pub fn copy<T>(&self, to: Ptr<T>, from: Ptr<T>, count: usize) -> Result<()> {
        call!(cuMemcpyAsync(to.0, from.0, count * size_of::<T>(), self.handle))
    }

    /// From ordinary memory, which the driver has finished reading when this returns.
    pub fn upload<T: Shared>(&self, to: Ptr<T>, values: &[T]) -> Result<()> {
        call!(cuMemcpyHtoDAsync_v2(to.0, values.as_ptr().cast(), size_of_val(values), self.handle))
    }

    /// Waits for the values.
    pub fn download(&self, from: Ptr<f32>, count: usize) -> Result<Vec<f32>> {
        let mut values = vec![0.0; count];
        let copied = call!(cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), from.0, 4 * count, self.handle));
        self.wait().and(copied).map(|()| values)
    }

    /// The same for bytes.
    pub fn download_into(&self, from: Ptr<u8>, to: &mut [u8]) -> Result<()> {
        let copied = call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from.0, to.len(), self.handle));
        self.wait().and(copied)
    }

    /// Later work on this stream waits for what the event last recorded.
    pub fn follow(&self, event: &Event) -> Result<()> {
        call!(cuStreamWaitEvent(self.handle, event.handle, 0))
    }

    /// Many copies between device or pinned memory, in no particular order.
    pub fn copy_all(&self, mut to: Vec<u64>, mut from: Vec<u64>, mut bytes: Vec<usize>) -> Result<()> {
        assert!(to.len() == from.len() && to.len() == bytes.len());
        let nowhere = sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_INVALID, id: 0 };
        let mut how = sys::CUmemcpyAttributes {
            srcAccessOrder: sys::CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
            srcLocHint: nowhere,
            dstLocHint: nowhere,
            flags: sys::CUmemcpyFlags::CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE as u32,
        };
        let (count, [to, from]) = (to.len(), [&mut to, &mut from].map(|all| all.as_mut_ptr()));
        if count == 0 {
            return Ok(());
        }
        call!(cuMemcpyBatchAsync_v2(to, from, bytes.as_mut_ptr(), count, &mut how, &mut 0, 1, self.handle))
    }

    pub fn zero(&self, to: Ptr<u8>, bytes: usize) -> Result<()> {
        call!(cuMemsetD8Async(to.0, 0, bytes, self.handle))
    }

    /// With `early`, the kernel may start before the one in front of it ends; see `await_inputs` in `common.cuh`.
    pub fn launch(&self, function: Function, launch: &Launch, early: bool) -> Result<()> {
        use sys::CUlaunchAttributeID::*;
        let attribute = |id, words: [u32; 3]| {
            let mut value = MaybeUninit::<sys::CUlaunchAttributeValue>::zeroed();
            // SAFETY: the union is plain integers, and both members in use start with these words.
            let value = unsafe {
                value.as_mut_ptr().cast::<[u32; 3]>().write(words);
                value.assume_init()
            };
            sys::CUlaunchAttribute { id, pad: [0; 4], value }
        };
        let mut attributes = Vec::new();
        attributes.extend(early.then(|| attribute(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, [1, 0, 0])));
        if launch.cluster > 1 {
            attributes.push(attribute(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, [launch.cluster, 1, 1]));
        }
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0],
            gridDimY: launch.grid[1],
            gridDimZ: 1,
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes,
            hStream: self.handle,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let mut arguments = [ptr::from_ref(&*launch.args).cast::<c_void>().cast_mut()];
        call!(cuLaunchKernelEx(&config, function.0, arguments.as_mut_ptr(), null_mut()))
            .with_context(|| format!("launching {}", launch.name))
    }

    /// Records the work that `enqueue` puts on this stream, instead of running it.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (mut graph, mut handle) = (null_mut(), null_mut());
        call!(cuStreamBeginCapture_v2(self.handle, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
        let enqueued = enqueue();
        enqueued.and(call!(cuStreamEndCapture(self.handle, &mut graph)))?;
        let instantiated = call!(cuGraphInstantiateWithFlags(&mut handle, graph, 0));
        instantiated.and(call!(cuGraphDestroy(graph)))?;
        Ok(Graph { handle, gpu: self.gpu.clone() })
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        call!(cuGraphLaunch(graph.handle, self.handle))
    }
}
