//! The frontend's [`workers`], for work that fails with an HTTP error.

use tokmill_frontend::workers::{self, Worker};

use super::error::Result;

/// Reads a body of this many bytes, on a thread for that size.
pub async fn parse<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    Worker::acquire(bytes).await.run(work).await
}

pub async fn decode<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    workers::decode(work).await
}

pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    workers::off_thread(work).await
}
