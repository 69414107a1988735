//! A checkpoint's files: which of them hold the weights, their maps, and JSON settings.

#[cfg(unix)]
mod bus_errors;
pub mod folder;
mod json;
mod mapped;

pub use json::{Json, json_list};
pub use mapped::{FileStamp, Mapped, check_unchanged, map_file};
