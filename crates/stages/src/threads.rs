//! Helpers for work that spans threads.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// For work that would hold up other requests' tasks.
pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

/// Locks a mutex even after a panic, so that open requests can still be told about the panic.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
