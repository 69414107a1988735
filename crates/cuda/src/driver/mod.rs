//! NVIDIA's driver, compiler and collectives, and the kernels that they make of our sources.

mod api;
pub mod device;
pub mod kernels;
mod nccl;
mod nvrtc;
pub mod parallel;
mod search;
mod tables;
pub mod wgmma;

pub use api::{Allocation, Event, Gpu, Graph, Pinned, Reserved, Stream};
pub use kernels::Kernels;
pub use nccl::{Collectives, Communicator};
pub use nvrtc::Nvrtc;
