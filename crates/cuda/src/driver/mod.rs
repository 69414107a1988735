//! NVIDIA's driver and compiler, and the kernels that they make of our sources.

mod api;
pub mod device;
pub mod kernels;
mod nvrtc;
pub mod parallel;
mod tables;
pub mod wgmma;

pub use api::{Allocation, Event, Gpu, Graph, Pinned, Reserved, Stream};
pub use kernels::Kernels;
pub use nvrtc::Nvrtc;
