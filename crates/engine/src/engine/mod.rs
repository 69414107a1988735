//! What front ends hold: an [`Engine`] to start and submit to, and a [`Generation`] to read.

mod affinity;
mod generation;
mod handle;
mod prepared;
mod replicas;
mod start;
mod submit;

pub use generation::{Delta, Finish, Generation, Record, Usage};
pub use handle::Engine;
pub use prepared::Prepared;
