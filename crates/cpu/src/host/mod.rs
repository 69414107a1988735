//! What the operating system provides: memory and threads.

pub mod disjoint;
pub mod memory;
pub mod threads;
