//! Runs steps: writes a step's spans to the device, starts its drafter and its graphs, and collects its picks.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokmill_program::{Adapter, Head, Program, TokenId};
use tokmill_runtime::drafts::{self, Drafter, Lookup};
use tokmill_runtime::head::Record;
use tokmill_runtime::{AdapterSlot, KernelTime, Mask, Moves, Options, Parts, Role, Runner, Slots, Step, StepOutput};

use super::flight::Flight;
use super::head::HeadRunner;
use super::patches::Patches;
use super::replay::Replays;
use super::rows::HostRow;
use super::spans::{self, Part};
use super::{embeddings, states};
use crate::abi::Ptr;
use crate::driver::{Kernels, Stream};
use crate::launch::{Layout, bucket};
use crate::memory::{AdapterLoader, Mover, Offloaded, Residence, load};

pub struct CudaRunner {
    stream: Stream,
    target: Replays,
    draft: Option<Replays>,
    head: Option<HeadRunner>,
    record: Record,
    lookup: Option<Lookup>,
    /// The target's own.
    options: Options,
    pages: usize,
    kernels: Kernels,
    rows: Vec<HostRow>,
    /// Steps use these in turn.
    flights: [(Flight, Patches); 2],
    started: usize,
    finished: usize,
    profile: Profile,
    mover: Option<Mover>,
    adapters: Option<AdapterLoader>,
    memory: Residence,
    offloaded: Option<Offloaded>,
}

#[derive(Default)]
struct Profile {
    on: bool,
    /// The device's clock at the first kernel.
    origin: Option<u64>,
}

impl CudaRunner {
    /// The layout's matrices must be loaded already.
    pub fn new(
        stream: Stream,
        kernels: Kernels,
        layout: Layout,
        (memory, offloaded): (Residence, Option<Offloaded>),
        (program, options): (&Program, &Options),
    ) -> Result<Self> {
        let mut programs = layout.decoders.into_iter().map(Replays::new);
        let (gpu, target) = (stream.gpu(), programs.next().expect("there is a target"));
        let record = if layout.head.is_some() { Record::open()? } else { Record::default() };
        let flight = || anyhow::Ok((Flight::new(gpu, &target.decoder.scratch, &record)?, Patches::new(gpu)?));
        let flights = [flight()?, flight()?];
        let adapters =
            options.adapters.map(|_| AdapterLoader::new(gpu, target.decoder.plan.updated.clone())).transpose()?;
        let mut runner = Self {
            stream,
            target,
            draft: programs.next(),
            head: layout.head.map(HeadRunner::new),
            record,
            lookup: options.drafter.as_ref().and_then(Drafter::lookup),
            options: options.programs(program).swap_remove(Role::Target as usize).1,
            pages: layout.pages,
            kernels,
            rows: vec![HostRow::default(); options.batching.rows],
            flights,
            started: 0,
            finished: 0,
            profile: Profile::default(),
            mover: None,
            adapters,
            memory,
            offloaded,
        };
        runner.write_constants(&layout.transfers.vectors, true).map(|()| runner)
    }

    /// Writes vectors among the weights, and with `scratch`, what that holds from step to step.
    fn write_constants(&mut self, vectors: &[(Ptr<f32>, Vec<f32>)], scratch: bool) -> Result<()> {
        self.flights[0].1.clear();
        let mut writer = self.flights[0].1.writer(&self.stream, &self.kernels);
        vectors.iter().try_for_each(|(to, values)| writer.write(*to, values))?;
        let mut sparse = self.target.decoder.sparse.iter().filter(|_| scratch);
        sparse.try_for_each(|sparse| writer.write(sparse.table, &sparse.placed))?;
        let mut states = self.target.decoder.states.iter().filter(|_| scratch);
        states.try_for_each(|states| writer.write(states.device_chunks, &states.chunks))?;
        writer.apply()?;
        self.stream.wait()
    }

    /// The layout of other weights, if the captured graphs fit it.
    fn same_layout(&self, program: &Program, head: Option<&Head>) -> Result<Layout> {
        let plan = &self.target.decoder.plan;
        let drafter = head.zip(self.lookup).map(|(head, lookup)| Drafter::Head(Box::new(head.clone()), lookup));
        let starts = self.memory.addresses_with(self.offloaded.as_ref());
        let layout =
            Layout::new(program, &Options { drafter, ..self.options.clone() }, plan.target, starts, self.pages)?;
        let remedy = "save them as the served ones were: quantised in the same way, or not at all";
        ensure!(layout.decoders[0].plan.matrices == plan.matrices, "the weights are stored in another way; {remedy}");
        let fits = layout.head.iter().zip(&self.head).all(|(new, old)| new.matrices().eq(old.head.matrices()));
        ensure!(fits, "the draft head's weights are stored in another way; {remedy}");
        Ok(layout)
    }
}

