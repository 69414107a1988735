//! What a model and a platform agree on.
//!
//! A model family emits a [`Program`]: a flat list of coarse [`Op`]s. A [`Platform`] compiles it into a [`Runner`],
//! which executes [`Step`]s, or if it has no KV into an [`Encoder`]. The [`Interpreter`] is the platform that every other one is tested against.
//!
//! `tokmill::platform` exports part of this crate, which therefore never breaks. `#[doc(hidden)]` marks what is
//! reachable from there but no part of that promise.

mod cost;
pub mod drafts;
mod encoder;
mod features;
mod grid;
mod host;
mod interpreter;
mod moves;
mod op;
mod platform;
mod program;
pub mod quant;
mod routes;
mod rows;
pub mod sampler;
pub mod sparse;
mod step;
mod weight;
mod with;

pub use cost::Cost;
pub use encoder::{Encoder, Extent, Tensor};
pub use features::{Feature, Unsupported};
pub use grid::{Grid, Window};
pub use host::{Compute, Host, Role};
pub use interpreter::Interpreter;
pub use moves::{Moves, PlainSlots, Slot, Slots};
pub use op::{Activation, Affine, Attention, Expert, Op, Rope, Value};
pub use platform::{Batching, Device, Options, Parts, Platform, Precision, Runner, Unavailable};
pub use program::Program;
pub use quant::Quant;
pub use routes::{Routes, Routing};
pub use rows::{RowState, Rows};
pub use step::{
    Admission, Embedding, KernelTime, Logprobs, MAX_BIASES, MAX_TOP_LOGPROBS, Mask, PAGE_TOKENS, PageId, Pick, Row,
    Sampling, Span, Step, StepOutput, TokenId,
};
pub use weight::{BlockScales, Format, Storage, Weight, fp8_to_f32};
