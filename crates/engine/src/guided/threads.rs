//! A thread pool for work whose cost a client chooses: masks and grammar compiles.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;

use crate::error::lock;

/// Every so many tasks, the oldest goes first whatever it costs, so that none waits for ever.
const OLDEST_EVERY: u64 = 4;
/// The most threads that have been set aside and still work.
const MAX_SET_ASIDE: usize = 64;

pub(crate) fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

pub(crate) trait Task: Send + 'static {
    /// It must not panic.
    fn run(self);
}

/// A thread's share of a core that another thread wants too. Only Linux has priorities for single threads.
#[derive(Clone, Copy)]
pub(crate) enum Priority {
    Normal = 0,
    /// About a tenth.
    Low = 10,
    /// About a seventieth.
    Lowest = 19,
}

/// Runs the cheapest task first. When it is dropped, so are the tasks that have not started.
pub(crate) struct ThreadPool<T: Task> {
    name: &'static str,
    threads: usize,
    priority: Priority,
    shared: Arc<(Mutex<State<T>>, Condvar)>,
}

struct State<T> {
    /// By order of arrival, each with its cost.
    queue: BTreeMap<u64, (u64, T)>,
    /// The cost and the number of each task in the queue.
    by_cost: BTreeSet<(u64, u64)>,
    pushed: u64,
    started: u64,
    /// The threads that are in a task, but for those that have been set aside.
    busy: Vec<os::Thread>,
    set_aside: usize,
    is_closed: bool,
}

impl<T> State<T> {
    fn pop(&mut self) -> Option<T> {
        let cheapest = self.by_cost.first()?.1;
        let oldest = *self.queue.first_key_value()?.0;
        self.started += 1;
        let number = if self.started.is_multiple_of(OLDEST_EVERY) { oldest } else { cheapest };
        let (cost, task) = self.queue.remove(&number)?;
        self.by_cost.remove(&(cost, number));
        Some(task)
    }
}

