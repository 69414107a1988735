//! Takes the device's memory, fills it with weights and adapters, and moves pages to and from the host.

mod adapters;
mod lent;
mod load;
mod lossless;
mod low_bit;
mod mover;
mod residence;
#[cfg(test)]
mod tests;

pub use adapters::AdapterLoader;
pub use lent::{DeviceBytes, DeviceReader};
pub use load::{WideBits, load, load_with_kernels};
pub use mover::Mover;
pub use residence::{Offloaded, Residence};
