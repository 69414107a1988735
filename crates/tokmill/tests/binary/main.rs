//! The real binary and the Rust API, on the CPU platform with a tiny random model.

mod api;
mod batch;
mod chat;
#[expect(dead_code, reason = "the server's tests use the rest")]
#[path = "../../../server/tests/http/client.rs"]
mod client;
mod command_lines;
mod commands;
#[cfg(target_os = "linux")]
mod grammars;
mod harness;
mod logs;
mod pipeline;
mod pooling;
mod soak;
mod sparse;
