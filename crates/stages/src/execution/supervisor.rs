//! What the stages of a process have in common: their statistics, and why they take no more work.

use std::sync::{Arc, Mutex};

use tokio::sync::watch;
use tokmill_engine::Error;

use crate::threads::lock;

#[derive(Clone, Debug, Default)]
pub struct StageStats {
    pub name: &'static str,
    pub passes: u64,
    /// Over all passes.
    pub items: u64,
    /// The pieces of work in the pass that is running.
    pub running: usize,
    /// Those, and the ones that wait.
    pub open: usize,
}

#[derive(Default)]
pub struct Supervisor {
    /// `None` while the stages run.
    stop_reason: watch::Sender<Option<Error>>,
    stats: Mutex<Vec<Arc<Mutex<StageStats>>>>,
}

impl Supervisor {
    /// The statistics that a new stage is to keep up to date.
    pub fn register(&self, name: &'static str) -> Arc<Mutex<StageStats>> {
        let stats = Arc::new(Mutex::new(StageStats { name, ..StageStats::default() }));
        lock(&self.stats).push(stats.clone());
        stats
    }

    pub fn stats(&self) -> Vec<StageStats> {
        lock(&self.stats).iter().map(|stats| lock(stats).clone()).collect()
    }

    /// The first reason stands.
    pub fn stop(&self, error: Error) {
        self.stop_reason.send_modify(|reason| {
            reason.get_or_insert(error);
        });
    }

    pub fn health(&self) -> Result<(), Error> {
        self.stop_reason.borrow().clone().map_or(Ok(()), Err)
    }

    /// Resolves if a stage fails for good. A shutdown does not count.
    pub async fn dead(&self) -> Error {
        self.stopped_by(|reason| matches!(reason, Error::Dead(_))).await
    }

    /// The result of `work`, unless the stages stop first.
    pub async fn unless_stopped<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        tokio::select! {
            biased;
            reason = self.stopped_by(|_| true) => Err(reason),
            result = work => result,
        }
    }

    async fn stopped_by(&self, counts: fn(&Error) -> bool) -> Error {
        self.stop_reason.subscribe().wait_for(|reason| reason.as_ref().is_some_and(counts)).await.ok();
        self.health().expect_err("the stages have stopped")
    }
}
