//! Runs a plan: fits it to the device, loads it, and submits its launches step by step.

pub mod budget;
mod flight;
mod load;
mod profile;
mod rows;
mod runner;

pub use runner::WgpuRunner;
