//! Runs steps: writes a step's spans to the device, submits its launches, and collects its picks.

use anyhow::{Context, Result, ensure};
use tokmill_program::TokenId;
use tokmill_runtime::{Batching, Mask, Options, Runner, Step, StepOutput};
use wgpu::{CommandEncoder, SubmissionIndex};

use super::flight::Flight;
use super::load::{self, Bound, Loaded};
use super::profile::Stamps;
use super::rows::Rows;
use crate::device::{Download, Gpu, TIMESTAMPS};
use crate::kernels::abi::Size;
use crate::plan::{Buffer, Plan, Tiling, mask_words};

pub struct WgpuRunner {
    gpu: &'static Gpu,
    loaded: Loaded,
    pages: usize,
    batching: Batching,
    mask_words: usize,
    tilings: Vec<Tiling>,
    rows: Rows,
    /// Steps use these in turn.
    slots: [StepSlot; 2],
    started: usize,
    finished: usize,
    is_profiling: bool,
    /// The device's clock at a profile's first kernel.
    origin: Option<u64>,
}

/// What a step holds while it is in flight.
struct StepSlot {
    flight: Flight,
    picked: Download,
    guesses: Download,
    /// The guesses, if the host has read them already.
    guessed: Option<Vec<u32>>,
    stamps: Option<Stamps>,
    /// The submission that drafts, if the host wants to see that, and the step's last.
    drafted: Option<SubmissionIndex>,
    done: Option<SubmissionIndex>,
}

impl StepSlot {
    fn encode(&mut self, gpu: &Gpu, launches: &[Bound]) -> CommandEncoder {
        let mut encoder = gpu.encoder();
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for launch in launches {
            let size = launch.grid.tiling().map_or(&self.flight.size, |tiling| &self.flight.tiled_sizes[tiling]);
            let [x, y, z] = launch.grid.workgroups(size).map(|count| count as u32);
            if x > 0 {
                self.stamps.iter_mut().for_each(|stamps| stamps.stamp(&mut pass, Some(launch.name)));
                pass.set_pipeline(&launch.pipeline);
                pass.set_bind_group(0, &launch.group, &[]);
                pass.set_immediates(0, bytemuck::bytes_of(&launch.args));
                pass.set_immediates(0, bytemuck::bytes_of(size));
                pass.dispatch_workgroups(x, y, z);
            }
        }
        self.stamps.iter_mut().for_each(|stamps| stamps.stamp(&mut pass, None));
        drop(pass);
        encoder
    }

    /// The submission that drafts must have been waited for.
    fn guesses(&mut self) -> Result<Vec<u32>> {
        let guesses = self.guessed.take().map_or_else(|| self.guesses.finish(self.flight.size.picks as usize), Ok)?;
        Ok(self.guessed.insert(guesses).clone())
    }
}

impl WgpuRunner {
    pub fn new(gpu: &'static Gpu, plan: Plan, options: &Options) -> Result<Self> {
        let pages = plan.pages;
        let tilings = plan.tilings.clone();
        let rows = Rows::new(options, &plan);
        let loaded = load::load(gpu, plan)?;
        let slot = |()| {
            let [picked, guesses] =
                [Buffer::Picked, Buffer::Guesses].map(|it| Download::new(gpu, loaded.buffers[&it].size()));
            StepSlot {
                flight: Flight::default(),
                picked,
                guesses,
                guessed: None,
                stamps: None,
                drafted: None,
                done: None,
            }
        };
        Ok(Self {
            gpu,
            slots: [(); 2].map(slot),
            loaded,
            pages,
            batching: options.batching,
            mask_words: mask_words(options),
            tilings,
            rows,
            started: 0,
            finished: 0,
            is_profiling: false,
            origin: None,
        })
    }

