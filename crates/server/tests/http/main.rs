//! The server on loopback, with a tiny random model whose tokens are bytes.

mod access;
mod agents;
mod anthropic;
mod chat;
mod client;
mod completions;
mod faults;
mod fields;
mod harmony;
mod harness;
mod memory;
mod operations;
mod prompts;
mod refusals;
mod responses;
#[expect(dead_code, reason = "the engine's tests use the rest")]
#[path = "../../../engine/tests/engine/rig.rs"]
mod rig;
mod stored;
mod trainers;
mod web;
