//! The text routes. A dialect translates its body to the frontend's query, and has a `Writer` that prints the reply.

pub mod anthropic;
mod files;
pub mod generate;
pub mod openai;
pub mod prompts;
mod read;
pub mod responses;
pub mod tokenize;
mod unsupported;
mod writer;
