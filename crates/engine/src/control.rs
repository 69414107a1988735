//! Stepping aside for a trainer: the engine's states, and the changes between them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use tokmill_models::Checkpoint;
use tokmill_program::Program;
use tokmill_runtime::{Parts, Runner};

use crate::Error;
use crate::ledger::Ledger;

/// What becomes of the requests that are open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InFlight {
    /// They end at once, with what they have.
    Abort,
    /// They run to their ends first.
    Wait,
    /// They go on afterwards.
    Keep,
}

#[derive(Clone, Debug)]
pub enum Control {
    /// New requests wait until `Resume`.
    Pause {
        in_flight: InFlight,
        clear_cache: bool,
    },
    Resume,
    /// Gives the device's memory back. Unless told otherwise, it aborts the open requests, but not those of a pause.
    Sleep {
        in_flight: Option<InFlight>,
        park_weights: bool,
    },
    Wake(Parts),
    /// Without a version, it is the number of updates so far.
    Update {
        folder: PathBuf,
        version: Option<String>,
        in_flight: InFlight,
    },
    ClearCache,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weights {
    Loaded,
    /// In host memory.
    Parked,
    Dropped,
    /// They have their memory on the device, and no values yet.
    Blank,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Status {
    /// Sleeping and waking leave this as it is.
    pub paused: bool,
    pub weights: Weights,
    pub has_kv: bool,
    pub weight_version: Arc<str>,
    pub updates: u64,
    /// A hash of the model, if pages may go to other workers.
    pub digest: Option<String>,
}

impl Default for Status {
    fn default() -> Self {
        Self {
            paused: false,
            weights: Weights::Loaded,
            has_kv: true,
            weight_version: "0".into(),
            updates: 0,
            digest: None,
        }
    }
}

impl Status {
    pub fn is_asleep(&self) -> bool {
        self.weights != Weights::Loaded || !self.has_kv
    }

    pub fn name(&self) -> &'static str {
        match self.paused {
            _ if self.is_asleep() => "asleep",
            true => "paused",
            false => "running",
        }
    }
}

impl Control {
    fn name(&self) -> &'static str {
        match self {
            Self::Pause { .. } => "pause",
            Self::Resume => "resume",
            Self::Sleep { .. } => "sleep",
            Self::Wake(_) => "wake_up",
            Self::Update { .. } => "update_weights",
            Self::ClearCache => "reset_prefix_cache",
        }
    }

    /// What it does to open requests before anything else. Doing it again does nothing.
    pub(crate) fn in_flight(&self, status: &Status) -> InFlight {
        match *self {
            Self::Pause { in_flight, .. } if !status.paused && !status.is_asleep() => in_flight,
            Self::Sleep { in_flight, .. } if !status.is_asleep() => {
                in_flight.unwrap_or(if status.paused { InFlight::Keep } else { InFlight::Abort })
            }
            _ => InFlight::Keep,
        }
    }
}

pub(crate) struct Controller {
    pub status: Status,
    /// What is being served, and where it came from.
    pub checkpoint: Checkpoint,
}

impl Controller {
    /// No step may be in flight. After an error the engine is as it was, unless writing the weights failed halfway.
    pub fn apply(&mut self, control: Control, runner: &mut dyn Runner, ledger: &mut Ledger) -> Result<(), Error> {
        let gib = |runner: &mut dyn Runner| format!("{:.2}", runner.memory_in_use() as f64 / f64::from(1 << 30));
        let (name, began, before) = (control.name(), std::time::Instant::now(), gib(runner));
        let outcome = self.change(control, runner, ledger);
        let (state, ms) = (self.status.name(), began.elapsed().as_millis() as u64);
        tracing::info!(ok = outcome.is_ok(), state, ms, "{name}: device memory in use {before} -> {} GiB", gib(runner));
        outcome
    }

