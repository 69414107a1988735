//! What a checkpoint's settings mean. Whatever tokmill cannot run faithfully is refused here, by name.

pub mod classes;
mod decoder;
pub mod generation;
mod layer_kinds;
pub mod modules;
mod overrides;
pub mod processor;
pub mod quantization;
mod rope;
mod schedule;
pub mod whisper_generation;
mod windows;

pub use decoder::{Config, GLOBAL_HEADS, TensorNames};
pub use layer_kinds::layer_kinds;
pub use overrides::ConfigOverrides;
pub use rope::{Ropes, axial_rope, divide_frequencies, read as ropes, yarn_score_factor};
pub use schedule::Schedule;
pub use windows::Windows;
