//! Runs steps: writes a step's spans to the device, submits its launches, and collects its picks.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokmill_program::TokenId;
use tokmill_runtime::{Batching, Mask, Options, Runner, Step, StepOutput};
use wgpu::{CommandEncoder, SubmissionIndex};

use super::flight::Flight;
use super::load::{self, Bound, Loaded};
use super::profile::Stamps;
use super::rows::Rows;
use super::vectors;
use crate::device::{Download, Gpu, TIMESTAMPS};
use crate::plan::{Buffer, Plan, mask_words};

pub struct WgpuRunner {
    gpu: &'static Gpu,
    loaded: Loaded,
    batching: Batching,
    mask_words: usize,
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
    fn encode(&mut self, gpu: &Gpu, loaded: &Loaded, launches: &[Bound]) -> CommandEncoder {
        let mut encoder = gpu.encoder();
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for launch in launches.iter().filter(|launch| self.flight.sizes.needs(launch)) {
            self.stamps.iter_mut().for_each(|stamps| stamps.stamp(&mut pass, Some(launch.name)));
            loaded.dispatch(&mut pass, launch, &self.flight.sizes);
        }
        self.stamps.iter_mut().for_each(|stamps| stamps.stamp(&mut pass, None));
        drop(pass);
        encoder
    }

    /// The submission that drafts must have been waited for.
    fn guesses(&mut self) -> Result<Vec<u32>> {
        let guesses = self.guessed.take().map_or_else(|| self.guesses.finish(self.flight.picks()), Ok)?;
        Ok(self.guessed.insert(guesses).clone())
    }
}

impl WgpuRunner {
    pub fn new(gpu: &'static Gpu, mut plan: Plan, options: &Options) -> Result<Self> {
        let rows = Rows::new(options, &plan);
        let constants = std::mem::take(&mut plan.constants);
        let loaded = load::load(gpu, Arc::new(plan), &constants)?;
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
            batching: options.batching,
            mask_words: mask_words(options),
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
        step.admissions.iter().try_for_each(|new| self.rows.admit(new, loaded))?;
        step.spans.iter().try_for_each(|span| self.rows.map(span, loaded))?;
        let plan = &loaded.plan;
        let mut flight = Flight::new(&step.spans, plan.text_start);
        let spans = step.spans.len();
        let tokens: usize = step.spans.iter().map(|span| span.len).sum();
        let picks = flight.picks();
        let most = self.batching;
        let is_legal = spans <= most.rows && tokens <= most.step_tokens && picks <= most.picks;
        ensure!(is_legal, "a step of {spans} spans, {tokens} tokens and {picks} picks exceeds {most:?}");
        let queries: Vec<_> = plan.tilings.iter().map(|tiling| flight.queries(tiling.pairing, plan)).collect();
        loaded.write_tiles(&queries, &mut flight.sizes);
        loaded.write(Buffer::Spans, 0, &flight.spans);
        vectors::write_sources(&step.spans, &self.rows, loaded, &mut flight.sizes)?;
        vectors::write_stand_ins(&step.spans, &self.rows, loaded)?;

        let slot = &mut self.slots[self.started % 2];
        slot.flight = flight;
        slot.guessed = None;
        slot.drafted = None;
        slot.stamps = self.is_profiling.then(|| slot.stamps.take().unwrap_or_else(|| Stamps::new(gpu)));

        let (drafting, rest) = loaded.forward.split_at(step.shows_drafts.into());
        if step.shows_drafts {
            let mut encoder = slot.encode(gpu, loaded, drafting);
            slot.guesses.start(&mut encoder, &loaded.buffers[&Buffer::Guesses]);
            slot.drafted = Some(gpu.submit(Some(encoder))?);
        }
        gpu.submit(Some(slot.encode(gpu, loaded, rest))).map(drop)
    }

    fn draw(&mut self, masks: Vec<Mask>) -> Result<()> {
        let gpu = self.gpu;
        let buffers = &self.loaded.buffers;
        let slot = &mut self.slots[self.started % 2];
        if !masks.is_empty() {
            gpu.write(&buffers[&Buffer::Masks], 0, &slot.flight.add_masks(masks, self.mask_words)?);
            gpu.write(&buffers[&Buffer::Spans], 0, &slot.flight.spans);
        }
        let mut encoder = slot.encode(gpu, &self.loaded, &self.loaded.sample);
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

impl Runner for WgpuRunner {
    fn pages(&self) -> usize {
        self.loaded.plan.pages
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
        let picked = slot.picked.finish(slot.flight.picks())?;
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
