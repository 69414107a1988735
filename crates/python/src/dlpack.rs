//! Reads a trainer's tensors where they lie, by [DLPack](https://dmlc.github.io/dlpack/latest/c_api.html).
//!
//! A capsule is borrowed and not consumed. So it frees its tensor itself, and only once Python holds the GIL.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tokmill_cuda::DeviceReader;
use tokmill_models::{Dtype, LentTensor};
use tokmill_program::Storage;

const UNVERSIONED: &CStr = c"dltensor";
const VERSIONED: &CStr = c"dltensor_versioned";

// Kinds of device.
const CPU: i32 = 1;
const CUDA: i32 = 2;
const PINNED: i32 = 3;

// Kinds of number.
const INT: u8 = 0;
const UINT: u8 = 1;
const FLOAT: u8 = 2;
const BFLOAT: u8 = 4;
const BOOL: u8 = 6;
const FLOAT8_E4M3FN: u8 = 10;

/// `DLTensor`, with which a `DLManagedTensor` starts.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`. Every major version starts with its number.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager_ctx: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

/// A contiguous tensor, which its capsule keeps alive.
pub struct Exported {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    is_on_device: bool,
    bytes: Bytes,
}

struct Bytes {
    address: usize,
    size: usize,
    _capsule: Py<PyCapsule>,
}

/// Those of a tensor in host memory.
struct HostBytes(Bytes);

impl AsRef<[u8]> for HostBytes {
    fn as_ref(&self) -> &[u8] {
        let Bytes { address, size, .. } = self.0;
        if size == 0 {
            return &[];
        }
        // SAFETY: the capsule keeps a contiguous tensor of this size at this address, which is not null. Its owner is
        // in `update_weights`, whose docs forbid writing to it meanwhile.
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), size) }
    }
}

impl Storage for HostBytes {}

impl Exported {
    pub fn read(name: &str, capsule: &Bound<PyCapsule>) -> Result<Self> {
        Self::describe(name, capsule).with_context(|| format!("cannot use the tensor {name}"))
    }

    fn describe(name: &str, capsule: &Bound<PyCapsule>) -> Result<Self> {
        let tensor = tensor_in(capsule)?;
        let dtype = dtype_of(tensor)?;
        let shape = axes(tensor, tensor.shape).iter().map(|&len| usize::try_from(len));
        let shape = shape.collect::<Result<Vec<_>, _>>()?;
        let mut values = 1;
        let strides = axes(tensor, tensor.strides);
        for (axis, &len) in shape.iter().enumerate().rev() {
            let is_dense = len <= 1 || strides.get(axis).is_none_or(|&stride| stride == values as i64);
            ensure!(is_dense, "it is not contiguous; give a copy in row-major order");
            values *= len;
        }
        let is_on_device = match (tensor.device_type, tensor.device_id) {
            (CPU | PINNED, _) => false,
            (CUDA, 0) => true,
            (CUDA, id) => {
                bail!("it is on cuda:{id}, and the engine has the first visible card; move it there or to the CPU")
            }
            (other, _) => bail!("it is on a device of DLPack's type {other}; move it to the CPU"),
        };
        ensure!(values == 0 || !tensor.data.is_null(), "it has no values of its own; gather a sharded tensor first");
        let value_bytes = dtype.bitsize() / 8;
        let address = tensor.data.expose_provenance() + tensor.byte_offset as usize;
        ensure!(!is_on_device || address.is_multiple_of(value_bytes), "its values are not aligned; give a copy");
        let bytes = Bytes { address, size: values * value_bytes, _capsule: capsule.clone().unbind() };
        Ok(Self { name: name.into(), dtype, shape, is_on_device, bytes })
    }
}

/// It waits until those on the device have been written.
pub fn lend(tensors: Vec<Exported>) -> Result<Arc<[LentTensor]>> {
    let reader = tensors.iter().any(|tensor| tensor.is_on_device).then(DeviceReader::new).transpose()?;
    let lend = |Exported { name, dtype, shape, is_on_device, bytes }| {
        let storage: Arc<dyn Storage> = match reader.as_ref().filter(|_| is_on_device) {
            Some(reader) => Arc::new(reader.bytes(bytes.address as u64, bytes.size, Box::new(bytes))),
            None => Arc::new(HostBytes(bytes)),
        };
        LentTensor { name, dtype, shape, storage }
    };
    Ok(tensors.into_iter().map(lend).collect())
}

fn tensor_in<'a>(capsule: &'a Bound<PyCapsule>) -> Result<&'a Tensor> {
    if let Ok(pointer) = capsule.pointer_checked(Some(UNVERSIONED)) {
        // SAFETY: by the protocol, a capsule of this name owns a `DLManagedTensor` for as long as it lives.
        return Ok(unsafe { pointer.cast().as_ref() });
    }
    let pointer =
        capsule.pointer_checked(Some(VERSIONED)).ok().context("its capsule is not an unused one of DLPack")?;
    // SAFETY: one of this name owns a `DLManagedTensorVersioned`, which starts with its major version.
    let major = unsafe { pointer.cast::<u32>().read() };
    ensure!(major == 1, "it is exported with version {major} of DLPack, and 1 was asked for");
    // SAFETY: as above, and this is the layout of version 1.
    Ok(unsafe { &pointer.cast::<Versioned>().as_ref().tensor })
}

/// The tensor's `shape` or `strides`. Null strides stand for row-major order.
fn axes(tensor: &Tensor, first: *const i64) -> &[i64] {
    if first.is_null() || tensor.ndim <= 0 {
        return &[];
    }
    // SAFETY: both arrays have `ndim` items, and live as long as the tensor.
    unsafe { std::slice::from_raw_parts(first, tensor.ndim as usize) }
}

fn dtype_of(&Tensor { code, bits, lanes, .. }: &Tensor) -> Result<Dtype> {
    Ok(match (code, bits, lanes) {
        (BFLOAT, 16, 1) => Dtype::BF16,
        (FLOAT, 16, 1) => Dtype::F16,
        (FLOAT, 32, 1) => Dtype::F32,
        (FLOAT, 64, 1) => Dtype::F64,
        (FLOAT8_E4M3FN, 8, 1) => Dtype::F8_E4M3,
        (INT, 8, 1) => Dtype::I8,
        (INT, 32, 1) => Dtype::I32,
        (INT, 64, 1) => Dtype::I64,
        (UINT, 8, 1) => Dtype::U8,
        (BOOL, 8, 1) => Dtype::BOOL,
        _ => bail!("its values are of DLPack's type {code} in {bits} bits; give bf16, f16 or f32"),
    })
}
