//! Runs a plan: fits it to the device, loads it, and submits its launches for each step or batch.

pub mod budget;
mod encoder;
mod flight;
mod load;
mod pass;
mod profile;
mod rows;
mod runner;
mod vectors;

pub use encoder::WgpuEncoder;
pub use runner::WgpuRunner;
