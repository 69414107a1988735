//! This worker as its transfers see it: its settings, its name, and the threads that they run on.

use std::sync::{Arc, OnceLock};

use tokmill_engine::Identity;

use crate::config::Settings;
use crate::connection::random_bytes;

/// Each transfer has a thread, and on a producer each of its lanes. Past this many, a worker computes prompts itself and turns consumers away.
const MAX_THREADS: usize = 1024;

pub(super) struct Worker {
    pub settings: Settings,
    /// New for each process.
    pub id: String,
    identity: OnceLock<Identity>,
    /// Each thread holds a clone.
    threads: Arc<()>,
}

/// A name that no one can guess.
pub(super) fn random_name() -> String {
    blake3::Hash::from(random_bytes()).to_hex()[..32].into()
}

impl Worker {
    pub fn new(settings: Settings) -> Self {
        Self { settings, id: random_name(), identity: OnceLock::new(), threads: Arc::new(()) }
    }

    /// It is known once the engine has started.
    pub fn set_identity(&self, identity: &Identity) {
        self.identity.get_or_init(|| identity.clone());
    }

    pub fn identity(&self) -> &Identity {
        self.identity.get().expect("the engine has started")
    }

    /// Work that gets no thread is dropped, which ends its transfer.
    pub fn spawn(&self, name: &str, work: impl FnOnce() + Send + 'static) {
        let counted = self.threads.clone();
        let has_room = Arc::strong_count(&counted) <= MAX_THREADS;
        let run = move || {
            work();
            drop(counted);
        };
        if !has_room || std::thread::Builder::new().name(name.into()).spawn(run).is_err() {
            tracing::warn!("a transfer was given up, as too many are under way");
        }
    }
}