impl<T: Task> ThreadPool<T> {
    pub fn new(name: &'static str, threads: usize, priority: Priority) -> io::Result<Self> {
        let state = State {
            queue: BTreeMap::new(),
            by_cost: BTreeSet::new(),
            pushed: 0,
            started: 0,
            busy: Vec::new(),
            set_aside: 0,
            is_closed: false,
        };
        let pool = Self { name, threads, priority, shared: Arc::new((Mutex::new(state), Condvar::new())) };
        for _ in 0..threads {
            pool.spawn()?;
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Queues tasks, each with its expected cost in any unit.
    pub fn push(&self, tasks: impl IntoIterator<Item = (u64, T)>) {
        let mut state = lock(&self.shared.0);
        for (cost, task) in tasks {
            state.pushed += 1;
            let number = state.pushed;
            state.queue.insert(number, (cost, task));
            state.by_cost.insert((cost, number));
        }
        let queued = state.queue.len();
        drop(state);
        match queued {
            0 => {}
            1 => self.shared.1.notify_one(),
            _ => self.shared.1.notify_all(),
        }
    }

    /// Frees the pool for new work, and returns the tasks that have not started. A thread that is in a task is set
    /// aside: it finishes that task at the lowest priority and ends, and a new thread takes its place.
    pub fn clear(&self) -> Vec<T> {
        let mut state = lock(&self.shared.0);
        while state.set_aside < MAX_SET_ASIDE && !state.busy.is_empty() && self.spawn().is_ok() {
            state.busy.remove(0).lower_priority(Priority::Lowest);
            state.set_aside += 1;
        }
        state.by_cost.clear();
        std::mem::take(&mut state.queue).into_values().map(|(_, task)| task).collect()
    }

    fn spawn(&self) -> io::Result<()> {
        let shared = self.shared.clone();
        let priority = self.priority;
        thread::Builder::new().name(self.name.into()).spawn(move || work(&shared.0, &shared.1, priority))?;
        Ok(())
    }
}

impl<T: Task> Drop for ThreadPool<T> {
    fn drop(&mut self) {
        lock(&self.shared.0).is_closed = true;
        self.shared.1.notify_all();
    }
}

fn work<T: Task>(shared: &Mutex<State<T>>, has_work: &Condvar, priority: Priority) {
    let this = os::Thread::current();
    this.lower_priority(priority);
    let mut state = lock(shared);
    while !state.is_closed {
        let Some(task) = state.pop() else {
            state = has_work.wait(state).unwrap_or_else(PoisonError::into_inner);
            continue;
        };
        state.busy.push(this);
        drop(state);
        task.run();
        state = lock(shared);
        let Some(place) = state.busy.iter().position(|&thread| thread == this) else {
            state.set_aside -= 1;
            return;
        };
        state.busy.swap_remove(place);
    }
}

pub(crate) use os::thread_time;

#[cfg(target_os = "linux")]
mod os {
    use std::time::Duration;

    use rustix::process::{Pid, getpriority_process, setpriority_process};
    use rustix::time::{ClockId, clock_gettime};

    /// A clock that runs only while this thread has a core.
    pub fn thread_time() -> Duration {
        clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
    }

    #[derive(Clone, Copy, PartialEq)]
    pub struct Thread(Pid);

    impl Thread {
        pub fn current() -> Self {
            Self(rustix::thread::gettid())
        }

        /// Threads that it starts afterwards have that priority too. A sandbox may refuse, which costs only speed.
        pub fn lower_priority(self, by: super::Priority) {
            let thread = Some(self.0);
            getpriority_process(thread).and_then(|nice| setpriority_process(thread, nice + by as i32)).ok();
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod os {
    /// Elsewhere it is the wall clock.
    pub fn thread_time() -> std::time::Duration {
        std::time::UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    #[derive(Clone, Copy, PartialEq)]
    pub struct Thread(std::thread::ThreadId);

    impl Thread {
        pub fn current() -> Self {
            Self(std::thread::current().id())
        }

        pub fn lower_priority(self, _: super::Priority) {}
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};

    use super::*;

    type Call = Box<dyn FnOnce() + Send>;

    impl Task for Call {
        fn run(self) {
            self();
        }
    }

    /// Occupies a thread until the result is dropped, and then calls `then`.
    fn occupy(pool: &ThreadPool<Call>, then: impl FnOnce() + Send + 'static) -> Sender<()> {
        let (release, released) = channel();
        let (start, started) = channel();
        let task = move || {
            start.send(()).unwrap();
            released.recv().ok();
            then();
        };
        pool.push([(0, Box::new(task) as Call)]);
        started.recv().unwrap();
        release
    }

    fn report(value: u64, to: &Sender<u64>) -> (u64, Call) {
        let to = to.clone();
        (value, Box::new(move || to.send(value).unwrap()))
    }

    #[test]
    fn cheap_tasks_overtake_a_costly_one_but_not_for_ever() {
        let pool = ThreadPool::new("test", 1, Priority::Normal).unwrap();
        let (to, order) = channel();
        let release = occupy(&pool, || {});
        pool.push([9, 4, 3, 2, 1].map(|cost| report(cost, &to)));
        drop(release);
        assert_eq!(order.iter().take(5).collect::<Vec<_>>(), [1, 2, 9, 3, 4]);
    }

    #[test]
    fn a_cleared_pool_works_while_its_old_task_goes_on() {
        let pool = ThreadPool::new("test", 1, Priority::Normal).unwrap();
        let (to, order) = channel();
        let release = occupy(&pool, report(1, &to).1);
        pool.push([report(2, &to)]);
        assert_eq!(pool.clear().len(), 1);
        pool.push([report(3, &to)]);
        assert_eq!(order.recv(), Ok(3));
        drop(release);
        assert_eq!(order.recv(), Ok(1));
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn low_priority_and_set_aside_threads_yield_their_cores() {
        let niceness = || rustix::process::getpriority_process(None).unwrap();
        let own = niceness();
        let pool = ThreadPool::new("test", 1, Priority::Low).unwrap();
        let (to, seen) = channel();
        for is_set_aside in [false, true] {
            let to = to.clone();
            let release = occupy(&pool, move || to.send(niceness()).unwrap());
            if is_set_aside {
                pool.clear();
            }
            drop(release);
            assert_eq!(seen.recv(), Ok(if is_set_aside { 19 } else { (own + 10).min(19) }));
        }
        assert_eq!(niceness(), own);
    }
}
