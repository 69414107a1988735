//! Sharing a device with a trainer. All of this needs [`crate::Options::enable_sleep_mode`].

use std::path::Path;

use tokmill_engine::{Control, Parts, WeightSource};

use crate::{Error, Model};

/// What a pause does to the replies that are open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InFlight {
    /// They end at once, with [`crate::Finish::Aborted`].
    Abort,
    /// They run to their ends first.
    Wait,
    /// They go on when the model is resumed.
    Keep,
}

/// What a sleep does with the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sleep {
    /// They wait in host memory.
    ParkWeights,
    /// They are read from their folder again on waking, unless an update has replaced them.
    DropWeights,
}

/// Whether a model generates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// It does.
    Running,
    /// New replies wait.
    Paused,
    /// New replies are refused.
    Asleep,
}

impl Model {
    /// Stops generating until [`Self::resume`]. If the model is paused already, this does nothing.
    pub fn pause(&self, in_flight: InFlight) -> Result<(), Error> {
        let in_flight = match in_flight {
            InFlight::Abort => tokmill_engine::InFlight::Abort,
            InFlight::Wait => tokmill_engine::InFlight::Wait,
            InFlight::Keep => tokmill_engine::InFlight::Keep,
        };
        self.control(Control::Pause { in_flight, clear_cache: false })
    }

    /// Ends a pause.
    pub fn resume(&self) -> Result<(), Error> {
        self.control(Control::Resume)
    }

    /// Gives the device's memory back. Open replies are aborted, unless a pause keeps them.
    pub fn sleep(&self, weights: Sleep) -> Result<(), Error> {
        self.control(Control::Sleep { in_flight: None, park_weights: weights == Sleep::ParkWeights })
    }

    /// Takes the device's memory again. If that is not free, this fails and can be tried again.
    pub fn wake_up(&self) -> Result<(), Error> {
        self.control(Control::Wake(Parts { weights: true, kv: true }))
    }

    /// Loads other weights for the same model from a safetensors folder or a GGUF file, in any state. Open replies go on
    /// with them. If they do not fit, the old ones stay. The default `version` counts the updates.
    pub fn update_weights(&self, folder: impl AsRef<Path>, version: Option<&str>) -> Result<(), Error> {
        let (source, version) = (WeightSource::Path(folder.as_ref().into()), version.map(String::from));
        self.control(Control::Update { source, version, in_flight: tokmill_engine::InFlight::Keep })
    }

    /// Forgets every cached prefix. A sleep or an update does so too.
    pub fn reset_prefix_cache(&self) -> Result<(), Error> {
        self.control(Control::ClearCache)
    }

    /// Ends every open reply, with what it has.
    pub fn abort_requests(&self) {
        self.frontend.engine().abort(|_| true);
    }

    /// A model that is both paused and asleep counts as asleep.
    pub fn state(&self) -> State {
        match self.frontend.engine().status() {
            status if status.is_asleep() => State::Asleep,
            status if status.paused => State::Paused,
            _ => State::Running,
        }
    }

    fn control(&self, control: Control) -> Result<(), Error> {
        self.frontend.engine().control(control).map(drop).map_err(Error::from_engine)
    }
}
