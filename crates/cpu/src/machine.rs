//! Loaded programs with their memory, and the two halves of a pass.

use std::time::Instant;

use anyhow::Result;
use memmap2::MmapMut;
use tokmill_program::{PAGE_TOKENS, Program};
use tokmill_runtime::sparse::{Selector, Sparsity};
use tokmill_runtime::{Compute, KernelTime, Mask, Options, PageId, Pick, PlainSlots, Role, Routes, Row, Rows, Span};

use crate::attention::{Attend, Queries, SPREAD_VALUES};
use crate::linear::linears;
use crate::lower::lower_decoder;
use crate::memory::{Matrix, reserve};
use crate::plan::{Instruction, Kernel, Plan};
use crate::pool::Disjoint;
use crate::rowwise::{add_positions, turns};
use crate::summaries::{self, Summaries};
use crate::weights::Weights;
use crate::workers::Workers;

/// A runner's programs, by role, and the threads that they share.
pub struct Machines {
    pub by_role: Vec<Machine>,
    pub workers: Workers,
    pub profiler: Profiler,
}

pub struct Machine {
    plan: Plan,
    /// The plan's slots, one after another.
    arena: MmapMut,
    pub state: State,
    options: Options,
}

/// All that an instruction uses beside its buffers.
pub struct State {
    weights: MmapMut,
    /// The pages of each layer.
    kv: Vec<MmapMut>,
    /// Their summaries. A dense layer's are empty.
    fields: Vec<MmapMut>,
    sparsity: Sparsity,
    pub selector: Selector,
    routes: Option<Routes>,
    attention_scratch: MmapMut,
}

#[derive(Default)]
pub struct Profiler {
    /// When profiling was switched on, if it is on.
    pub since: Option<Instant>,
    pub times: Vec<KernelTime>,
}

impl Profiler {
    fn time(&mut self, name: &'static str, work: impl FnOnce()) {
        let Some(since) = self.since else { return work() };
        let start = since.elapsed();
        work();
        self.times.push(KernelTime { name, start, duration: since.elapsed() - start });
    }
}

impl Machine {
    pub fn scratch_bytes(plan: &Plan) -> usize {
        plan.arena_bytes() + 4 * SPREAD_VALUES
    }

    pub fn load(plan: Plan, weights: Weights, pages: usize, options: &Options, workers: &mut Workers) -> Result<Self> {
        let kv = plan.layers.iter().map(|layer| reserve(pages.saturating_mul(layer.page_bytes()), "the KV pool"));
        let fields = plan.layers.iter().enumerate().map(|(index, layer)| {
            reserve(pages.saturating_mul(summaries::page_bytes(&options.sparsity, index, layer)), "page summaries")
        });
        let state = State {
            kv: kv.collect::<Result<_>>()?,
            fields: fields.collect::<Result<_>>()?,
            sparsity: options.sparsity.clone(),
            selector: Selector::default(),
            routes: plan.routing.map(|routing| Routes::new(routing, pages)),
            attention_scratch: reserve(4 * SPREAD_VALUES, "attention")?,
            weights: weights.load(&mut workers.pool)?,
        };
        let arena = reserve(plan.arena_bytes(), "activations")?;
        Ok(Self { plan, arena, state, options: options.clone() })
    }

    /// Swaps its pages and scratch for untouched memory. So too its weights, unless they are kept.
    pub fn release(&mut self, keep_weights: bool) -> Result<()> {
        let State { weights, kv, fields, .. } = &mut self.state;
        let mut all = kv.iter_mut().chain(fields).chain([&mut self.arena]).chain((!keep_weights).then_some(weights));
        all.try_for_each(|memory| reserve(memory.len(), "sleep").map(|fresh| *memory = fresh))
    }

    /// Visits all that a page holds, in a pool of `pages`.
    pub fn each_part(&mut self, page: PageId, pages: usize, mut visit: impl FnMut(&mut [u8])) {
        let State { kv, fields, routes, .. } = &mut self.state;
        let arrays = kv.iter_mut().chain(fields).map(|array| &mut array[..]).chain(routes.as_mut().map(Routes::bytes));
        arrays.for_each(|array| visit(PlainSlots::part(array, page, pages)));
    }

    /// The weights' formats may differ from the old ones, so the program is lowered anew.
    pub fn replace_weights(&mut self, program: &Program, workers: &mut Workers) -> Result<()> {
        let (plan, weights) = lower_decoder(program, &self.options, workers.kernels);
        self.state.weights = reserve(0, "no weights")?;
        (self.plan, self.state.weights) = (plan, weights.load(&mut workers.pool)?);
        Ok(())
    }
}

impl Compute for Machines {
    fn forward(&mut self, role: Role, rows: &Rows, spans: &[Span]) -> Result<()> {
        let (Machine { plan, arena, state, .. }, workers) = (&mut self.by_role[role as usize], &mut self.workers);
        let source: Vec<_> =
            spans.iter().flat_map(|span| span.in_source(plan.source_len).map(|at| (span.row, at))).collect();
        let spans = &spans.iter().filter_map(|span| span.in_text(plan.text_start)).collect::<Vec<_>>();
        let tokens = spans.iter().map(|span| span.len).sum();
        let picks = spans.iter().map(|span| span.picks).sum();
        plan.run(arena, plan.step_rows(tokens, picks, source.len()), |instruction, inputs, outputs| {
            let (name, batch) =
                (if role == Role::Draft { "draft" } else { instruction.name }, Batch { rows, spans, source: &source });
            self.profiler.time(name, || state.execute(plan, instruction, (workers, batch), inputs, outputs));
        });
        Ok(())
    }

