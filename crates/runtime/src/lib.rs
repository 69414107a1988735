//! What the engine and a platform agree on, and the host logic that all platforms share.
//!
//! A [`Platform`] compiles a program into a [`Runner`], which executes [`Step`]s, or if it has no KV into an [`Encoder`].
//! The [`Interpreter`] is the platform that every other one is tested against.

mod adapters;
pub mod buffers;
mod cost;
pub mod drafts;
mod embedding;
mod encoder;
mod exp;
mod features;
pub mod head;
mod host;
mod interpreter;
mod logprobs;
mod moves;
mod options;
mod platform;
mod pool;
mod routes;
mod routing;
mod row;
mod rows;
pub mod sampler;
pub mod sparse;
mod state;
mod step;

pub use adapters::{AdapterLimits, AdapterSlot};
pub use cost::Cost;
pub use embedding::{Coordinates, Embedding};
pub use encoder::{Encoder, Tensor};
pub use exp::exp;
pub use features::{Feature, Unsupported};
pub use host::{Compute, Host, Role};
pub use interpreter::Interpreter;
pub use moves::{Moves, PlainSlots, Slot, Slots};
pub use options::{Batching, Fusion, Options, Precision};
pub use platform::{Device, Parts, Peers, Platform, Runner, Unavailable, require_encoder};
pub use pool::{PoolBudget, gib};
pub use routes::Routes;
pub use routing::Routing;
pub use row::{PageTables, RowState};
pub use rows::Rows;
pub use state::{Replay, RowRecurrence, StatePages};
pub use step::{
    Admission, Draft, KernelTime, Logprobs, MAX_BIASES, MAX_SNAPSHOTS, MAX_TOP_LOGPROBS, Mask, PageId, Pick, Row,
    Sampling, Snapshot, Span, Step, StepOutput, Verdict,
};
