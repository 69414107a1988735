//! What can be set, and what the settings come to for one model on one device.

mod config;
mod lora;
mod sparse;
mod speculative;

pub(crate) use config::usable_vocab;
pub use config::{Config, Info, Policy};
pub use lora::{AdapterSource, LoraConfig};
pub use sparse::{Attend, SparseConfig, SparseSettings};
pub use speculative::SpeculativeConfig;
pub use tokmill_models::Generation as SamplingDefaults;
