//! The handle that front ends hold: what it tells of the engine, and the changes of state that it asks for.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use futures_util::future::select_all;
use tokio::sync::oneshot;
use tokmill_program::sparse::Policy;
use tokmill_runtime::Parts;
use tokmill_runtime::sparse::Sparsity;
use tokmill_text::Tokenizer;

use super::replicas::Replicas;
use crate::adapters::Adapters;
use crate::error::{Error, lock};
use crate::identity::Identity;
use crate::settings::{Config, Info};
use crate::state::{Control, InFlight, Shared, Stats, Status};
use crate::step_loop::{Command, StepLoopHandle, Trace};

/// A running model. It stops, and frees the device, when its last clone and [`crate::Generation`] are dropped.
#[derive(Clone)]
pub struct Engine(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub replicas: Replicas,
    pub tokenizer: Arc<Tokenizer>,
    pub config: Config,
    pub info: Info,
    pub sparsity: Sparsity,
    /// Decides the seeds of requests that bring none.
    pub seed: u64,
    pub adapters: Option<Arc<Adapters>>,
    /// How many prompts have been submitted.
    pub requests: AtomicU64,
}

impl Engine {
    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.0.tokenizer
    }

    pub fn info(&self) -> &Info {
        &self.0.info
    }

    /// The first replica's: a lease or a fetch has that of its own. `None` unless pages can go to and come from other workers.
    pub fn identity(&self) -> Option<&Identity> {
        self.0.replicas[0].peering.as_ref().map(|link| &*link.identity)
    }

    /// `None` unless it was started with [`Config::lora`].
    pub fn adapters(&self) -> Option<&Adapters> {
        self.0.adapters.as_deref()
    }

    /// The default first.
    pub fn policies(&self) -> &[Policy] {
        &self.0.sparsity.policies
    }

    /// Changes the engine's state, and blocks until that is done.
    pub fn control(&self, control: Control) -> Result<Status, Error> {
        if !self.0.config.sleep_mode {
            return Err(Error::invalid("enable_sleep_mode", "the model was loaded without enable_sleep_mode"));
        }
        self.0.replicas.change(control)
    }

    /// Makes room on the device for another stage, once the open requests have ended. The cache is lost.
    pub fn park(&self) -> Result<(), Error> {
        self.0.replicas.change(Control::Sleep { in_flight: Some(InFlight::Wait), park_weights: true }).map(drop)
    }

    pub fn wake(&self) -> Result<(), Error> {
        self.0.replicas.change(Control::Wake(Parts { weights: true, kv: true })).map(drop)
    }

    /// [`Self::control`] without its check. Any engine can pause, resume and clear its cache.
    pub fn change(&self, control: Control) -> Result<Status, Error> {
        self.0.replicas.change(control)
    }

    pub(super) fn step_loop(&self, replica: usize) -> &StepLoopHandle {
        &self.0.replicas[replica].step_loop
    }

    pub fn status(&self) -> Status {
        self.0.replicas.status()
    }

    /// Ends the open requests whose ids are chosen, with what they have. Returns how many there were.
    pub fn abort(&self, is_chosen: impl Fn(&str) -> bool) -> usize {
        let mut count = 0;
        for replica in self.0.replicas.iter() {
            for request in replica.step_loop.shared.abort(&is_chosen) {
                replica.step_loop.send(Command::Cancel { request });
                count += 1;
            }
        }
        count
    }

    /// Of all replicas together.
    pub fn stats(&self) -> Stats {
        let of_replica = |shared: &Shared| {
            let stats = lock(&shared.stats).clone();
            Stats { waiting: shared.choices.load(Relaxed).saturating_sub(stats.running), ..stats }
        };
        let sum = self.0.replicas.shared().map(of_replica).fold(Stats::default(), Stats::plus);
        Stats { kv_usage: sum.kv_usage / self.0.replicas.len() as f64, ..sum }
    }

    /// Whether the engine takes requests: it is not draining, its runners work, and their steps finish.
    pub fn health(&self) -> Result<(), Error> {
        self.0.replicas.health()
    }

    /// Resolves if a runner fails or hangs, once all its open requests have been failed.
    pub async fn dead(&self) -> Error {
        select_all(self.0.replicas.shared().map(|shared| shared.dead().boxed())).await.0
    }

    /// Refuses new requests, and resolves when the open ones have all their output.
    pub async fn drain(&self) {
        self.0.replicas.shared().for_each(|shared| shared.refuse(Error::ShuttingDown));
        for replica in self.0.replicas.iter() {
            replica.step_loop.shared.state.subscribe().wait_for(|state| state.open.is_empty()).await.ok();
        }
    }

    /// Fails the open requests and stops the step loops.
    pub fn shutdown(&self) {
        for replica in self.0.replicas.iter() {
            replica.step_loop.shared.fail_all(Error::ShuttingDown);
            replica.step_loop.send(Command::Exit);
        }
    }

    /// Starts recording the first replica's steps and kernels, unless they are being recorded already.
    pub fn start_profile(&self) -> Result<(), Error> {
        self.health().map(|()| self.step_loop(0).send(Command::StartProfile))
    }

    pub async fn stop_profile(&self) -> Result<Trace, Error> {
        self.health()?;
        let (reply, trace) = oneshot::channel();
        self.step_loop(0).send(Command::StopProfile(reply));
        let trace = trace.await.map_err(|_| self.health().err().unwrap_or(Error::ShuttingDown))?;
        trace.ok_or(Error::invalid("profile", "no profile is being recorded; start one first"))
    }
}
