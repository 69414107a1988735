//! KV transfers between workers.
//!
//! `peers` is what the server sees. Below it, `producer` is the prefill worker's part and `consumer` the decode
//! worker's. Both use `worker`, which is what they have in common, and exchange `messages`.

mod consumer;
mod messages;
mod peers;
mod producer;
mod worker;

pub use peers::{KvTransferParams, LeaseId, Peers, PromptHash};
