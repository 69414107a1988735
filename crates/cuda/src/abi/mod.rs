//! What the host and the kernels share: addresses, argument structs, and a launch as plain data.

mod collective;
mod launch;
mod ptr;
mod shared;
mod structs;

pub use collective::{Collective, Element};
pub use launch::{Launch, Target, Variant};
pub use ptr::Ptr;
pub use shared::Shared;
pub use structs::*;
