//! A conversation or prompt in, a parsed reply out. The server, `run-batch`, `tokmill chat`, Rust and Python all take
//! this one path, which knows nothing of HTTP.
//!
//! | Step | Module |
//! |---|---|
//! | A caller builds a [`Query`] | `query` |
//! | Its images are decoded, and its audio becomes text | `attachments` |
//! | It is rendered, tokenized and checked, which gives the engine's request | `validate` |
//! | The engine's tokens become reasoning, text and tool calls: a [`Reply`] | `reply` |
//! | The text may be spoken as it comes | [`speech`] |
//!
//! [`Frontend::generate`] runs the steps in order, and is the place to start reading. Embedders, rerankers and classifiers
//! have a shorter path of their own, in [`pooling`].

mod attachments;
mod config;
mod encode;
mod error;
mod frontend;
mod generate;
pub mod limits;
mod overrides;
pub mod pooling;
mod query;
mod reply;
pub mod speech;
mod validate;
pub mod workers;

pub use config::ModelConfig;
pub use error::shorten;
pub use frontend::Frontend;
pub use overrides::SamplingOverrides;
pub use query::{
    Conversation, Fields, Input, JsonSchema, Prompt, Query, ResponseFormat, Side, TextOr, function_call, function_tool,
    number, seed, seed_or_fresh, switch,
};
pub use reply::{Kind, Output, Part, Reply, unix_time};
