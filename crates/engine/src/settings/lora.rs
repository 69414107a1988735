//! The settings for LoRA adapters.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use tokmill_runtime::AdapterLimits;

const USUAL_SLOTS: usize = 4;
const USUAL_RANK: usize = 16;
/// Far above any real setting, and low enough that no platform's sizes overflow.
const MOST_SLOTS: usize = 1024;
const MOST_RANK: usize = 4096;

#[derive(Clone, Debug, Default)]
pub struct LoraConfig {
    /// The adapters to start with.
    pub modules: Vec<AdapterSource>,
    /// That of the requests that name none.
    pub default: Option<AdapterSource>,
    /// The device's slots, and so the most adapters in one step.
    pub max_loras: Option<usize>,
    /// Unset, it is 16, or the largest among the adapters that it starts with if that is more.
    pub max_lora_rank: Option<usize>,
    /// How many adapters stay in host memory while no request has them. The others are read again. Unset, all stay.
    pub max_cpu_loras: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct AdapterSource {
    /// What requests call it.
    pub name: String,
    /// The hub name or folder, as the user gave it.
    pub root: String,
    /// Its folder on this machine.
    pub path: PathBuf,
}

impl LoraConfig {
    /// For when its first adapters have this rank at most.
    pub(crate) fn limits(&self, largest_rank: usize) -> Result<AdapterLimits> {
        let slots = self.max_loras.unwrap_or(USUAL_SLOTS);
        let rank = self.max_lora_rank.unwrap_or(USUAL_RANK.max(largest_rank));
        for (flag, value, most) in [("--max-loras", slots, MOST_SLOTS), ("--max-lora-rank", rank, MOST_RANK)] {
            ensure!((1..=most).contains(&value), "{flag} is {value}; it must be from 1 to {most}");
        }
        ensure!(self.max_cpu_loras != Some(0), "--max-cpu-loras is 0; it must be at least 1");
        Ok(AdapterLimits { slots, rank })
    }
}
