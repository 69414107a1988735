//! NVIDIA's collectives, loaded from wherever the user has them. They carry what the ranks of a model exchange.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow, bail};
use libloading::Library;
use tokmill_runtime::Peers;

use super::api::{Allocation, Gpu, Stream};
use super::search::Search;
use crate::abi::{Collective, Element, Ptr};

const SEARCH: Search = Search { variable: "TOKMILL_NCCL", package: "nvidia/nccl/lib", file: "libnccl.so.2" };
const REMEDY: &str = "run `pip install nvidia-nccl-cu13` in the active Python environment, or set TOKMILL_NCCL to the \
                      path of libnccl.so.2";

// From nccl.h.
const UINT8: c_int = 1;
const UINT64: c_int = 5;
const FLOAT32: c_int = 7;
const BFLOAT16: c_int = 9;
const SUM: c_int = 0;

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

type Handle = *mut c_void;

/// A rank's way to the others.
pub trait Collectives: Send + Sync {
    /// Starts all of these together. Every rank starts the same ones in the same order.
    fn start(&self, collectives: &[Collective], stream: &Stream) -> Result<()>;
}

/// Calls an NCCL function, given its C parameters, and turns its status into an error that names the call.
macro_rules! call {
    ($name:literal $(, $argument:expr => $type:ty)*) => {{
        // SAFETY: the types are those of nccl.h. Every host pointer outlives the call, and device addresses are of
        // memory that the runner holds for as long as its streams run.
        let status = unsafe { library()?.get::<unsafe extern "C" fn($($type),*) -> c_int>($name)?($($argument),*) };
        check($name, status)
    }};
}

fn library() -> Result<&'static Library> {
    static LOADED: OnceLock<Result<Library>> = OnceLock::new();
    let loaded = LOADED.get_or_init(|| SEARCH.open().map(|(library, _)| library));
    loaded.as_ref().map_err(|error| anyhow!("several ranks need NCCL, which {error}; {REMEDY}"))
}

fn check(function: &str, status: c_int) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: the type is that of nccl.h, and the function returns a static string.
    let text = unsafe {
        CStr::from_ptr(library()?.get::<unsafe extern "C" fn(c_int) -> *const c_char>("ncclGetErrorString")?(status))
    };
    bail!("{function} failed: {}; NCCL_DEBUG=WARN has NCCL say more", text.to_string_lossy())
}

pub struct Communicator(Handle);

// SAFETY: a communicator may be used from any thread, one at a time, and only the runner that owns it uses it.
unsafe impl Send for Communicator {}
// SAFETY: the same.
unsafe impl Sync for Communicator {}

impl Communicator {
    /// All ranks call it at once.
    pub fn new(gpu: &Arc<Gpu>, rank: usize, peers: &dyn Peers) -> Result<Self> {
        let mut id = UniqueId([0; 128]);
        gpu.bind()?;
        if rank == 0 {
            call!("ncclGetUniqueId", &mut id => *mut UniqueId)?;
        }
        let ids = peers.all_gather(id.0.into())?;
        let id = UniqueId(ids[0][..].try_into().context("the first rank has sent no id")?);
        let (mut handle, ranks) = (null_mut(), ids.len());
        call!("ncclCommInitRank", &mut handle => *mut Handle, ranks as c_int => c_int, id => UniqueId, rank as c_int => c_int)?;
        let communicator = Self(handle);

        // NCCL links the ranks at its first collectives. That takes memory, and may fail, so it is done before any step.
        const BYTES: usize = 1 << 20;
        let (stream, memory) = (Stream::new(gpu)?, Allocation::new(gpu, ranks * BYTES)?);
        let all = Ptr::new(memory.address());
        let gather = Collective::AllGather { from: all.at(rank * BYTES), to: all, bytes: BYTES };
        communicator
            .start(&[gather, Collective::AllReduce { values: all, element: Element::U64, count: 8 }], &stream)?;
        stream.wait().map(|()| communicator)
    }

    fn start_one(&self, collective: Collective, stream: &Stream) -> Result<()> {
        match collective {
            Collective::AllGather { from, to, bytes } => call!(
                "ncclAllGather", from.0 => u64, to.0 => u64, bytes => usize, UINT8 => c_int, self.0 => Handle,
                stream.handle() => Handle
            ),
            Collective::AllReduce { values, element, count } => {
                let element = match element {
                    Element::Bf16 => BFLOAT16,
                    Element::F32 => FLOAT32,
                    Element::U64 => UINT64,
                };
                call!(
                    "ncclAllReduce", values.0 => u64, values.0 => u64, count => usize, element => c_int, SUM => c_int,
                    self.0 => Handle, stream.handle() => Handle
                )
            }
        }
    }

    fn abort(&self) -> Result<()> {
        call!("ncclCommAbort", self.0 => Handle)
    }
}

impl Collectives for Communicator {
    fn start(&self, collectives: &[Collective], stream: &Stream) -> Result<()> {
        call!("ncclGroupStart")?;
        let started = collectives.iter().try_for_each(|&collective| self.start_one(collective, stream));
        started.and(call!("ncclGroupEnd"))
    }
}

impl Drop for Communicator {
    /// The graphs that it is in must be gone.
    fn drop(&mut self) {
        // Unlike destroying it, this does not wait for ranks that may have died.
        let _ = self.abort();
    }
}
