//! Swaps stages that do not fit on their device together. A parked stage has its weights in host memory.
//!
//! A stage acquires its [`Residency`] before it works, and stays on the device while the guard lives. Guards are given in
//! the order of asking, so a busy stage is drained for one that waits. Nobody may ask for a guard while holding one.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use anyhow::{Context, Result};
use tokio::sync::oneshot;
use tokmill_engine::{Engine, Error};
use tokmill_runtime::Encoder;

use crate::threads::lock;

/// What can be moved to host memory and back.
pub trait Offload: Send {
    fn park(&self) -> Result<()>;
    fn wake(&self) -> Result<()>;
}

impl Offload for Engine {
    fn park(&self) -> Result<()> {
        Ok(Engine::park(self)?)
    }

    fn wake(&self) -> Result<()> {
        Ok(Engine::wake(self)?)
    }
}

impl Offload for Arc<Mutex<Box<dyn Encoder>>> {
    fn park(&self) -> Result<()> {
        lock(self).park()
    }

    fn wake(&self) -> Result<()> {
        lock(self).wake()
    }
}

/// A stage's claim on its device. By default the stage is never parked.
#[derive(Clone, Debug, Default)]
pub struct Residency(Option<Handle>);

/// While it lives, its stage stays on the device.
#[derive(Debug)]
pub struct ResidencyGuard(Option<Handle>);

/// One stage's connection to the [`Swapper`].
#[derive(Clone, Debug)]
struct Handle {
    stage: usize,
    /// Bounded by the limits on open requests: each has one guard at most.
    swapper: mpsc::Sender<Message>,
    has_waiters: Arc<AtomicBool>,
}

enum Message {
    Register {
        stage: usize,
        weights: Box<dyn Offload>,
    },
    Acquire(Waiter),
    Release {
        stage: usize,
    },
    /// A waiter may have gone.
    CheckQueue,
}

struct Waiter {
    handle: Handle,
    reply: oneshot::Sender<Result<ResidencyGuard, Error>>,
}

/// The other end of a [`Waiter`]. Those behind it in the queue may go in as soon as it is dropped.
struct PendingAcquire<'a> {
    handle: &'a Handle,
    reply: oneshot::Receiver<Result<ResidencyGuard, Error>>,
}

impl Drop for PendingAcquire<'_> {
    fn drop(&mut self) {
        self.reply.close();
        self.handle.swapper.send(Message::CheckQueue).ok();
    }
}

impl Residency {
    /// One for each stage of these sizes. No more than `budget` bytes of them are on the device at once.
    pub fn shared(bytes: &[u64], budget: u64) -> Result<Vec<Self>> {
        let (sender, messages) = mpsc::channel();
        let has_waiters = Arc::<AtomicBool>::default();
        let handle = |stage| Handle { stage, swapper: sender.clone(), has_waiters: has_waiters.clone() };
        let residencies = (0..bytes.len()).map(|stage| Self(Some(handle(stage)))).collect();

        let stages = bytes.iter().map(|&bytes| StageState { bytes, weights: None, guards: 0 }).collect();
        let mut swapper = Swapper { budget, stages, resident: Vec::new(), queue: VecDeque::new() };
        thread::Builder::new().name("swapper".into()).spawn(move || {
            for message in messages {
                swapper.handle(message);
                has_waiters.store(!swapper.queue.is_empty(), Relaxed);
            }
        })?;
        Ok(residencies)
    }

    /// Parks a stage that has just been loaded, which frees the memory to load the next.
    pub fn register(&self, weights: Box<dyn Offload>) -> Result<()> {
        let Some(handle) = &self.0 else { return Ok(()) };
        weights.park().context("cannot park a stage in host memory")?;
        let message = Message::Register { stage: handle.stage, weights };
        handle.swapper.send(message).ok().context("the thread that swaps stages has stopped")
    }

    /// Whether its stage may be parked.
    pub fn is_shared(&self) -> bool {
        self.0.is_some()
    }

    /// Waits until the stage is on the device.
    pub async fn acquire(&self) -> Result<ResidencyGuard, Error> {
        let Some(handle) = &self.0 else { return Ok(ResidencyGuard(None)) };
        let (sender, receiver) = oneshot::channel();
        let mut pending = PendingAcquire { handle, reply: receiver };
        handle.swapper.send(Message::Acquire(Waiter { handle: handle.clone(), reply: sender })).ok();
        let reply = (&mut pending.reply).await;
        reply.unwrap_or_else(|_| Err(Error::Dead("the thread that swaps its stages has stopped".into())))
    }
}

impl ResidencyGuard {
    /// Whether another stage waits for the device's memory.
    pub fn others_are_waiting(&self) -> bool {
        self.0.as_ref().is_some_and(|handle| handle.has_waiters.load(Relaxed))
    }
}

impl Drop for ResidencyGuard {
    fn drop(&mut self) {
        if let Some(handle) = &self.0 {
            handle.swapper.send(Message::Release { stage: handle.stage }).ok();
        }
    }
}

struct StageState {
    bytes: u64,
    /// `None` until the stage has loaded.
    weights: Option<Box<dyn Offload>>,
    /// The guards that are out. A stage with none is idle.
    guards: usize,
}

/// Decides which stages are on the device. It runs on a thread of its own, since a swap blocks.
struct Swapper {
    budget: u64,
    stages: Vec<StageState>,
    /// Those on the device, the least recently used first.
    resident: Vec<usize>,
    queue: VecDeque<Waiter>,
}

