//! Runs a model for many requests at once.
//!
//! [`Engine::submit`] validates a [`Request`] and returns its [`Generation`], a stream of [`Delta`]s. One thread runs
//! the step loop and handles token ids alone. Hashing, grammars and text are the work of other threads.

mod compiles;
mod config;
mod control;
mod engine;
mod error;
mod generation;
mod guide;
mod identity;
mod ledger;
mod mailbox;
mod masks;
mod prepared;
mod request;
mod shared;
mod sparse;
mod speculative;
mod stats;
mod threads;
mod trace;
mod transfer;
mod worker;

pub use config::{Config, Info, Policy};
pub use control::{Control, InFlight, Status, Weights};
pub use engine::Engine;
pub use error::{Error, catch_panic};
pub use generation::{Delta, Finish, Generation, Record, Usage};
pub use guide::Rule;
pub use identity::Identity;
pub use prepared::Prepared;
pub use request::{MAX_BAD_WORDS, MAX_CHOICES, MAX_STOP_BYTES, MAX_STOPS, Prompt, Request, Tenant};
pub use sparse::{Attend, SparseConfig, SparseSettings};
pub use speculative::SpeculativeConfig;
pub use stats::{Histogram, Stats};
pub use tokmill_models::Generation as SamplingDefaults;
pub use tokmill_program::{PAGE_TOKENS, TokenId};
pub use tokmill_runtime::{Logprobs, MAX_BIASES, MAX_TOP_LOGPROBS, Parts, Precision, Routing};
pub use tokmill_scheduler::{CacheChange, Traffic};
pub use trace::Trace;
pub use transfer::{Fetch, Lease, Loan, Prefill};

/// Locks a mutex even after a panic, so that open requests can still be told about the panic.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
