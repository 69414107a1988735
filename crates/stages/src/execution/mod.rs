//! Runs stages: the batching loop, the swapping of stages that do not fit their device together, and their health.

mod residency;
mod stage;
mod supervisor;

pub use self::residency::Residency;
pub use self::stage::{SinglePass, Stage, Work, is_finite};
pub use self::supervisor::{StageStats, Supervisor};
