//! What a checkpoint's settings mean. Whatever tokmill cannot run faithfully is refused here, by name.

mod decoder;
pub mod generation;
mod overrides;
pub mod processor;
pub mod quantization;
mod rope;
mod schedule;
pub mod whisper_generation;
mod windows;

pub use decoder::{Config, TensorNames};
pub use overrides::ConfigOverrides;
pub use rope::divide_frequencies;
pub use schedule::Schedule;
pub use windows::Windows;