impl Drop for CudaRunner {
    fn drop(&mut self) {
        // Steps in flight still use the memory.
        let _ = self.stream.wait();
    }
}

impl Runner for CudaRunner {
    fn pages(&self) -> usize {
        self.pages
    }

    fn forward(&mut self, step: Step) -> Result<()> {
        ensure!(self.started - self.finished < 2, "two steps are already in flight");
        let Self { stream, kernels, rows, target, options, pages, .. } = self;
        let ((flight, patches), gpu, on) = (&mut self.flights[self.started % 2], stream.gpu(), (&*stream, &*kernels));
        gpu.bind()?;
        patches.clear();
        let mut writer = patches.writer(stream, kernels);
        if let Some(states) = &target.decoder.states {
            states::write(&step, rows, states, (*pages, options.most_drafts), &mut writer)?;
        }
        let Step { admissions, mut spans, shows_drafts } = step;
        for new in admissions {
            let row = new.row.0 as usize;
            rows[row] = HostRow::admit(new, &target.decoder, options, &mut writer)?;
        }
        for span in &spans {
            rows[span.row.0 as usize].map(span, &target.decoder.scratch.step.rows, options, *pages, &mut writer)?;
        }
        if target.decoder.source_len > 0 {
            let count = embeddings::write_sources(&spans, rows, &target.decoder, &mut writer)?;
            kernels.run(stream, &if count > 0 { target.decoder.sources(bucket(count)) } else { Vec::new() })?;
            spans = spans.iter().filter_map(|span| span.in_text(target.decoder.text_start)).collect();
        }
        flight.begin(&spans, rows);
        if spans.is_empty() {
            return Ok(());
        }

        // The target's spans go first: they are checked against the limits, which then hold for the guesses too.
        let first_guess = |index: usize| flight.spans[index].draws.start;
        let parts: Vec<_> = spans.iter().enumerate().map(|(at, span)| Part::of(span, first_guess(at))).collect();
        let written = spans::write(&parts, (Role::Target, &target.decoder), rows, gpu, &mut writer)?;
        if let Some(draft) = &mut self.draft {
            for (number, pass) in drafts::passes(&spans).enumerate() {
                let part = |(at, span)| Part { span, ..Part::of(&spans[at], first_guess(at) + number) };
                let parts: Vec<_> = pass.into_iter().map(part).collect();
                let pass = spans::write(&parts, (Role::Draft, &draft.decoder), rows, gpu, &mut writer)?;
                draft.forward(pass.size, pass.picks, on, None)?;
                if pass.picks > 0 {
                    draft.sample(pass.picks, flight.guesses.ptr(), Ptr::default(), on)?;
                }
            }
        } else if let Some(lookup) = self.lookup
            && spans.iter().any(|span| span.draft.is_some())
        {
            kernels.run(stream, &[target.decoder.look_up(lookup, spans.len(), flight.guesses.ptr())])?;
        }
        if let Some(head) = &mut self.head {
            head.draft(&spans, rows, flight, &mut writer, on)?;
        }
        if shows_drafts {
            stream.record(&flight.drafted)?;
        }
        spans.iter().for_each(|span| rows[span.row.0 as usize].unsure = Some(span.drafts()));
        flight.reports = written.reports;
        target.forward(written.size, written.picks, on, self.profile.on.then_some(&mut flight.timed))?;
        flight.logits.copy(&spans, rows, &target.decoder.scratch.sampler, stream)?;
        kernels.run(stream, flight.routes.plan(&spans, rows, &target.decoder, gpu)?.as_slice())
    }

    fn drafts(&mut self) -> Result<Vec<Vec<TokenId>>> {
        self.stream.gpu().bind()?;
        self.flights[self.started % 2].0.drafts()
    }

