//! Decides what each step computes.
//!
//! The [`Scheduler`] is a pure state machine: requests, cancels and a step's results go in, and steps and [`Event`]s
//! come out. It has no clock, thread or I/O, so a seed replays any run of it.
//!
//! Each folder imports only from those after it: `scheduler` has the queues and the rules that fill a step, `sequence`
//! the state of one choice of a request, and `cache` the KV pages.

mod cache;
mod scheduler;
mod sequence;
mod speculation;
#[cfg(test)]
mod tests;

pub use cache::{CacheChange, CacheGroups, PageScores, Traffic, TransferTask};
pub use scheduler::{AdapterNames, End, Event, Plan, Scheduler};
pub use sequence::{Job, NamedAdapter, Prompt, SequenceId};
pub use speculation::Speculation;