    fn picks(&mut self, role: Role, rows: &Rows, spans: &[Span], masks: &[Mask]) -> Result<Vec<Pick>> {
        let Machine { plan, arena, state, options } = &mut self.by_role[role as usize];
        let logits = plan.result(arena);
        let mut picks: Vec<_> = Rows::picks(spans).map(|place| (place, None)).collect();
        self.profiler.time("sample", || {
            self.workers.pool.chunks(&mut picks, 1, |index, chunk| {
                let ((row, position), pick) = &mut chunk[0];
                *pick = Some(rows.pick(*row, *position, &logits.row(index)[..options.vocab], masks));
            });
        });
        let mut picks: Vec<_> = picks.into_iter().filter_map(|(_, pick)| pick).collect();
        state.selector.report(spans, &mut picks);
        state.routes.iter().for_each(|routes| routes.report(rows, spans, &mut picks));
        Ok(picks)
    }
}

/// What a pass computes.
struct Batch<'a> {
    rows: &'a Rows,
    /// Their parts that are text.
    spans: &'a [Span],
    /// The row and position of each vector of a source.
    source: &'a [(Row, usize)],
}

impl State {
    fn execute(
        &mut self,
        plan: &Plan,
        instruction: &Instruction,
        (workers, Batch { rows, spans, source }): (&mut Workers, Batch),
        inputs: &[Matrix],
        mut outputs: Vec<&mut [f32]>,
    ) {
        let width = plan.buffers[instruction.outputs[0]].width;
        // The row and position of each token.
        let places = || spans.iter().flat_map(|span| (span.start..span.end()).map(|at| (&rows[span.row], at)));
        match &instruction.kernel {
            Kernel::Embed(table, takes_embeddings) => {
                let places: Vec<_> = places().collect();
                workers.fill_rows(outputs[0], width, |token, out| match places[token] {
                    (row, at) if *takes_embeddings && let Some(given) = row.embedding(at) => out.copy_from_slice(given),
                    (row, at) => out.copy_from_slice(&table.row(row.tokens[at] as usize)),
                });
            }
            Kernel::Source => workers.fill_rows(outputs[0], width, |index, out| {
                out.copy_from_slice(rows[source[index].0].embedding(source[index].1).expect("a row has its source"));
            }),
            Kernel::Positions(table) => {
                let positions: Vec<_> = places().map(|(_, at)| at - plan.text_start).collect();
                add_positions(workers, inputs[0], table, &positions, outputs[0]);
            }
            Kernel::Turns(rope) => {
                let positions: Vec<_> = places().map(|(_, at)| at).collect();
                workers.fill_rows(outputs[0], width, |token, out| turns(rope, positions[token], out));
            }
            Kernel::Rowwise(op) => op.run(workers, inputs, outputs[0], width),
            Kernel::Linear(all) => linears(workers, &self.weights, inputs[0], all, outputs),
            &Kernel::Attention(index) => {
                let (layer, pages, mut tasks) = (&plan.layers[index], &mut self.kv[index], Vec::new());
                let (skipped, slots): (_, Vec<_>) = match layer.shape.causal {
                    true => (plan.text_start, places().map(|(row, at)| row.slot(at)).collect()),
                    false => (0, source.iter().map(|&(row, at)| rows[row].slot(at)).collect()),
                };
                layer.store(workers, pages, &slots, inputs[1], inputs[2]);
                if self.sparsity.applies_to(index, &layer.shape) {
                    let mut summaries = Summaries::new(&self.sparsity, layer, pages, &mut self.fields[index]);
                    summaries.fill(workers, rows, spans);
                    tasks = self.selector.tasks(index, 0, layer.shape.kv_heads, rows, spans);
                    summaries.select(workers, rows, inputs[0], &mut tasks);
                }
                let (selections, out) = (&self.selector.finish(index, rows, tasks), Disjoint::new(outputs[0]));
                let attend = Attend { layer, pages, selections, q: inputs[0], out, kernels: workers.kernels };
                let queries = spans.iter().map(|span| Queries {
                    pages: &rows[span.row].tables[0][skipped / PAGE_TOKENS..],
                    positions: span.start - skipped..span.end() - skipped,
                    keys: plan.source_len,
                });
                attend.run(workers, queries, bytemuck::cast_slice_mut(&mut self.attention_scratch));
            }
            Kernel::Experts(experts, layer) => {
                if let Some(routes) = &mut self.routes {
                    places()
                        .enumerate()
                        .for_each(|(token, (row, at))| routes.record(row.slot(at), *layer, inputs[1].row(token)));
                }
                let buffers = outputs.try_into().expect("an output and its scratch");
                experts.run(workers, &self.weights, inputs[0], inputs[1], buffers);
            }
            Kernel::Select => {
                let picked = spans.iter().flat_map(|span| (0..span.len).map(|index| span.len - index <= span.picks));
                let tokens: Vec<_> = (0..).zip(picked).filter_map(|(token, picked)| picked.then_some(token)).collect();
                workers.fill_rows(outputs[0], width, |pick, out| out.copy_from_slice(inputs[0].row(tokens[pick])));
            }
            _ => unreachable!("{} has no place in a decoder", instruction.name),
        }
    }
}
