//! The seam between the engine and a device: compile once, then one call per half step.

use std::sync::Arc;

use anyhow::{Result, bail};

use crate::drafts::Drafter;
use crate::sparse::Sparsity;
use crate::{Encoder, Extent, Feature, Mask, Moves, Program, Routing, Slots, Step, StepOutput, TokenId, Unsupported};

/// A kind of device that runs programs.
pub trait Platform: Send + Sync {
    /// The name that `--platform` takes.
    fn name(&self) -> &'static str;

    /// What it has beyond dense text models in floats. All else is refused by name, and never reaches `compile`.
    fn features(&self) -> Vec<Feature>;

    /// The device that `compile` would use, or why there is none.
    fn probe(&self) -> Result<Device, Unavailable>;

    /// Whether that device is software that stands in for hardware. Then the platform is used only if it is named.
    fn is_emulated(&self) -> bool {
        false
    }

    /// What suits `program` on the device that `probe` found, unless the user says otherwise.
    fn batching(&self, device: &Device, _program: &Program) -> Batching {
        device.batching
    }

    /// Loads the weights and takes all the memory that any legal step needs.
    fn compile(&self, program: &Program, options: &Options) -> Result<Box<dyn Runner>>;

    /// The same for a program without KV, and any batch that `largest` holds.
    #[doc(hidden)]
    fn compile_encoder(&self, _program: &Program, _largest: &Extent) -> Result<Box<dyn Encoder>> {
        Err(Unsupported { platform: self.name(), feature: Feature::Encoders }.into())
    }

    // Stages that share a device divide its memory by the next two.

    /// What `compile` takes with a pool of `pages`.
    fn runner_bytes(&self, _program: &Program, _options: &Options, _pages: usize) -> Result<u64> {
        Ok(0)
    }

    /// What `compile_encoder` takes.
    #[doc(hidden)]
    fn encoder_bytes(&self, _program: &Program, _largest: &Extent) -> Result<u64> {
        Ok(0)
    }

    /// Whether the device's memory is the host's, so that parking weights frees none.
    fn uses_host_memory(&self) -> bool {
        false
    }
}

/// What [`Platform::probe`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Device {
    /// The device, and the kernel path chosen for it.
    pub description: String,
    /// That path alone. Devices with the same one give the same bits.
    pub kernels: &'static str,
    pub total_memory: u64,
    pub free_memory: u64,
    /// What suits this device, before the model is known.
    pub batching: Batching,
    /// The tokens in a step whose arithmetic takes about as long as reading its weights.
    pub break_even: f32,
}

impl Device {
    /// Its memory is 0, which stands for unknown, and its `break_even` that of a device without matrix units.
    pub fn new(description: impl Into<String>, kernels: &'static str, batching: Batching) -> Self {
        Self { description: description.into(), kernels, total_memory: 0, free_memory: 0, batching, break_even: 8.0 }
    }
}

/// Why [`Platform::probe`] found no device. `tokmill doctor` prints it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Unavailable {
    pub reason: String,
    /// What to install or change.
    pub remedy: String,
    /// The machine has the hardware, so passing over this platform deserves a warning.
    pub hardware_present: bool,
}

impl Unavailable {
    pub fn new(reason: impl Into<String>, remedy: impl Into<String>, hardware_present: bool) -> Self {
        Self { reason: reason.into(), remedy: remedy.into(), hardware_present }
    }
}

/// The limits of one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Batching {
    /// Requests that run at once.
    pub rows: usize,
    /// Picks in one step, and also sparse positions. Each needs a good deal of scratch.
    pub picks: usize,
    /// Tokens in one step, over all spans.
    pub step_tokens: usize,
}

impl Batching {
    pub const fn new(rows: usize, picks: usize, step_tokens: usize) -> Self {
        Self { rows, picks, step_tokens }
    }
}

/// How weights or KV are to be kept on the device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// The checkpoint's own for weights, and the platform's choice for KV.
    #[default]
    Auto,
    Fp8,
    /// For weights alone: [`Quant::Q8_0`](crate::Quant::Q8_0).
    Int8,
}

/// What a program is compiled for.
#[derive(Clone, Debug)]
#[non_exhaustive]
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
    #[doc(hidden)]
    pub sparsity: Sparsity,
    pub drafter: Option<Drafter>,
    /// The checkpoint's files may be rewritten once the weights are loaded.
    #[doc(hidden)]
    pub updatable: bool,
    /// Pages keep the experts that their tokens went to.
    #[doc(hidden)]
    pub records_experts: bool,
    /// Admissions may bring embeddings, and pool tokens. A draft model sees the embeddings' tokens instead.
    #[doc(hidden)]
    pub embeddings: bool,
}

