//! Carries out a change of state: a pause, a sleep, a wake-up or new weights.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use tokmill_models::{Checkpoint, WeightSource};
use tokmill_program::{Head, Program};
use tokmill_runtime::{Parts, Runner};

use super::companion::{Companion, LoadWeights};
use super::tracker::RequestTracker;
use crate::adapters::Adapters;
use crate::error::Error;
use crate::state::{Control, InFlight, Status, Weights};

pub(crate) struct Controller {
    pub status: Status,
    /// What is being served, and where it came from.
    pub checkpoint: Checkpoint,
    pub adapters: Option<Arc<Adapters>>,
    /// The runner drafts with the checkpoint's MTP layer.
    pub has_own_head: bool,
    pub companion: Option<Arc<dyn Companion>>,
}

/// Weights that have been checked.
struct NewWeights {
    checkpoint: Checkpoint,
    program: Program,
    /// transformers saves no MTP layer, and then the served one stays. So it does if the new one cannot be read.
    head: Option<Head>,
    load_companion: Option<LoadWeights>,
}

impl Controller {
    /// No step may be in flight. After an error the engine is as it was, unless writing the weights failed halfway.
    pub fn apply(
        &mut self,
        control: Control,
        runner: &mut dyn Runner,
        tracker: &mut RequestTracker,
    ) -> Result<(), Error> {
        let gib = |runner: &mut dyn Runner| format!("{:.2}", runner.memory_in_use() as f64 / f64::from(1 << 30));
        let name = control.name();
        let began = Instant::now();
        let before = gib(runner);
        let outcome = self.change(control, runner, tracker);
        let state = self.status.name();
        let ms = began.elapsed().as_millis() as u64;
        tracing::info!(ok = outcome.is_ok(), state, ms, "{name}: device memory in use {before} -> {} GiB", gib(runner));
        outcome
    }

    fn change(&mut self, control: Control, runner: &mut dyn Runner, tracker: &mut RequestTracker) -> Result<(), Error> {
        let conflict = |error: anyhow::Error| Error::Conflict(format!("{error:#}"));
        match control {
            Control::Pause { clear_cache, .. } => {
                self.status.paused = true;
                if clear_cache {
                    tracker.scheduler.clear_cache();
                }
            }
            Control::Resume => self.status.paused = false,
            Control::ClearCache => tracker.scheduler.clear_cache(),
            Control::Sleep { park_weights, .. } => {
                let park = park_weights && matches!(self.status.weights, Weights::Loaded | Weights::Parked);
                runner.sleep(park).context("the engine could not sleep").map_err(conflict)?;
                self.status.weights = if park { Weights::Parked } else { Weights::Dropped };
                self.status.has_kv = false;
                tracker.scheduler.start_over();
                self.companion.iter().try_for_each(|companion| companion.sleep()).map_err(conflict)?;
            }
            Control::Wake(parts) => {
                self.wake(parts, runner).map_err(conflict)?;
                if self.status.weights == Weights::Blank && self.status.has_kv {
                    self.reload(runner, tracker).map_err(conflict)?;
                }
            }
            Control::Update { source, version, in_flight } => {
                let refuse = |error| Error::invalid("model_path", format!("{error:#}"));
                let weights = self.read(&source, runner).map_err(refuse)?;
                self.wake(Parts { weights: true, kv: false }, runner).map_err(conflict)?;
                if in_flight == InFlight::Abort {
                    tracker.abort_all();
                }
                self.load(weights, runner, tracker).map_err(conflict)?;
                self.count_update(version, tracker);
            }
        }
        Ok(())
    }

    fn wake(&mut self, parts: Parts, runner: &mut dyn Runner) -> Result<()> {
        let has_no_memory = matches!(self.status.weights, Weights::Parked | Weights::Dropped);
        let companion = self.companion.as_ref().filter(|_| parts.weights && has_no_memory);
        let woken = companion.map_or(Ok(()), |companion| companion.wake()).and_then(|()| runner.wake(parts));
        if woken.is_err() {
            companion.map_or(Ok(()), |companion| companion.sleep())?;
        }
        woken.context("the engine is still asleep; free the device's memory, and try again")?;
        self.status.has_kv |= parts.kv;
        self.status.weights = match self.status.weights {
            Weights::Parked if parts.weights => Weights::Loaded,
            Weights::Dropped if parts.weights => Weights::Blank,
            unchanged => unchanged,
        };
        Ok(())
    }

    /// Dropped weights that no update has replaced come from their folder again, which a trainer may have written to.
    fn reload(&mut self, runner: &mut dyn Runner, tracker: &mut RequestTracker) -> Result<()> {
        let source =
            self.checkpoint.source().context("the weights were dropped, and came from tensors; update them")?;
        let read = self.read(&source, runner);
        let weights = read.context("the weights were dropped; update them, since their folder is of no use")?;
        let is_new = !weights.checkpoint.has_same_files(&self.checkpoint);
        self.load(weights, runner, tracker)?;
        if is_new {
            self.count_update(None, tracker);
        }
        Ok(())
    }

    fn read(&self, source: &WeightSource, runner: &mut dyn Runner) -> Result<NewWeights> {
        let load_companion = self.companion.clone().map(|companion| companion.read(source)).transpose()?;
        let (checkpoint, program) = match source {
            WeightSource::Path(path) => self.checkpoint.successor(path)?,
            WeightSource::Lent(tensors) => self.checkpoint.lent_successor(tensors)?,
        };
        if let WeightSource::Lent(tensors) = source {
            // Those that loading has copied are in no program, so nothing later would see that their copy failed.
            let unread = tensors.iter().find(|tensor| tensor.storage.changed_file().is_some());
            unread.map_or(Ok(()), |tensor| Err(anyhow::anyhow!("the tensor {} could not be read", tensor.name)))?;
        }
        runner.check_weights(&program)?;
        let head = (self.has_own_head && checkpoint.has_mtp()).then(|| checkpoint.mtp(&program));
        // No reply depends on it, so it is no reason to refuse the weights.
        let warn = |error: &anyhow::Error| tracing::warn!("the new MTP layer is left unused: {error:#}");
        let head = head.and_then(|head| head.inspect_err(warn).ok());
        Ok(NewWeights { checkpoint, program, head, load_companion })
    }

    fn load(&mut self, weights: NewWeights, runner: &mut dyn Runner, tracker: &mut RequestTracker) -> Result<()> {
        let NewWeights { checkpoint, program, head, load_companion } = weights;
        tracker.scheduler.start_over();
        tracker.scheduler.clear_cache();
        self.status.weights = Weights::Blank;
        if let Some(digest) = &mut self.status.digest {
            *digest = checkpoint.digest(&program);
        }
        if let Some(adapters) = &self.adapters {
            adapters.set_base(checkpoint.base_model(&program));
        }
        runner
            .load_weights(&program)
            .and_then(|()| head.iter().try_for_each(|head| runner.load_head(head, &program)))
            .and_then(|()| tokmill_models::check_unchanged(&program))
            .and_then(|()| load_companion.map_or(Ok(()), |load| load()))
            .context("the weights are half written, so the engine sleeps; update them again")?;
        self.status.weights = Weights::Loaded;
        self.checkpoint = checkpoint;
        Ok(())
    }

    fn count_update(&mut self, version: Option<String>, tracker: &mut RequestTracker) {
        self.status.updates += 1;
        self.status.weight_version = version.unwrap_or_else(|| self.status.updates.to_string()).into();
        tracker.weight_version = self.status.weight_version.clone();
    }
}
