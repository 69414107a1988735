//! Runs steps: writes a step's spans to the device, submits its launches, and collects its picks.

use anyhow::{Context, Result, ensure};
use tokmill_program::TokenId;
use tokmill_runtime::{Batching, Mask, Options, Runner, Step, StepOutput};
use wgpu::{CommandEncoder, SubmissionIndex};

use crate::abi::Size;
use crate::attention::Tiling;
use crate::flight::{Download, Flight};
use crate::gpu::{Gpu, TIMESTAMPS};
use crate::load::{self, Bound, Loaded};
use crate::plan::{Buffer, Plan};
use crate::profile::Stamps;
use crate::rows::{self, Rows};

pub struct WgpuRunner {
    gpu: &'static Gpu,
    loaded: Loaded,
    pages: usize,
    batching: Batching,
    mask_words: usize,
    tiling: Tiling,
    rows: Rows,
    /// Steps use these in turn.
    berths: [Berth; 2],
    started: usize,
    finished: usize,
    is_profiling: bool,
    /// The device's clock at a profile's first kernel.
    origin: Option<u64>,
}

/// What a step holds while it is in flight.
struct Berth {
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

impl Berth {
    fn encode(&mut self, gpu: &Gpu, launches: &[Bound]) -> CommandEncoder {
        let mut encoder = gpu.encoder();
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for launch in launches {
            let [x, y, z] = launch.grid.workgroups(&self.flight.size).map(|count| count as u32);
            if x > 0 {
                self.stamps.iter_mut().for_each(|stamps| stamps.stamp(&mut pass, Some(launch.name)));
                pass.set_pipeline(&launch.pipeline);
                pass.set_bind_group(0, &launch.group, &[]);
                pass.set_immediates(0, bytemuck::bytes_of(&launch.args));
                pass.set_immediates(0, bytemuck::bytes_of(&self.flight.size));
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
        let (pages, tiling, loaded) = (plan.pages, plan.tiling, load::load(gpu, plan)?);
        let berth = |()| {
            let [picked, guesses] =
                [Buffer::Picked, Buffer::Guesses].map(|it| Download::new(gpu, loaded.buffers[&it].size()));
            Berth { flight: Flight::default(), picked, guesses, guessed: None, stamps: None, drafted: None, done: None }
        };
        Ok(Self {
            gpu,
            berths: [(); 2].map(berth),
            loaded,
            pages,
            batching: options.batching,
            mask_words: rows::mask_words(options),
            tiling,
            rows: Rows::new(options, pages),
            started: 0,
            finished: 0,
            is_profiling: false,
            origin: None,
        })
    }

    fn start(&mut self, step: Step) -> Result<()> {
        ensure!(self.started - self.finished < 2, "two steps are already in flight");
        let (gpu, loaded, berth) = (self.gpu, &self.loaded, &mut self.berths[self.started % 2]);
        step.admissions.iter().try_for_each(|new| self.rows.admit(new, gpu, loaded))?;
        step.spans.iter().try_for_each(|span| self.rows.map(span, gpu, loaded))?;
        let mut flight = Flight::new(&step.spans);
        let (Size { spans, tokens, picks, .. }, most) = (flight.size, self.batching);
        let is_legal =
            spans as usize <= most.rows && tokens as usize <= most.step_tokens && picks as usize <= most.picks;
        ensure!(is_legal, "a step of {spans} spans, {tokens} tokens and {picks} picks exceeds {most:?}");
        gpu.write(&loaded.buffers[&Buffer::Tiles], 0, &self.tiling.cut(&flight.spans, &mut flight.size));
        gpu.write(&loaded.buffers[&Buffer::Spans], 0, &flight.spans);
        (berth.flight, berth.guessed, berth.drafted) = (flight, None, None);
        berth.stamps = self.is_profiling.then(|| berth.stamps.take().unwrap_or_else(|| Stamps::new(gpu)));

        let (drafting, rest) = loaded.forward.split_at(step.shows_drafts.into());
        if step.shows_drafts {
            let mut encoder = berth.encode(gpu, drafting);
            berth.guesses.start(&mut encoder, &loaded.buffers[&Buffer::Guesses]);
            berth.drafted = Some(gpu.submit(Some(encoder))?);
        }
        gpu.submit(Some(berth.encode(gpu, rest))).map(drop)
    }

    fn draw(&mut self, masks: Vec<Mask>) -> Result<()> {
        let (gpu, buffers, berth) = (self.gpu, &self.loaded.buffers, &mut self.berths[self.started % 2]);
        if !masks.is_empty() {
            gpu.write(&buffers[&Buffer::Masks], 0, &berth.flight.add_masks(masks, self.mask_words)?);
            gpu.write(&buffers[&Buffer::Spans], 0, &berth.flight.spans);
        }
        let mut encoder = berth.encode(gpu, &self.loaded.sample);
        berth.picked.start(&mut encoder, &buffers[&Buffer::Picked]);
        if berth.drafted.is_none() {
            berth.guesses.start(&mut encoder, &buffers[&Buffer::Guesses]);
        }
        berth.stamps.iter_mut().for_each(|stamps| stamps.download(&mut encoder));
        berth.done = Some(gpu.submit(Some(encoder))?);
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
        let berth = &mut self.berths[self.started % 2];
        self.gpu.wait(berth.drafted.clone().context("the step does not show its drafts")?)?;
        berth.guesses().map(|guesses| berth.flight.drafts(&guesses))
    }

    fn sample(&mut self, masks: Vec<Mask>) -> Result<()> {
        self.gpu.checked(|| self.draw(masks))
    }

    fn wait(&mut self) -> Result<StepOutput> {
        let berth = &mut self.berths[self.finished % 2];
        self.gpu.wait(berth.done.take().context("no step is in flight")?)?;
        self.finished += 1;
        let (picked, guesses) = (berth.picked.finish(berth.flight.size.picks as usize)?, berth.guesses()?);
        let mut output = berth.flight.output(&picked, &guesses);
        if let Some(stamps) = &mut berth.stamps {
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
