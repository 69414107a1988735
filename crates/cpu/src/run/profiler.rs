//! Times the instructions of a step.

use std::time::Instant;

use tokmill_runtime::KernelTime;

#[derive(Default)]
pub struct Profiler {
    /// When profiling was switched on, if it is on.
    pub since: Option<Instant>,
    pub times: Vec<KernelTime>,
}

impl Profiler {
    pub fn time<T>(&mut self, name: &'static str, work: impl FnOnce() -> T) -> T {
        let Some(since) = self.since else { return work() };
        let start = since.elapsed();
        let result = work();
        self.times.push(KernelTime { name, start, duration: since.elapsed() - start });
        result
    }
}