impl Options {
    pub fn new(batching: Batching, context: usize, vocab: usize) -> Self {
        Self {
            batching,
            context,
            vocab,
            pages: None,
            memory_share: 0.9,
            weights: Precision::Auto,
            kv: Precision::Auto,
            sparsity: Sparsity::default(),
            drafter: None,
            updatable: false,
            records_experts: false,
            embeddings: false,
        }
    }

    /// What pages record of a program's experts.
    #[doc(hidden)]
    pub fn routing(&self, program: &Program) -> Option<Routing> {
        Routing::of(program).filter(|_| self.records_experts)
    }

    /// The target and any draft model, in the order of [`crate::Role`], each with its own options.
    #[doc(hidden)]
    pub fn programs<'a>(&'a self, target: &'a Program) -> Vec<(&'a Program, Options)> {
        let Self { batching, context, vocab, kv, .. } = *self;
        let draft = self.drafter.as_ref().and_then(Drafter::model);
        let draft = draft.map(|program| (program, Self { kv, ..Self::new(batching, context, vocab) }));
        [(target, Self { drafter: None, ..self.clone() })].into_iter().chain(draft).collect()
    }
}

/// Parts of a runner's memory. Scratch goes with the KV pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parts {
    pub weights: bool,
    pub kv: bool,
}

/// A compiled program with its rows and KV pool. Each step is `forward`, then `sample`, then `wait`. Two steps may be
/// in flight: the next `forward` can follow this step's `sample` at once. An error in a step is fatal to the runner.
pub trait Runner: Send {
    /// The size of the KV pool.
    fn pages(&self) -> usize;

    /// Starts a step's forward pass, without waiting for the device.
    fn forward(&mut self, step: Step) -> Result<()>;

    /// Each span's draft tokens. It is called after a step with [`Step::shows_drafts`], and waits for its drafter alone.
    fn drafts(&mut self) -> Result<Vec<Vec<TokenId>>>;

    /// Starts the sampling of the step last given to `forward`, without waiting for the device.
    fn sample(&mut self, masks: Vec<Mask>) -> Result<()>;

    /// Blocks until the oldest step in flight is done.
    fn wait(&mut self) -> Result<StepOutput>;

    /// Whether later steps report [`StepOutput::kernels`].
    #[doc(hidden)]
    fn profile(&mut self, _on: bool) -> Result<()> {
        Ok(())
    }

    /// Sets aside this much host memory for pages to move to. It is called once, before any step.
    #[doc(hidden)]
    fn add_slots(&mut self, _bytes: usize) -> Result<Arc<dyn Slots>> {
        bail!("this platform cannot move pages")
    }

    /// Starts a batch of moves, between steps and without waiting for the device.
    #[doc(hidden)]
    fn start_moves(&mut self, _moves: Moves) -> Result<()> {
        bail!("this platform has no slots")
    }

    /// Whether the oldest batch in flight has ended, after which it is in flight no longer.
    #[doc(hidden)]
    fn has_moved(&mut self) -> Result<bool> {
        Ok(true)
    }

    // The rest is called only while no step or batch is in flight. After an error, the runner is as it was.

    /// Gives its memory back, and loses every row and page. With `park`, the weights are kept on the host.
    #[doc(hidden)]
    fn sleep(&mut self, _park: bool) -> Result<()> {
        bail!("this platform cannot sleep")
    }

    /// Takes these parts again, unless it has them. Weights that were not parked must then be loaded.
    #[doc(hidden)]
    fn wake(&mut self, _parts: Parts) -> Result<()> {
        Ok(())
    }

    /// Whether it can load the weights of `program`, whose ops and shapes are those that it was compiled for.
    #[doc(hidden)]
    fn check_weights(&mut self, _program: &Program) -> Result<()> {
        Ok(())
    }

    /// Replaces the weights with ones that it has checked. If this fails, it may have written some of them.
    #[doc(hidden)]
    fn load_weights(&mut self, _program: &Program) -> Result<()> {
        bail!("this platform cannot change its weights")
    }

    /// The bytes in use on the device, by any process.
    fn memory_in_use(&mut self) -> u64 {
        0
    }
}
