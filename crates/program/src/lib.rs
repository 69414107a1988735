//! What a model and a platform agree on.
//!
//! A model family emits a [`Program`]: a flat list of coarse [`Op`]s. A [`Platform`] compiles it into a [`Runner`],
//! which executes [`Step`]s. The [`Interpreter`] is the platform that every other one is tested against.

mod cost;
pub mod drafts;
mod host;
mod interpreter;
mod moves;
mod op;
mod platform;
pub mod quant;
mod routes;
mod rows;
pub mod sampler;
pub mod sparse;
mod step;
mod weight;

pub use cost::Cost;
pub use host::{Compute, Host, Role};
pub use interpreter::Interpreter;
pub use moves::{Moves, PlainSlots, Slot, Slots};
pub use op::{Attention, Expert, Op, Program, Rope, Value};
pub use platform::{Batching, Device, Options, Parts, Platform, Precision, Runner, Unavailable};
pub use quant::Quant;
pub use routes::{Routes, Routing};
pub use rows::{RowState, Rows};
pub use step::{
    Admission, KernelTime, Logprobs, MAX_BIASES, MAX_TOP_LOGPROBS, Mask, PAGE_TOKENS, PageId, Pick, Row, Sampling,
    Span, Step, StepOutput, TokenId,
};
pub use weight::{BlockScales, Format, Storage, Weight, fp8_to_f32};
