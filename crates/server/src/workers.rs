//! The threads that parse, render and tokenize requests.
//!
//! That work takes time in proportion to a request's size, and over a hundred times its size in memory. So requests
//! queue by size: a short one never waits for a long one, and only a few long ones are in memory at once.

use rayon::{ThreadPool, ThreadPoolBuilder};
use thread_priority::{ThreadPriority, set_current_thread_priority};
use tokio::sync::oneshot;
use tokmill_engine::catch_panic;

use crate::error::{ApiError, Result};

/// About 8,000 tokens of text, which take a few milliseconds.
const SHORT_BYTES: usize = 32 << 10;
const MEDIUM_BYTES: usize = 256 << 10;
/// From 0 to 99. On Linux it is a niceness of about 10, which gets a tenth of a core that the engine also wants.
const PRIORITY: u8 = 22;

pub struct Workers {
    medium: ThreadPool,
    long: ThreadPool,
}

impl Workers {
    pub fn new() -> anyhow::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Ok(Self { medium: pool("medium", (cores / 4).clamp(1, 4))?, long: pool("long", (cores / 16).clamp(1, 2))? })
    }

    /// Runs the work on a request of this many bytes, unless its caller has gone before its turn comes.
    pub async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if bytes <= SHORT_BYTES {
            return off_thread(work).await;
        }
        let pool = if bytes <= MEDIUM_BYTES { &self.medium } else { &self.long };
        let (sender, outcome) = oneshot::channel();
        pool.spawn_fifo(move || {
            if !sender.is_closed() {
                sender.send(catch_panic(|| Ok(work()))).ok();
            }
        });
        outcome.await.map_err(ApiError::internal)?.map_err(ApiError::internal)?
    }
}

fn pool(name: &'static str, threads: usize) -> anyhow::Result<ThreadPool> {
    let priority = ThreadPriority::Crossplatform(PRIORITY.try_into().expect("it is below 100"));
    let builder = ThreadPoolBuilder::new().num_threads(threads).thread_name(move |index| format!("{name}-{index}"));
    // This fails only if the whole process has a lower priority already.
    Ok(builder.start_handler(move |_| _ = set_current_thread_priority(priority)).build()?)
}

/// Runs work whose time grows with a client's input where it cannot hold up other clients' streams.
pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(ApiError::internal)?
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn long_requests_take_turns_while_shorter_ones_go_on() {
        let workers = Workers::new().unwrap();
        let (mut releases, mut blocked) = (Vec::new(), Vec::new());
        for _ in 0..workers.long.current_num_threads() {
            let (release, released) = mpsc::channel::<()>();
            releases.push(release);
            blocked.push(Box::pin(workers.run(usize::MAX, move || Ok(released.recv().is_err()))));
        }
        assert!(blocked.iter_mut().all(|work| work.as_mut().now_or_never().is_none()));
        let (ran, has_run) = mpsc::channel();
        let mut abandoned = Box::pin(workers.run(usize::MAX, move || Ok(ran.send(()).is_ok())));
        assert!(abandoned.as_mut().now_or_never().is_none());
        for bytes in [SHORT_BYTES, MEDIUM_BYTES] {
            assert_eq!(workers.run(bytes, move || Ok(bytes)).await.unwrap(), bytes);
        }
        drop(abandoned);
        drop(releases);
        assert!(has_run.recv().is_err());
    }
}
