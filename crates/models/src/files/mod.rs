//! A checkpoint's files: which of them hold the weights, their maps, and JSON settings.

#[cfg(unix)]
mod bus_errors;
pub mod folder;
mod json;
mod mapped;

pub use json::Json;
pub use mapped::{FileStamp, Mapped, check_unchanged};
