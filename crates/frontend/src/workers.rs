//! The threads that parse, render and tokenize requests.
//!
//! That work takes time in proportion to a request's size, and many times its size in memory. So requests
//! queue by size: a short one never waits for a long one, and only a few long ones are in memory at once.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use thread_priority::{ThreadPriority, set_current_thread_priority};
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};
use tokmill_engine::{Error, catch_panic};

use crate::error::internal;
use crate::limits;

/// About 8,000 tokens of text, which take a few milliseconds.
const SHORT_BYTES: usize = 32 << 10;
const MEDIUM_BYTES: usize = 256 << 10;
/// From 0 to 99. On Linux it is a niceness of about 10, which gets a tenth of a core that the engine also wants.
const PRIORITY: u8 = 22;

/// They share out the machine, so a process has one of each.
static MEDIUM: LazyLock<Pool> = LazyLock::new(|| Pool::new("medium", (cores() / 4).clamp(1, 4)));
static LONG: LazyLock<Pool> = LazyLock::new(|| Pool::new("long", (cores() / 16).clamp(1, 2)));
static ALL_CORES: LazyLock<Pool> = LazyLock::new(|| Pool::new("text", cores()));
static DECODERS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(cores().min(limits::DECODERS)));

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

struct Pool {
    threads: ThreadPool,
    /// One permit for each thread.
    idle: Semaphore,
}

impl Pool {
    fn new(name: &'static str, count: usize) -> Self {
        let priority = ThreadPriority::Crossplatform(PRIORITY.try_into().expect("it is below 100"));
        let builder = ThreadPoolBuilder::new().num_threads(count).thread_name(move |index| format!("{name}-{index}"));
        // This fails only if the whole process has a lower priority already.
        let builder = builder.start_handler(move |_| _ = set_current_thread_priority(priority));
        Self { threads: builder.build().expect("a few threads can be started"), idle: Semaphore::new(count) }
    }
}

/// A request's claim on a thread. It is kept from parsing to submission, so that no parsed request waits in a queue.
pub struct Worker {
    bytes: usize,
    /// A short request needs none, and runs on the runtime's blocking threads.
    claim: Option<(&'static Pool, Arc<SemaphorePermit<'static>>)>,
}

impl Worker {
    /// Waits for a thread for a request of this many bytes.
    pub async fn acquire(bytes: usize) -> Self {
        if bytes <= SHORT_BYTES {
            return Self { bytes, claim: None };
        }
        let pool: &'static Pool = if bytes <= MEDIUM_BYTES { &MEDIUM } else { &LONG };
        let permit = pool.idle.acquire().await.expect("it is never closed");
        Self { bytes, claim: Some((pool, Arc::new(permit))) }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub async fn run<T, E>(&self, work: impl FnOnce() -> Result<T, E> + Send + 'static) -> Result<T, E>
    where
        T: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        let Some((pool, permit)) = self.claim.clone() else { return off_thread(work).await };
        let (sender, outcome) = oneshot::channel();
        pool.threads.spawn(move || {
            // The work goes on after a hang-up, so it keeps the claim itself.
            let _permit = permit;
            sender.send(catch_panic(|| Ok(work()))).ok();
        });
        outcome.await.map_err(internal)?.map_err(internal)?
    }
}

/// Blocks while the items of one request, which have this many bytes of text together, are tokenized on all cores.
pub(crate) fn map_texts<I: Send, T: Send>(
    items: Vec<I>,
    bytes: usize,
    work: impl Fn(usize, I) -> Result<T, Error> + Sync,
) -> Result<Vec<T>, Error> {
    /// Less is tokenized sooner than other threads wake.
    const SPREAD_BYTES: usize = 2 << 10;

    let work = |(index, item)| work(index, item);
    if bytes < SPREAD_BYTES || items.len() < 2 {
        return items.into_iter().enumerate().map(work).collect();
    }
    // Only the items after a fault are skipped, so the first of several faults is the one that is reported.
    let first_fault = AtomicUsize::new(usize::MAX);
    let unless_skipped = |(index, item)| {
        let is_needed = index < first_fault.load(Relaxed);
        is_needed.then(|| work((index, item)).inspect_err(|_| _ = first_fault.fetch_min(index, Relaxed)))
    };
    let all = || items.into_par_iter().enumerate().filter_map(unless_skipped).collect::<Vec<_>>();
    ALL_CORES.threads.install(all).into_iter().collect()
}

/// Blocks while the parts of one reply are printed on all cores.
pub fn map_parts<I: Send, T: Send>(parts: Vec<I>, print: impl Fn(I) -> T + Sync) -> Vec<T> {
    ALL_CORES.threads.install(|| parts.into_par_iter().map(&print).collect())
}

/// Runs work that expands a client's file, a few files at a time. A hang-up does not free its place early.
pub async fn decode<T, E>(work: impl FnOnce() -> Result<T, E> + Send + 'static) -> Result<T, E>
where
    T: Send + 'static,
    E: From<Error> + Send + 'static,
{
    let permit = DECODERS.acquire().await;
    off_thread(move || {
        let _permit = permit;
        work()
    })
    .await
}

/// Runs work that takes less time than another thread takes to wake.
pub fn in_place<T, E: From<Error>>(work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    catch_panic(|| Ok(work())).map_err(internal)?
}

/// Runs work whose time grows with a client's input where it cannot hold up other clients' streams.
pub async fn off_thread<T, E>(work: impl FnOnce() -> Result<T, E> + Send + 'static) -> Result<T, E>
where
    T: Send + 'static,
    E: From<Error> + Send + 'static,
{
    tokio::task::spawn_blocking(work).await.map_err(internal)?
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn the_first_fault_is_reported_and_ends_the_work() {
        let done = AtomicUsize::new(0);
        let work = |index: usize, ()| {
            done.fetch_add(1, Relaxed);
            if index < 3 { Ok(()) } else { Err(crate::error::invalid("input", format!("text {index} is bad"))) }
        };
        let error = map_texts(vec![(); 100_000], usize::MAX, work).unwrap_err();
        assert!(error.to_string().contains("text 3 is bad") && done.into_inner() < 10_000, "{error}");
    }

    #[tokio::test]
    async fn long_requests_take_turns_even_after_a_hang_up_while_shorter_ones_go_on() {
        let mut releases = Vec::new();
        for _ in 0..LONG.threads.current_num_threads() {
            let (release, released) = mpsc::channel::<()>();
            releases.push(release);
            let worker = Worker::acquire(usize::MAX).await;
            assert!(worker.run(move || Ok::<_, Error>(released.recv())).now_or_never().is_none());
        }
        let mut waiting = Box::pin(Worker::acquire(usize::MAX));
        assert!(waiting.as_mut().now_or_never().is_none());
        for bytes in [SHORT_BYTES, MEDIUM_BYTES] {
            assert_eq!(Worker::acquire(bytes).await.run(move || Ok::<_, Error>(bytes)).await, Ok(bytes));
        }
        drop(releases);
        assert!(matches!(waiting.await.run::<(), _>(|| panic!("in the work")).await, Err(Error::Failed(_))));
    }
}
