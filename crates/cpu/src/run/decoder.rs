//! A runner's decoders, the target and any draft model or head, as the [`Compute`] behind a [`Host`](tokmill_runtime::Host).

use std::sync::Arc;

use anyhow::{Context, Result};
use tokmill_program::interpreter::Matrix;
use tokmill_program::{Adapter, Head, Program, Value};
use tokmill_runtime::head::{HeadCompute, HeadPass};
use tokmill_runtime::{AdapterSlot, Batching, Compute, Mask, Options, PageId, Pick, Role, Rows, Span, Step};

use super::batch::{Batch, DecoderShape, StepBatch};
use super::cache::{Cache, PageLayout};
use super::head::{LoadedHead, LoweredHead};
use super::machine::Machine;
use super::profiler::Profiler;
use crate::compile::lower::{Lowered, lower};
use crate::compile::weights::Weights;
use crate::kernels::paths::Kernels;
use crate::ops::workers::Workers;

/// Decoders that have no memory yet.
pub struct LoweredDecoders {
    by_role: Vec<LoweredDecoder>,
    head: Option<LoweredHead>,
    taps: Vec<Value>,
}

struct LoweredDecoder {
    lowered: Lowered,
    page: PageLayout,
    shape: DecoderShape,
    options: Options,
}

impl LoweredDecoders {
    pub fn new(program: &Program, options: &Options, kernels: Kernels) -> Self {
        // An engine that has a head has no draft model.
        let taps = options.head().map_or(Vec::new(), |head| head.taps.clone());
        let lower = |(program, options): (&Program, Options)| LoweredDecoder {
            lowered: lower_decoder(program, &options, &taps, kernels),
            page: PageLayout::of_decoder(program, &options),
            shape: DecoderShape::new(program),
            options,
        };
        let by_role = options.programs(program).into_iter().map(lower).collect();
        Self { by_role, head: options.head().map(|head| LoweredHead::new(head, program, options, kernels)), taps }
    }

    /// What they take beside the pool.
    pub fn fixed_bytes(&self) -> u64 {
        let of_decoders = self.by_role.iter().map(|decoder| Machine::bytes(&decoder.lowered));
        of_decoders.chain(self.head.as_ref().map(LoweredHead::fixed_bytes)).sum::<usize>() as u64
    }

    pub fn page_bytes(&self) -> u64 {
        let of_decoders = self.by_role.iter().map(|decoder| decoder.page.bytes());
        of_decoders.chain(self.head.as_ref().map(LoweredHead::page_bytes)).sum::<usize>() as u64
    }

    pub fn load(self, pages: usize, mut workers: Workers) -> Result<Decoders> {
        let mut by_role = Vec::new();
        for LoweredDecoder { lowered, page, shape, options } in self.by_role {
            let machine = Machine::load(lowered, Cache::new(page, pages)?, &mut workers)?;
            let adapters = vec![None; options.adapters.map_or(0, |limits| limits.slots)];
            by_role.push(Decoder { machine, shape, options, adapters });
        }
        let head = self.head.map(|head| head.load(pages, &mut workers)).transpose()?;
        Ok(Decoders { by_role, head, taps: self.taps, tokens: 0, pages, workers, profiler: Profiler::default() })
    }
}

fn lower_decoder(program: &Program, options: &Options, taps: &[Value], kernels: Kernels) -> Lowered {
    let shape = DecoderShape::new(program);
    let Batching { step_tokens, picks, .. } = options.batching;
    let most_rows = |origin| shape.rows(origin, step_tokens, picks, step_tokens);
    lower(program, Weights::new(program, options.weights, kernels), options.fusion, taps, most_rows)
}

pub struct Decoders {
    by_role: Vec<Decoder>,
    head: Option<LoadedHead>,
    /// The target's values that the head reads, and their rows in its latest pass.
    taps: Vec<Value>,
    tokens: usize,
    pages: usize,
    workers: Workers,
    pub profiler: Profiler,
}