    fn start(&mut self, step: Step) -> Result<()> {
        ensure!(self.started - self.finished < 2, "two steps are already in flight");
        let gpu = self.gpu;
        let loaded = &self.loaded;
        step.admissions.iter().try_for_each(|new| self.rows.admit(new, gpu, loaded))?;
        step.spans.iter().try_for_each(|span| self.rows.map(span, gpu, loaded))?;
        let mut flight = Flight::new(&step.spans);
        let Size { spans, tokens, picks, .. } = flight.size;
        let most = self.batching;
        let is_legal =
            spans as usize <= most.rows && tokens as usize <= most.step_tokens && picks as usize <= most.picks;
        ensure!(is_legal, "a step of {spans} spans, {tokens} tokens and {picks} picks exceeds {most:?}");
        for (index, tiling) in self.tilings.iter().enumerate() {
            let (tiles, size) = tiling.cut(&flight.spans, flight.size);
            gpu.write(&loaded.buffers[&Buffer::Tiles(index)], 0, &tiles);
            flight.tiled_sizes.push(size);
        }
        gpu.write(&loaded.buffers[&Buffer::Spans], 0, &flight.spans);

        let slot = &mut self.slots[self.started % 2];
        slot.flight = flight;
        slot.guessed = None;
        slot.drafted = None;
        slot.stamps = self.is_profiling.then(|| slot.stamps.take().unwrap_or_else(|| Stamps::new(gpu)));

        let (drafting, rest) = loaded.forward.split_at(step.shows_drafts.into());
        if step.shows_drafts {
            let mut encoder = slot.encode(gpu, drafting);
            slot.guesses.start(&mut encoder, &loaded.buffers[&Buffer::Guesses]);
            slot.drafted = Some(gpu.submit(Some(encoder))?);
        }
        gpu.submit(Some(slot.encode(gpu, rest))).map(drop)
    }

    fn draw(&mut self, masks: Vec<Mask>) -> Result<()> {
        let gpu = self.gpu;
        let buffers = &self.loaded.buffers;
        let slot = &mut self.slots[self.started % 2];
        if !masks.is_empty() {
            gpu.write(&buffers[&Buffer::Masks], 0, &slot.flight.add_masks(masks, self.mask_words)?);
            gpu.write(&buffers[&Buffer::Spans], 0, &slot.flight.spans);
        }
        let mut encoder = slot.encode(gpu, &self.loaded.sample);
        slot.picked.start(&mut encoder, &buffers[&Buffer::Picked]);
        if slot.drafted.is_none() {
            slot.guesses.start(&mut encoder, &buffers[&Buffer::Guesses]);
        }
        slot.stamps.iter_mut().for_each(|stamps| stamps.download(&mut encoder));
        slot.done = Some(gpu.submit(Some(encoder))?);
        self.started += 1;
        Ok(())
    }
}

impl Drop for WgpuRunner {
    /// wgpu frees buffers only when it is next polled.
    fn drop(&mut self) {
        self.loaded.buffers.values().for_each(wgpu::Buffer::destroy);
        // A device that has failed has nothing left to free.
        let _ = self.gpu.device.poll(wgpu::PollType::wait_indefinitely());
    }
}

impl Runner for WgpuRunner {
    fn pages(&self) -> usize {
        self.pages
    }

    fn forward(&mut self, step: Step) -> Result<()> {
        self.gpu.checked(|| self.start(step))
    }

    fn drafts(&mut self) -> Result<Vec<Vec<TokenId>>> {
        let slot = &mut self.slots[self.started % 2];
        self.gpu.wait(slot.drafted.clone().context("the step does not show its drafts")?)?;
        slot.guesses().map(|guesses| slot.flight.drafts(&guesses))
    }

    fn sample(&mut self, masks: Vec<Mask>) -> Result<()> {
        self.gpu.checked(|| self.draw(masks))
    }

    fn wait(&mut self) -> Result<StepOutput> {
        let slot = &mut self.slots[self.finished % 2];
        self.gpu.wait(slot.done.take().context("no step is in flight")?)?;
        self.finished += 1;
        let picked = slot.picked.finish(slot.flight.size.picks as usize)?;
        let guesses = slot.guesses()?;
        let mut output = slot.flight.output(&picked, &guesses);
        if let Some(stamps) = &mut slot.stamps {
            output.kernels = stamps.times(self.gpu, &mut self.origin)?;
        }
        Ok(output)
    }

    /// A device that cannot time its kernels reports none.
    fn profile(&mut self, on: bool) -> Result<()> {
        self.is_profiling = on && self.gpu.device.features().contains(TIMESTAMPS);
        self.origin = self.origin.filter(|_| !on);
        Ok(())
    }
}
