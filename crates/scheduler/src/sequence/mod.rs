//! One choice of a request: its tokens, and while it runs, its row and pages.

mod adapter;
mod job;
mod page_tables;
mod recurrence;
mod running;
mod scoring;
mod state;

pub use adapter::NamedAdapter;
pub use job::{Job, Prompt};
pub(crate) use running::{Budget, Running};
pub(crate) use state::Sequence;
pub use state::SequenceId;