    fn change(&mut self, control: Control, runner: &mut dyn Runner, ledger: &mut Ledger) -> Result<(), Error> {
        let conflict = |error: anyhow::Error| Error::Conflict(format!("{error:#}"));
        match control {
            Control::Pause { clear_cache, .. } => {
                self.status.paused = true;
                if clear_cache {
                    ledger.scheduler.clear_cache();
                }
            }
            Control::Resume => self.status.paused = false,
            Control::ClearCache => ledger.scheduler.clear_cache(),
            Control::Sleep { park_weights, .. } => {
                let park = park_weights && matches!(self.status.weights, Weights::Loaded | Weights::Parked);
                runner.sleep(park).context("the engine could not sleep").map_err(conflict)?;
                (self.status.weights, self.status.has_kv) =
                    (if park { Weights::Parked } else { Weights::Dropped }, false);
                ledger.start_over();
            }
            Control::Wake(parts) => {
                self.wake(parts, runner).map_err(conflict)?;
                if self.status.weights == Weights::Blank && self.status.has_kv {
                    self.reload(runner, ledger).map_err(conflict)?;
                }
            }
            Control::Update { folder, version, in_flight } => {
                let refuse = |error| Error::invalid("model_path", format!("{error:#}"));
                let (checkpoint, program) = self.read(&folder, runner).map_err(refuse)?;
                self.wake(Parts { weights: true, kv: false }, runner).map_err(conflict)?;
                if in_flight == InFlight::Abort {
                    ledger.abort_all();
                }
                self.load(checkpoint, &program, runner, ledger).map_err(conflict)?;
                self.count_update(version, ledger);
            }
        }
        Ok(())
    }

    fn wake(&mut self, parts: Parts, runner: &mut dyn Runner) -> Result<()> {
        runner.wake(parts).context("the engine is still asleep; free the device's memory, and try again")?;
        self.status.has_kv |= parts.kv;
        self.status.weights = match self.status.weights {
            Weights::Parked if parts.weights => Weights::Loaded,
            Weights::Dropped if parts.weights => Weights::Blank,
            unchanged => unchanged,
        };
        Ok(())
    }

    /// Dropped weights that no update has replaced come from their folder again, which a trainer may have written to.
    fn reload(&mut self, runner: &mut dyn Runner, ledger: &mut Ledger) -> Result<()> {
        let read = self.read(self.checkpoint.path(), runner);
        let (checkpoint, program) =
            read.context("the weights were dropped; update them, since their folder is of no use")?;
        let is_new = !checkpoint.has_same_files(&self.checkpoint);
        self.load(checkpoint, &program, runner, ledger)?;
        if is_new {
            self.count_update(None, ledger);
        }
        Ok(())
    }

    fn read(&self, folder: &Path, runner: &mut dyn Runner) -> Result<(Checkpoint, Program)> {
        let (checkpoint, program) = self.checkpoint.successor(folder)?;
        runner.check_weights(&program).map(|()| (checkpoint, program))
    }

    fn load(
        &mut self,
        checkpoint: Checkpoint,
        program: &Program,
        runner: &mut dyn Runner,
        ledger: &mut Ledger,
    ) -> Result<()> {
        ledger.start_over();
        ledger.scheduler.clear_cache();
        self.status.weights = Weights::Blank;
        self.status.digest.iter_mut().for_each(|digest| *digest = checkpoint.digest(program));
        runner
            .load_weights(program)
            .and_then(|()| checkpoint.check_unchanged())
            .context("the weights are half written, so the engine sleeps; update them again")?;
        (self.status.weights, self.checkpoint) = (Weights::Loaded, checkpoint);
        Ok(())
    }

    fn count_update(&mut self, version: Option<String>, ledger: &mut Ledger) {
        self.status.updates += 1;
        self.status.weight_version = version.unwrap_or_else(|| self.status.updates.to_string()).into();
        ledger.weight_version = self.status.weight_version.clone();
    }
}
