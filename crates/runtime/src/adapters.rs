//! A runner's slots for adapters. Each row names one, or none, so the adapters in a step change no launch.

use serde::{Deserialize, Serialize};

/// Room on the device for one adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdapterSlot(pub u32);

/// What a runner sets aside for adapters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdapterLimits {
    pub slots: usize,
    /// The most that any update has. An adapter may update any of the program's
    /// [matrices](tokmill_program::Op::matrices), each with a rank of its own.
    pub rank: usize,
}
