//! The CPU platform.
//!
//! Each folder imports only from those below it in this table.
//!
//! | Module | Job |
//! |---|---|
//! | [`platform`] | Chooses the kernel path and the threads, and sizes the KV pool |
//! | [`run`] | Executes a plan for a decoder's steps or an encoder's items |
//! | [`compile`] | Lowers a program to a plan, and loads its weights |
//! | [`ops`] | Cuts each op into tasks |
//! | [`kernels`] | The two matmuls, on each instruction set |
//! | [`layout`] | How activations, weights and KV lie in memory. Activations are f32 between ops |
//! | [`host`] | Memory and threads |

#![allow(unsafe_code, rustdoc::private_intra_doc_links)]

mod compile;
mod host;
mod kernels;
mod layout;
mod ops;
mod platform;
mod run;

pub use kernels::paths::Kernels;
pub use platform::{Cpu, CpuWith};

const _: () = assert!(cfg!(target_endian = "little"), "checkpoint values are used as they are stored");
