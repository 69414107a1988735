//! A part of the served model that runs outside the engine, and changes state with it.

use std::sync::Arc;

use anyhow::Result;
use tokmill_models::WeightSource;

/// Such as a vision tower. The step loop calls it between steps, so a trainer sees one model with one state.
pub trait Companion: Send + Sync {
    /// Gives the device's memory back, and keeps the weights on the host.
    fn sleep(&self) -> Result<()>;

    /// Undoes that.
    fn wake(&self) -> Result<()>;

    /// Checks what new weights have for it, and changes nothing yet. It takes no more work
    /// until the result has been called or dropped.
    fn read(self: Arc<Self>, source: &WeightSource) -> Result<LoadWeights>;
}

/// Loads what [`Companion::read`] found, once it is awake.
pub type LoadWeights = Box<dyn FnOnce() -> Result<()>>;
