//! A persistent thread pool for jobs that last microseconds.
//!
//! A job's tasks are dealt out as one contiguous lane for each thread. A thread works through its own lane from the
//! front, which keeps its reads sequential, and then takes from the back of the others. A job ends when its tasks are
//! done, not when every thread has checked in, so a thread that has lost its core to another process holds up nothing
//! but the task that it is in. Waiting threads spin briefly and then sleep.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use super::disjoint::Disjoint;

/// How long a thread spins before it sleeps. Longer saves wake-ups; shorter wastes less of a core that others want.
const SPIN: Duration = Duration::from_micros(150);

type Task<'a> = dyn Fn(usize) + Sync + 'a;

/// The tasks `front..back` that nobody has taken, as `back << 32 | front`, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Lane(AtomicU64);

impl Lane {
    fn take(&self, own: bool) -> Option<usize> {
        let shrink =
            |tasks: u64| (tasks & 0xffff_ffff < tasks >> 32).then(|| if own { tasks + 1 } else { tasks - (1 << 32) });
        let tasks = self.0.fetch_update(Acquire, Relaxed, shrink).ok()?;
        Some(if own { tasks & 0xffff_ffff } else { (tasks >> 32) - 1 } as usize)
    }
}

struct Job<'a> {
    task: &'a Task<'a>,
    caller: Thread,
}

#[derive(Default)]
struct Shared {
    lanes: Vec<Lane>,
    job: AtomicPtr<Job<'static>>,
    jobs_started: AtomicUsize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    stopping: AtomicBool,
}

impl Shared {
    fn work(&self, thread: usize) {
        let mut done = 0;
        let mut caller = None;
        for lane in (thread..self.lanes.len()).chain(0..thread) {
            while let Some(index) = self.lanes[lane].take(lane == thread) {
                // SAFETY: the job was stored before its lanes were filled, and `ThreadPool::run` keeps it alive until this
                // task has been taken off `unfinished`, below.
                let job = unsafe { &*self.job.load(Relaxed) };
                if catch_unwind(AssertUnwindSafe(|| (job.task)(index))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                caller.get_or_insert_with(|| job.caller.clone());
                done += 1;
            }
        }
        if let Some(caller) = caller
            && self.unfinished.fetch_sub(done, AcqRel) == done
        {
            caller.unpark();
        }
    }
}

/// Whoever makes `ready` true must then unpark this thread.
fn wait_until(ready: impl Fn() -> bool) {
    let start = Instant::now();
    while !ready() {
        if start.elapsed() < SPIN { std::hint::spin_loop() } else { thread::park() }
    }
}

pub struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl ThreadPool {
    /// The caller of a job is one of the `threads`.
    pub fn new(threads: usize) -> io::Result<Self> {
        let lanes = (0..threads).map(|_| Lane::default()).collect();
        let mut pool = Self { shared: Arc::new(Shared { lanes, ..Shared::default() }), workers: Vec::new() };
        for index in 1..threads {
            let shared = pool.shared.clone();
            pool.workers.push(thread::Builder::new().name(format!("tokmill-cpu-{index}")).spawn(move || {
                let mut seen = 0;
                while !shared.stopping.load(Acquire) {
                    wait_until(|| shared.jobs_started.load(Acquire) != seen || shared.stopping.load(Acquire));
                    seen = shared.jobs_started.load(Acquire);
                    shared.work(index);
                }
            })?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.lanes.len()
    }

    /// Calls `task` once with each index below `count`, and returns when all the calls have.
    pub fn run(&mut self, count: usize, task: &Task) {
        if count <= 1 || self.workers.is_empty() {
            return (0..count).for_each(task);
        }
        assert!(u32::try_from(count).is_ok());
        let shared = &*self.shared;
        let job = Job { task, caller: thread::current() };
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.unfinished.store(count, Relaxed);
        let boundary = |lane: usize| (lane * count).div_ceil(shared.lanes.len()) as u64;
        for (index, lane) in shared.lanes.iter().enumerate() {
            lane.0.store(boundary(index + 1) << 32 | boundary(index), Release);
        }
        shared.jobs_started.fetch_add(1, Release);
        for worker in self.workers.iter().take(count - 1) {
            worker.thread().unpark();
        }
        shared.work(0);
        wait_until(|| shared.unfinished.load(Acquire) == 0);
        assert!(!shared.panicked.swap(false, Relaxed), "a CPU kernel panicked");
    }

    /// Calls `task` with the index and the items of each chunk of `len` items.
    pub fn chunks<T: Send>(&mut self, items: &mut [T], len: usize, task: impl Fn(usize, &mut [T]) + Sync) {
        let total = items.len();
        let items = Disjoint::new(items);
        self.run(total.div_ceil(len), &|index| {
            // SAFETY: chunks do not overlap, and each index comes once.
            task(index, unsafe { items.part(index * len, len.min(total - index * len)) });
        });
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A worker catches its tasks' panics, so it has none to report.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_with_more_threads_than_cores() {
        let mut pool = ThreadPool::new(2 * thread::available_parallelism().unwrap().get() + 1).unwrap();
        for job in 0..2000 {
            let mut visits = vec![0; job % 37];
            pool.chunks(&mut visits, 1 + job % 3, |_, chunk| chunk.iter_mut().for_each(|visits| *visits += 1));
            assert!(visits.iter().all(|&visits| visits == 1));
        }
    }

    #[test]
    fn a_stalled_thread_has_its_other_tasks_taken_over() {
        let mut pool = ThreadPool::new(2).unwrap();
        let done = AtomicUsize::new(0);
        // By now the worker is asleep, so this also shows that a job wakes it.
        thread::sleep(20 * SPIN);
        pool.run(10, &|index| {
            while index == 0 && done.load(Acquire) < 9 {
                thread::yield_now();
            }
            done.fetch_add(1, Release);
        });
        assert_eq!(done.into_inner(), 10);
    }

    #[test]
    #[should_panic(expected = "a CPU kernel panicked")]
    fn a_panic_in_a_task_reaches_the_caller() {
        ThreadPool::new(2).unwrap().run(4, &|index| assert_ne!(index, 3));
    }
}
