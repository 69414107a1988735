//! Why a request was refused or failed, and how a panic becomes such a reason.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The request's own fault: sending it again cannot help.
    #[error("{message}")]
    Invalid { field: &'static str, message: String },
    #[error("too many requests are waiting; try again shortly")]
    Overloaded,
    #[error("the model cannot have its memory now, so try again later: {0}")]
    NoMemory(String),
    #[error("the engine is shutting down")]
    ShuttingDown,
    #[error("the engine is asleep, and takes requests again once it is woken up")]
    Asleep,
    /// A change of state that may work later.
    #[error("{0}")]
    Conflict(String),
    #[error("the model's logits for this request were not finite; its weights or precision may be at fault")]
    Corrupted,
    /// The server's fault, in this request alone.
    #[error("{0}")]
    Failed(String),
    #[error("the engine has stopped: {0}")]
    Dead(String),
}

impl Error {
    pub fn invalid(field: &'static str, message: impl Into<String>) -> Self {
        Self::Invalid { field, message: message.into() }
    }

    pub(crate) fn grammar(error: anyhow::Error) -> Self {
        Self::invalid("structured_outputs", format!("{error:#}"))
    }
}

/// Turns a panic into an error, so that whoever waits for the work hears of it.
pub fn catch_panic<T>(work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(anyhow::anyhow!("panicked: {}", message.unwrap_or("no message")))
    })
}

/// Locks a mutex even after a panic, so that open requests can still be told about the panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
