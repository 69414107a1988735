//! The handle that front ends hold: what it tells of the engine, and the changes of state that it asks for.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};

use tokio::sync::oneshot;
use tokmill_program::sparse::Policy;
use tokmill_runtime::Parts;
use tokmill_runtime::sparse::Sparsity;
use tokmill_text::Tokenizer;

use super::identity::Identity;
use crate::adapters::Adapters;
use crate::error::{Error, lock};
use crate::settings::{Config, Info};
use crate::state::{Control, InFlight, Stats, Status};
use crate::step_loop::{Command, StepLoopHandle, Trace};
use crate::transfer::Link;

/// A running model. It stops, and frees the device, when its last clone and [`crate::Generation`] are dropped.
#[derive(Clone)]
pub struct Engine(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub step_loop: StepLoopHandle,
    pub tokenizer: Arc<Tokenizer>,
    pub config: Config,
    pub info: Info,
    pub sparsity: Sparsity,
    /// Decides the seeds of requests that bring none.
    pub seed: u64,
    pub adapters: Option<Arc<Adapters>>,
    /// Present if pages can go to and come from other workers.
    pub peering: Option<(Link, Identity)>,
}

impl Engine {
    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.0.tokenizer
    }

    pub fn info(&self) -> &Info {
        &self.0.info
    }

    /// `None` unless pages can go to and come from other workers.
    pub fn identity(&self) -> Option<&Identity> {
        self.0.peering.as_ref().map(|(_, identity)| identity)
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
        self.change(control)
    }

    /// Makes room on the device for another stage, once the open requests have ended. The cache is lost.
    pub fn park(&self) -> Result<(), Error> {
        self.change(Control::Sleep { in_flight: Some(InFlight::Wait), park_weights: true }).map(drop)
    }

    pub fn wake(&self) -> Result<(), Error> {
        self.change(Control::Wake(Parts { weights: true, kv: true })).map(drop)
    }

    /// [`Self::control`] without its check. Any engine can pause, resume and clear its cache.
    pub fn change(&self, control: Control) -> Result<Status, Error> {
        let (answer, outcome) = mpsc::sync_channel(1);
        self.health()?;
        self.0.step_loop.send(Command::Control(control, answer));
        outcome.recv().map_err(|_| self.health().err().unwrap_or(Error::ShuttingDown))?
    }

    pub fn status(&self) -> Status {
        lock(&self.0.step_loop.shared.status).clone()
    }

    /// Ends the open requests whose ids are chosen, with what they have. Returns how many there were.
    pub fn abort(&self, is_chosen: impl Fn(&str) -> bool) -> usize {
        let numbers = self.0.step_loop.shared.abort(is_chosen);
        for &request in &numbers {
            self.0.step_loop.send(Command::Cancel { request });
        }
        numbers.len()
    }

    pub fn stats(&self) -> Stats {
        let stats = lock(&self.0.step_loop.shared.stats).clone();
        Stats { waiting: self.0.step_loop.shared.choices.load(Relaxed).saturating_sub(stats.running), ..stats }
    }

    /// Whether the engine takes requests: it is not draining, its runner works, and its steps finish.
    pub fn health(&self) -> Result<(), Error> {
        self.0.step_loop.shared.health()
    }

    /// Resolves if the runner fails or hangs, once all open requests have been failed.
    pub async fn dead(&self) -> Error {
        let mut state = self.0.step_loop.shared.state.subscribe();
        state.wait_for(|state| matches!(state.refusal, Some(Error::Dead(_))) && state.open.is_empty()).await.ok();
        self.health().expect_err("death is final")
    }

    /// Refuses new requests, and resolves when the open ones have all their output.
    pub async fn drain(&self) {
        self.0.step_loop.shared.refuse(Error::ShuttingDown);
        self.0.step_loop.shared.state.subscribe().wait_for(|state| state.open.is_empty()).await.ok();
    }

    /// Fails the open requests and stops the step loop.
    pub fn shutdown(&self) {
        self.0.step_loop.shared.fail_all(Error::ShuttingDown);
        self.0.step_loop.send(Command::Exit);
    }

    /// Starts recording steps and kernels, unless they are being recorded already.
    pub fn start_profile(&self) -> Result<(), Error> {
        self.health().map(|()| self.0.step_loop.send(Command::StartProfile))
    }

    pub async fn stop_profile(&self) -> Result<Trace, Error> {
        self.health()?;
        let (reply, trace) = oneshot::channel();
        self.0.step_loop.send(Command::StopProfile(reply));
        let trace = trace.await.map_err(|_| self.health().err().unwrap_or(Error::ShuttingDown))?;
        trace.ok_or(Error::invalid("profile", "no profile is being recorded; start one first"))
    }
}
