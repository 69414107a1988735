//! Decides what each step computes.
//!
//! The [`Scheduler`] is a pure state machine: requests, cancels and a step's picks go in, and steps and [`Event`]s come
//! out. It has no clock, thread or I/O, so a seed replays any run of it.

mod job;
mod pool;
mod running;
mod scheduler;
mod sequence;
mod speculation;
#[cfg(test)]
mod tests;
mod tier;

pub use job::{Job, Prompt};
pub use pool::CacheChange;
pub use scheduler::{End, Event, Plan, Scheduler};
pub use sequence::SequenceId;
pub use speculation::Speculation;
pub use tier::{Errand, Traffic};