struct Decoder {
    machine: Machine,
    shape: DecoderShape,
    /// Its own, which hold no weights.
    options: Options,
    /// By slot.
    adapters: Vec<Option<Arc<Adapter>>>,
}

impl Decoders {
    fn target(&mut self) -> &mut Machine {
        &mut self.by_role[Role::Target as usize].machine
    }

    /// Before each step.
    pub fn begin(&mut self, step: &Step) {
        self.target().state.selector.begin(step);
    }

    /// Visits all that a page of the target's holds.
    pub fn visit_page(&mut self, page: PageId, visit: impl FnMut(&mut [u8])) {
        self.target().state.cache.visit_page(page, visit);
    }

    pub fn load_adapter(&mut self, slot: AdapterSlot, adapter: Arc<Adapter>) {
        self.by_role[Role::Target as usize].adapters[slot.0 as usize] = Some(adapter);
    }

    /// The weights are on the host already, so parking keeps them. A drafter's are always kept.
    pub fn sleep(&mut self, park: bool) -> Result<()> {
        for (decoder, keep_weights) in self.by_role.iter_mut().zip([park, true]) {
            decoder.machine.release(keep_weights)?;
            decoder.adapters.fill(None);
        }
        self.head.iter_mut().try_for_each(LoadedHead::sleep)
    }

    pub fn load_weights(&mut self, program: &Program) -> Result<()> {
        let target = &mut self.by_role[Role::Target as usize];
        let lowered = lower_decoder(program, &target.options, &self.taps, self.workers.kernels);
        target.machine.replace_weights(lowered, &mut self.workers)
    }

    pub fn load_head(&mut self, head: &Head, target: &Program) -> Result<()> {
        let lowered =
            LoweredHead::new(head, target, &self.by_role[Role::Target as usize].options, self.workers.kernels);
        self.head = Some(lowered.load(self.pages, &mut self.workers)?);
        Ok(())
    }
}

impl HeadCompute for Decoders {
    fn taps(&self) -> Vec<Matrix> {
        self.taps.iter().map(|&tap| self.by_role[Role::Target as usize].machine.copy(tap, |_| self.tokens)).collect()
    }

    fn run(&mut self, pass: HeadPass) -> Result<Vec<Matrix>> {
        let (head, target) = (self.head.as_mut().context("there is no head")?, &self.by_role[Role::Target as usize]);
        head.run(pass, &target.machine, &mut self.workers, &mut self.profiler)
    }
}

impl Compute for Decoders {
    fn forward(&mut self, role: Role, rows: &Rows, spans: &[Span]) -> Result<()> {
        let Decoder { machine, shape, options, adapters } = &mut self.by_role[role as usize];
        let batch = Batch::Step(StepBatch::new(*shape, rows, spans, options).with_adapters(adapters));
        machine.run(&mut self.workers, &batch, &mut self.profiler, (role == Role::Draft).then_some("draft"))?;
        self.tokens = batch.step().tokens.len();
        Ok(())
    }

    fn head(&mut self) -> Option<&mut dyn HeadCompute> {
        Some(self)
    }

    fn picks(&mut self, role: Role, rows: &Rows, spans: &[Span], masks: &[Mask]) -> Result<Vec<Pick>> {
        let Decoder { machine, options, .. } = &mut self.by_role[role as usize];
        let logits = machine.output();
        let places: Vec<_> = Rows::picks(spans).collect();
        let mut picks = vec![Pick::default(); places.len()];
        self.profiler.time("sample", || {
            self.workers.threads.chunks(&mut picks, 1, |index, pick| {
                let (row, position) = places[index];
                pick[0] = rows.pick(row, position, &logits.row(index)[..options.vocab], masks);
            });
        });
        machine.state.selector.report(spans, &mut picks);
        if let Some(routes) = &machine.state.cache.routes {
            routes.report(rows, spans, &mut picks);
        }
        Ok(picks)
    }
}
