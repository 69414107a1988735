//! The seam between the engine and a device: compile once, then one call per half step.

use anyhow::Result;

use crate::sparse::Sparsity;
use crate::{Mask, Program, Step, StepOutput};

pub trait Platform: Send + Sync {
    /// The name that `--platform` takes.
    fn name(&self) -> &'static str;

    /// The device that `compile` would use, or why there is none.
    fn probe(&self) -> Result<Device, Unavailable>;

    /// What suits `program` on the device that `probe` found, unless the user says otherwise.
    fn batching(&self, device: &Device, _program: &Program) -> Batching {
        device.batching
    }

    /// Loads the weights and takes all the memory that any legal step needs.
    fn compile(&self, program: &Program, options: &Options) -> Result<Box<dyn Runner>>;
}

#[derive(Clone, Debug)]
pub struct Device {
    /// The device, and the kernel path chosen for it.
    pub description: String,
    pub total_memory: u64,
    pub free_memory: u64,
    /// What suits this device, before the model is known.
    pub batching: Batching,
}

#[derive(Clone, Debug)]
pub struct Unavailable {
    pub reason: String,
    /// What to install or change.
    pub remedy: String,
    /// The machine has the hardware, so passing over this platform deserves a warning.
    pub hardware_present: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Batching {
    /// Requests that run at once. It also bounds the picks of one step.
    pub rows: usize,
    /// Tokens in one step, over all spans.
    pub step_tokens: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Precision {
    /// The checkpoint's own for weights, and the platform's choice for KV.
    #[default]
    Auto,
    Fp8,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub batching: Batching,
    /// The most tokens that a row holds, the last drawn one included.
    pub context: usize,
    /// The tokenizer's size. Logits from this id up are padding: never drawn, and no part of any softmax.
    pub vocab: usize,
    /// The size of the KV pool. `None` fits it to `memory_share`.
    pub pages: Option<usize>,
    /// The share of the device's memory that weights, scratch and KV may take together.
    pub memory_share: f64,
    pub weights: Precision,
    pub kv: Precision,
    pub sparsity: Sparsity,
}

/// A compiled program with its rows and KV pool. Each step is `forward`, then `sample`, then `wait`. Two steps may be
/// in flight: the next `forward` can follow this step's `sample` at once. An error is fatal to the runner.
pub trait Runner: Send {
    /// The size of the KV pool.
    fn pages(&self) -> usize;

    /// Starts a step's forward pass, without waiting for the device.
    fn forward(&mut self, step: Step) -> Result<()>;

    /// Starts the sampling of the step last given to `forward`, without waiting for the device.
    fn sample(&mut self, masks: Vec<Mask>) -> Result<()>;

    /// Blocks until the oldest step in flight is done.
    fn wait(&mut self) -> Result<StepOutput>;

    /// Whether later steps report [`StepOutput::kernels`].
    fn profile(&mut self, _on: bool) -> Result<()> {
        Ok(())
    }
}
