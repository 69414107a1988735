//! The thread that plans steps, runs them and hands out their tokens. `run` has the loop itself.

mod command;
mod companion;
mod controller;
mod handle;
mod run;
mod trace;
mod tracker;

pub(crate) use command::{Command, Submission};
pub use companion::{Companion, LoadWeights};
pub(crate) use controller::Controller;
pub(crate) use handle::StepLoopHandle;
pub(crate) use run::StepLoop;
pub use trace::Trace;
pub(crate) use tracker::RequestTracker;