    fn sample(&mut self, masks: Vec<Mask>) -> Result<()> {
        let Self { stream, kernels, target, .. } = self;
        let (flight, patches) = &mut self.flights[self.started % 2];
        stream.gpu().bind()?;
        flight.write_masks(masks, &target.decoder.scratch.sampler, &mut patches.writer(stream, kernels))?;
        if flight.picks > 0 {
            let names = target.sample(flight.picks, flight.guesses.ptr(), flight.picked.ptr(), (stream, kernels))?;
            if !flight.timed.is_empty() {
                flight.timed.extend(names.iter().copied().chain(names.last().map(|last| ("end", last.1 + 1))));
            }
        }
        if !flight.timed.is_empty() {
            let scratch = &target.decoder.scratch;
            stream.copy(flight.stamps.ptr(), scratch.stamps, scratch.stamp_count)?;
        }
        self.started += 1;
        stream.record(&flight.done)
    }

    fn wait(&mut self) -> Result<StepOutput> {
        ensure!(self.finished < self.started, "no step is in flight");
        let (flight, _) = &self.flights[self.finished % 2];
        self.stream.gpu().bind()?;
        let output = flight.output(&self.record)?;
        self.finished += 1;
        // A kernel's time runs from when its inputs were ready to when those of the next one were.
        let stamps = flight.stamps.read(0..flight.timed.last().map_or(0, |last| last.1 + 1));
        let kernels = flight.timed.windows(2).map(|pair| {
            let [start, end] = [stamps[pair[0].1], stamps[pair[1].1]];
            let since = |earlier: u64, later: u64| Duration::from_nanos(later.saturating_sub(earlier));
            let origin = *self.profile.origin.get_or_insert(start);
            KernelTime { name: pair[0].0, start: since(origin, start), duration: since(start, end) }
        });
        Ok(StepOutput { kernels: kernels.collect(), ..output })
    }

    fn profile(&mut self, on: bool) -> Result<()> {
        self.profile = Profile { on, origin: self.profile.origin.filter(|_| !on) };
        Ok(())
    }

    fn add_slots(&mut self, bytes: usize) -> Result<Arc<dyn Slots>> {
        let (mover, slots) = Mover::new(&self.stream, self.target.decoder.arrays.clone(), bytes)?;
        self.mover = Some(mover);
        Ok(slots)
    }

    fn start_moves(&mut self, moves: Moves) -> Result<()> {
        self.stream.gpu().bind()?;
        self.mover.as_mut().context("there are no slots")?.start(&moves, &self.stream)
    }

    fn has_moved(&mut self) -> Result<bool> {
        self.stream.gpu().bind()?;
        self.mover.as_mut().context("there are no slots")?.has_moved()
    }

    fn start_adapter_load(&mut self, slot: AdapterSlot, adapter: Arc<Adapter>) -> Result<()> {
        let slots = self.options.adapters.map_or(0, |limits| limits.slots);
        let loader = self.adapters.as_ref().filter(|_| (slot.0 as usize) < slots);
        self.stream.gpu().bind()?;
        loader.with_context(|| format!("there is no {slot:?}"))?.start(slot, adapter, &self.stream)
    }

    fn has_loaded_adapter(&mut self) -> Result<bool> {
        self.adapters.as_ref().context("there are no slots for adapters")?.has_loaded()
    }

    fn sleep(&mut self, park: bool) -> Result<()> {
        self.stream.gpu().bind()?;
        self.memory.sleep(park, &self.stream)
    }

    fn wake(&mut self, parts: Parts) -> Result<()> {
        self.stream.gpu().bind()?;
        self.memory.wake(parts, &self.stream)?;
        self.write_constants(&[], parts.kv)
    }

    fn check_weights(&mut self, program: &Program) -> Result<()> {
        self.same_layout(program, None).map(drop)
    }

    fn load_weights(&mut self, program: &Program) -> Result<()> {
        let Layout { transfers, .. } = self.same_layout(program, None)?;
        self.stream.gpu().bind()?;
        self.memory.weights_changed();
        self.memory.keep(load(self.stream.gpu(), self.target.decoder.plan.target, &transfers.matrices)?);
        self.write_constants(&transfers.vectors, false)
    }

    fn load_head(&mut self, head: &Head, target: &Program) -> Result<()> {
        ensure!(self.head.is_some(), "there is no draft head");
        let Layout { head_transfers, .. } = self.same_layout(target, Some(head))?;
        self.stream.gpu().bind()?;
        self.memory.head_changed();
        // A head has no lossless weights.
        drop(load(self.stream.gpu(), self.target.decoder.plan.target, &head_transfers.matrices)?);
        self.write_constants(&head_transfers.vectors, false)
    }

    fn memory_in_use(&mut self) -> u64 {
        self.stream.gpu().memory().map_or(0, |(free, total)| total - free)
    }
}