impl Swapper {
    fn handle(&mut self, message: Message) {
        match message {
            Message::Register { stage, weights } => self.stages[stage].weights = Some(weights),
            Message::Acquire(waiter) => self.queue.push_back(waiter),
            Message::Release { stage } => self.stages[stage].guards -= 1,
            Message::CheckQueue => {}
        }
        self.queue.retain(|waiter| !waiter.reply.is_closed());
        while let Some(stage) = self.queue.front().map(|waiter| waiter.handle.stage)
            && self.fits_beside_busy_stages(stage)
        {
            let outcome = self.swap_in(stage).map_err(|error| Error::NoMemory(format!("{error:#}")));
            if let Err(error) = &outcome {
                tracing::error!("{error}");
            }
            // All who wait for this stage go in together, so that one swap serves them.
            let (served, rest) = self.queue.drain(..).partition(|waiter| waiter.handle.stage == stage);
            self.queue = rest;
            for Waiter { handle, reply } in served {
                let guard = outcome.clone().map(|()| ResidencyGuard(Some(handle)));
                self.stages[stage].guards += usize::from(guard.is_ok());
                reply.send(guard).ok();
            }
        }
    }

    fn fits_beside_busy_stages(&self, stage: usize) -> bool {
        let staying = (0..self.stages.len()).filter(|&other| other == stage || self.stages[other].guards > 0);
        self.bytes_of(staying) <= self.budget
    }

    /// Parks idle stages until this one fits, and wakes it.
    fn swap_in(&mut self, stage: usize) -> Result<()> {
        if !self.resident.contains(&stage) {
            while self.bytes_of(self.resident.iter().copied().chain([stage])) > self.budget {
                let idle = self.resident.iter().position(|&other| self.stages[other].guards == 0);
                let idle = idle.expect("the stage fits beside the busy ones");
                self.weights(self.resident[idle]).park()?;
                self.resident.remove(idle);
            }
            self.weights(stage).wake()?;
        }
        self.resident.retain(|&other| other != stage);
        self.resident.push(stage);
        Ok(())
    }

    fn bytes_of(&self, stages: impl Iterator<Item = usize>) -> u64 {
        stages.map(|stage| self.stages[stage].bytes).sum()
    }

    fn weights(&self, stage: usize) -> &dyn Offload {
        self.stages[stage].weights.as_deref().expect("only a loaded stage asks")
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use pollster::block_on;

    use super::*;

    /// It writes its name when it wakes, and the same in capitals when it is parked.
    struct Recorder(char, Arc<Mutex<String>>);

    impl Offload for Recorder {
        fn park(&self) -> Result<()> {
            lock(&self.1).push(self.0.to_ascii_uppercase());
            Ok(())
        }

        fn wake(&self) -> Result<()> {
            anyhow::ensure!(self.0 != 'x', "the memory is taken");
            lock(&self.1).push(self.0);
            Ok(())
        }
    }

    fn residencies(bytes: [u64; 4]) -> ([Residency; 4], Arc<Mutex<String>>) {
        let residencies = Residency::shared(&bytes, 10).unwrap();
        let log = Arc::<Mutex<String>>::default();
        for (residency, name) in residencies.iter().zip("abcx".chars()) {
            residency.register(Box::new(Recorder(name, log.clone()))).unwrap();
        }
        assert_eq!(std::mem::take(&mut *lock(&log)), "ABCX");
        (residencies.try_into().unwrap(), log)
    }

    /// It has joined the queue.
    fn ask(residency: &Residency) -> impl Future<Output = Result<ResidencyGuard, Error>> + Unpin {
        let mut guard = Box::pin(residency.acquire());
        assert!(guard.as_mut().now_or_never().is_none());
        guard
    }

    #[test]
    fn the_stage_that_has_been_idle_longest_is_parked() {
        let ([a, b, c, _], log) = residencies([4, 4, 4, 1]);
        [&a, &b, &a, &c, &a, &b].iter().for_each(|residency| drop(block_on(residency.acquire()).unwrap()));
        assert_eq!(*lock(&log), "abBcCb");
    }

    #[test]
    fn a_busy_stage_drains_for_one_that_waits_and_one_swap_serves_all_who_wait() {
        let ([a, b, ..], log) = residencies([6, 6, 1, 1]);
        let first = block_on(a.acquire()).unwrap();
        let [other, mut later, another] = [&b, &a, &b].map(ask);
        while !first.others_are_waiting() {
            thread::yield_now();
        }
        assert_eq!(*lock(&log), "a");
        drop(first);
        let guards = [other, another].map(|guard| block_on(guard).unwrap());
        assert!((&mut later).now_or_never().is_none());
        drop(guards);
        block_on(later).unwrap();
        assert_eq!(*lock(&log), "aAbBa");
    }

    #[test]
    fn a_request_that_leaves_the_queue_lets_in_those_behind_it() {
        let ([a, b, ..], _) = residencies([6, 6, 1, 1]);
        let _running = block_on(a.acquire()).unwrap();
        let [gone, behind] = [&b, &a].map(ask);
        drop(gone);
        assert!(block_on(behind).is_ok());
    }

    #[test]
    fn nothing_is_swapped_for_a_request_that_has_gone_and_a_failed_wake_fails_only_its_own() {
        let ([a, b, _, x], log) = residencies([6, 6, 1, 1]);
        let first = block_on(a.acquire()).unwrap();
        drop(ask(&b));
        drop(first);
        assert_eq!(block_on(x.acquire()).unwrap_err(), Error::NoMemory("the memory is taken".into()));
        block_on(a.acquire()).unwrap();
        assert_eq!(*lock(&log), "a");
    }
}
