//! The seam between the engine and a device: compile once, then one call per half step.

use std::sync::Arc;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use tokmill_program::{Adapter, Extent, Head, Op, Program, TokenId};

use crate::{
    AdapterSlot, Batching, Encoder, Feature, Fusion, Mask, Moves, Options, Slots, StatePages, Step, StepOutput,
    Unsupported,
};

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

    /// Loads the weights and takes all the memory that any legal step needs. The runner keeps no `Weight` of the
    /// checkpoint's, whose files may then be overwritten: `Weight::detached` makes a copy.
    fn compile(&self, program: &Program, options: &Options) -> Result<Box<dyn Runner>>;

    /// The same for one rank's [shard](tokmill_program::shard) of a program, whose drafter is a shard too. All ranks
    /// compile at once, each in its own process, and then get the same calls in the same order.
    fn compile_shard(&self, _shard: &Program, _options: &Options, _peers: Arc<dyn Peers>) -> Result<Box<dyn Runner>> {
        Err(Unsupported { platform: self.name(), feature: Feature::Ranks }.into())
    }

    /// The same for a program without KV, and any batch that `largest` holds.
    fn compile_encoder(&self, _program: &Program, _largest: &Extent, _fusion: Fusion) -> Result<Box<dyn Encoder>> {
        Err(Unsupported { platform: self.name(), feature: Feature::Encoders }.into())
    }

    /// The pages that a recurrent program's state takes.
    fn state_pages(&self, _program: &Program, _options: &Options) -> Result<StatePages> {
        Ok(StatePages::default())
    }

    // Stages that share a device divide its memory by the next two.

    /// What `compile` takes with a pool of `pages`.
    fn runner_bytes(&self, _program: &Program, _options: &Options, _pages: usize) -> Result<u64> {
        Ok(0)
    }

    /// What `compile_encoder` takes.
    fn encoder_bytes(&self, _program: &Program, _largest: &Extent) -> Result<u64> {
        Ok(0)
    }

    /// Whether the device's memory is the host's, so that parking weights frees none.
    fn uses_host_memory(&self) -> bool {
        false
    }
}

/// A rank's way to the others, through host memory. A platform may carry its gathers over it, or only what it needs to
/// set up a faster way, such as an id that the first rank makes.
pub trait Peers: Send + Sync {
    /// Every rank calls it in the same order. Returns what each gave, by rank. The lengths may differ.
    fn all_gather(&self, own: Vec<u8>) -> Result<Vec<Vec<u8>>>;
}

impl Feature {
    pub fn require(self, platform: &dyn Platform) -> Result<(), Unsupported> {
        let unsupported = Unsupported { platform: platform.name(), feature: self };
        if platform.features().contains(&self) { Ok(()) } else { Err(unsupported) }
    }
}

impl Options {
    /// Refuses, by name, what these options and their programs need and the platform lacks. It comes before every `compile`.
    pub fn require(&self, program: &Program, platform: &dyn Platform) -> Result<(), Unsupported> {
        self.features(program).into_iter().try_for_each(|feature| feature.require(platform))
    }
}

/// Refuses, by name, an encoder that needs what the platform lacks. It comes before `compile_encoder`.
pub fn require_encoder(program: &Program, platform: &dyn Platform) -> Result<(), Unsupported> {
    Feature::Encoders.require(platform)?;
    let pools = program.first(|op| matches!(op, Op::Gather { .. } | Op::Pool { .. })).is_some();
    if pools || program.attentions().any(|shape| shape.has_two_way_window()) {
        Feature::Pooling.require(platform)?;
    }
    let clamps = program.first(|op| matches!(op, Op::Clamp { .. }));
    clamps.map_or(Ok(()), |_| Feature::Clamp.require(platform))
}

/// What [`Platform::probe`] found.
#[derive(Clone, Debug)]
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

/// Parts of a runner's memory. Scratch goes with the KV pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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

    /// `report` is to be called, from any thread, if the runner fails while no call is waiting for it.
    fn on_failure(&mut self, _report: Box<dyn FnOnce(String) + Send>) {}

    /// Whether later steps report [`StepOutput::kernels`].
    fn profile(&mut self, _on: bool) -> Result<()> {
        Ok(())
    }

    /// Sets aside this much host memory for pages to move to. It is called once, before any step.
    fn add_slots(&mut self, _bytes: usize) -> Result<Arc<dyn Slots>> {
        bail!("this platform cannot move pages")
    }

    /// Starts a batch of moves, between steps and without waiting for the device.
    fn start_moves(&mut self, _moves: Moves) -> Result<()> {
        bail!("this platform has no slots")
    }

    /// Whether the oldest batch in flight has ended, after which it is in flight no longer.
    fn has_moved(&mut self) -> Result<bool> {
        Ok(true)
    }

    /// Starts to put an adapter in a slot, without waiting for the device. The copy follows the steps that have been
    /// submitted, which may read the slot's earlier adapter, and runs beside later ones, which do not name the slot.
    fn start_adapter_load(&mut self, _slot: AdapterSlot, _adapter: Arc<Adapter>) -> Result<()> {
        bail!("this platform has no slots for adapters")
    }

    /// Whether the oldest such load has ended, after which it is in flight no longer.
    fn has_loaded_adapter(&mut self) -> Result<bool> {
        Ok(true)
    }

    // The rest is called only while no step, batch or load is in flight. After an error, the runner is as it was.

    /// Gives its memory back, and loses every row, page and adapter. With `park`, the weights are kept on the host.
    fn sleep(&mut self, _park: bool) -> Result<()> {
        bail!("this platform cannot sleep")
    }

    /// Takes these parts again, unless it has them. Weights that were not parked must then be loaded.
    fn wake(&mut self, _parts: Parts) -> Result<()> {
        Ok(())
    }

    /// Whether it can load the weights of `program`, whose ops and shapes are those that it was compiled for.
    fn check_weights(&mut self, _program: &Program) -> Result<()> {
        Ok(())
    }

    /// Replaces the weights with ones that it has checked. If this fails, it may have written some of them. It may lose
    /// its adapters.
    fn load_weights(&mut self, _program: &Program) -> Result<()> {
        bail!("this platform cannot change its weights")
    }

    /// Replaces the weights of its head with those of one of the same shapes, after its `target`'s. Without this, a head
    /// keeps its weights through sleep and through new ones for the target.
    fn load_head(&mut self, _head: &Head, _target: &Program) -> Result<()> {
        bail!("this platform has no draft heads")
    }

    /// The bytes in use on the device, by any process.
    fn memory_in_use(&mut self) -> u64 {
        0
    }
}
