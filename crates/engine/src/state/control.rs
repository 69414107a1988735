//! The engine's states, such as paused and asleep, and the changes between them that a trainer can ask for.

use std::sync::Arc;

use tokmill_models::WeightSource;
use tokmill_runtime::Parts;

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
        source: WeightSource,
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
    pub(crate) fn name(&self) -> &'static str {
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
