//! Spreads the work of compiling and loading over threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::Result;

/// Runs `work` on every job, on at most `most_threads` threads that each have the state that `start` makes.
/// The results are in the jobs' order.
pub fn map<J: Sync, S, T: Send>(
    jobs: &[J],
    most_threads: usize,
    start: impl Fn() -> Result<S> + Sync,
    work: impl Fn(&mut S, &J) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let next = AtomicUsize::new(0);
    let run = || {
        let (mut state, mut done) = (start()?, Vec::new());
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(job) = jobs.get(index) else { return anyhow::Ok(done) };
            done.push((index, work(&mut state, job)?));
        }
    };
    let threads = thread::available_parallelism()?.get().min(most_threads).min(jobs.len());
    let done = thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(run)).collect();
        threads.into_iter().map(|thread| thread.join().expect("a loading thread panicked")).collect::<Result<Vec<_>>>()
    })?;
    let mut done: Vec<_> = done.into_iter().flatten().collect();
    done.sort_by_key(|(index, _)| *index);
    Ok(done.into_iter().map(|(_, result)| result).collect())
}
