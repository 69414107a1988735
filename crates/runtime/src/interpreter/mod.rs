//! The f32 interpreter as a platform, with rows and a KV pool: the oracle that every other one is tested against.

mod adapters;
mod head;
mod states;

use std::borrow::Cow;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use anyhow::{Context, Result};
use half::bf16;
use tokmill_program::interpreter::{Matrix, attend, encode, keys_and_values, rotate, row_by_row};
use tokmill_program::{
    Adapter, Attention, Caches, Extent, Head, Kv, LayerCache, Op, PAGE_TOKENS, Program, TokenId, Value, Weight,
};

use self::adapters::Adapters;
use self::head::{HeadMachines, Machines};
use self::states::{States, state_pages};
use crate::head::{HeadCompute, Keys};
use crate::sparse::{Selector, Sparsity, Store, position_among};
use crate::{
    AdapterSlot, Batching, Compute, Device, Encoder, Feature, Fusion, Host, Mask, Moves, Options, PageId, Pick,
    PlainSlots, Platform, Role, Routes, Row, Rows, Runner, Slots, Span, StatePages, Step, StepOutput, Tensor,
    Unavailable,
};

/// A page and a place in it.
type Place = (PageId, usize);

pub struct Interpreter;

impl Platform for Interpreter {
    fn name(&self) -> &'static str {
        "interpreter"
    }

    fn features(&self) -> Vec<Feature> {
        Feature::all()
    }

    fn probe(&self) -> Result<Device, Unavailable> {
        let (description, batching) = ("f32 interpreter".into(), Batching { rows: 16, picks: 16, step_tokens: 256 });
        Ok(Device { description, kernels: "f32", total_memory: 0, free_memory: 0, batching, break_even: 64.0 })
    }

    fn compile(&self, program: &Program, options: &Options) -> Result<Box<dyn Runner>> {
        let groups = options.caches(program).groups.len();
        let one_row = groups * options.context.div_ceil(PAGE_TOKENS) + state_pages(program).working;
        let pages = options.pages.unwrap_or(options.batching.rows * one_row);
        let machine = |(program, options): (&Program, Options)| Machine::new(program, &options, pages);
        let machines = Machines {
            by_role: options.programs(program).into_iter().map(machine).collect(),
            head: options.head().map(|head| HeadMachines::new(head, options.of_drafter())),
        };
        Ok(Box::new(Interpreting {
            pages,
            host: Host::new(options.batching.rows, options.drafter.as_ref())
                .with_groups(groups)
                .with_head(options, pages)?,
            machines,
            drafts: Vec::new(),
            done: VecDeque::new(),
            slots: None,
        }))
    }

    fn state_pages(&self, program: &Program, _: &Options) -> Result<StatePages> {
        Ok(state_pages(program))
    }

    fn compile_encoder(&self, program: &Program, _: &Extent, _: Fusion) -> Result<Box<dyn Encoder>> {
        Ok(Box::new(Encoding(program.clone())))
    }
}

struct Encoding(Program);

impl Encoder for Encoding {
    fn run(&mut self, items: &[Vec<Tensor>]) -> Result<Vec<Vec<f32>>> {
        let encode_item = |item: &Vec<Tensor>| {
            let inputs: Vec<_> = item.iter().map(|input| (input.grid, &input.values[..])).collect();
            encode(&self.0, &inputs)
        };
        Ok(items.iter().map(encode_item).collect())
    }

    fn load_weights(&mut self, program: &Program) -> Result<()> {
        self.0 = program.clone();
        Ok(())
    }
}

struct Interpreting {
    pages: usize,
    host: Host,
    machines: Machines,
    drafts: Vec<Vec<TokenId>>,
    done: VecDeque<StepOutput>,
    slots: Option<Arc<PlainSlots>>,
}

impl Interpreting {
    fn visit_page(&mut self, page: PageId, mut visit: impl FnMut(&mut [u8])) {
        self.machines.target().each_part(page, self.pages, &mut visit);
        self.host.visit_page(page, visit);
    }
}

impl Runner for Interpreting {
    fn pages(&self) -> usize {
        self.pages
    }

    fn forward(&mut self, step: Step) -> Result<()> {
        self.machines.target().selector.begin(&step);
        self.drafts = self.host.draft(step, &mut self.machines)?;
        self.host.forward(&mut self.machines)
    }

    fn drafts(&mut self) -> Result<Vec<Vec<TokenId>>> {
        Ok(std::mem::take(&mut self.drafts))
    }

    fn sample(&mut self, masks: Vec<Mask>) -> Result<()> {
        self.done.push_back(self.host.sample(&masks, &mut self.machines)?);
        Ok(())
    }

    fn wait(&mut self) -> Result<StepOutput> {
        self.done.pop_front().context("no step is in flight")
    }

    fn add_slots(&mut self, bytes: usize) -> Result<Arc<dyn Slots>> {
        let slots = PlainSlots::new(bytes, |page, visit| self.visit_page(page, visit));
        Ok(self.slots.insert(slots).clone())
    }

    fn start_moves(&mut self, moves: Moves) -> Result<()> {
        self.slots.clone().context("no slots")?.run(&moves, |page, visit| self.visit_page(page, visit));
        Ok(())
    }

    fn start_adapter_load(&mut self, slot: AdapterSlot, adapter: Arc<Adapter>) -> Result<()> {
        let Machine { adapters, program, .. } = self.machines.target();
        adapters.as_mut().context("no slots for adapters")?.load(slot, &adapter, program);
        Ok(())
    }

    fn sleep(&mut self, park: bool) -> Result<()> {
        self.host.sleep();
        for machine in self.machines.all() {
            machine.kv.clear();
            machine.states = States::default();
            machine.adapters.iter_mut().for_each(|adapters| *adapters = Adapters::default());
        }
        if park { Ok(()) } else { self.load_weights(&Program::default()) }
    }

    fn load_weights(&mut self, program: &Program) -> Result<()> {
        self.machines.target().program = program.clone();
        Ok(())
    }

    fn load_head(&mut self, head: &Head, _: &Program) -> Result<()> {
        self.machines.head.as_mut().context("there is no head")?.load(head);
        Ok(())
    }
}

struct Machine {
    program: Program,
    caches: Caches,
    vocab: usize,
    takes_embeddings: bool,
    placeholder: TokenId,
    /// The key and value in each part of the pages, at each slot.
    kv: HashMap<(usize, Place), [Vec<f32>; 2]>,
    states: States,
    sparsity: Sparsity,
    selector: Selector,
    routes: Option<Routes>,
    adapters: Option<Adapters>,
    /// Each op's result in the latest pass.
    values: Vec<Matrix>,
}

impl Compute for Machines {
    fn forward(&mut self, role: Role, rows: &Rows, spans: &[Span]) -> Result<()> {
        self.by_role[role as usize].run(rows, spans, Given::default());
        Ok(())
    }

    fn head(&mut self) -> Option<&mut dyn HeadCompute> {
        Some(self)
    }

    fn picks(&mut self, role: Role, rows: &Rows, spans: &[Span], masks: &[Mask]) -> Result<Vec<Pick>> {
        let Machine { values, vocab, selector, routes, .. } = &mut self.by_role[role as usize];
        let logits = values.last().context("there has been no forward pass")?;
        let pick = |((row, position), logits): (_, &Vec<f32>)| rows.pick(row, position, &logits[..*vocab], masks);
        let mut picks: Vec<_> = Rows::picks(spans).zip(logits).map(pick).collect();
        selector.report(spans, &mut picks);
        routes.iter().for_each(|routes| routes.report(rows, spans, &mut picks));
        Ok(picks)
    }
}

#[derive(Clone, Copy)]
struct Batch<'a> {
    rows: &'a Rows,
    spans: &'a [Span],
    /// The row and position of each token.
    places: &'a [(Row, usize)],
    /// The same for the rows of [`Op::Source`].
    source: &'a [(Row, usize)],
    given: Given<'a>,
}

/// What a pass of a head has beyond others.
#[derive(Clone, Copy, Default)]
struct Given<'a> {
    inputs: &'a [Matrix],
    keys: Keys,
    target: Option<&'a Machine>,
}

impl Machine {
    fn new(program: &Program, options: &Options, pages: usize) -> Self {
        Self {
            routes: options.routing(program).map(|routing| Routes::new(routing, pages)),
            program: program.clone(),
            caches: options.caches(program),
            vocab: options.vocab,
            takes_embeddings: options.embeddings,
            placeholder: options.placeholder,
            kv: HashMap::new(),
            states: States::default(),
            sparsity: options.sparsity.clone(),
            selector: Selector::default(),
            adapters: options.adapters.map(|_| Adapters::default()),
            values: Vec::new(),
        }
    }

    fn run(&mut self, rows: &Rows, spans: &[Span], given: Given) {
        let (len, text_start) = (self.program.source_len(), self.program.text_start());
        let source = &spans.iter().flat_map(|span| span.in_source(len).map(|at| (span.row, at))).collect::<Vec<_>>();
        let spans = &spans.iter().filter_map(|span| span.in_text(text_start)).collect::<Vec<_>>();
        let places = &Rows::places(spans).collect::<Vec<_>>();
        let mut values = Vec::new();
        for index in 0..self.program.ops().len() {
            values.push(self.evaluate(index, &values, Batch { rows, spans, places, source, given }));
        }
        let layers = self.program.ops().iter().zip(&values).filter(|(op, _)| matches!(op, Op::Route { .. }));
        if let Some(routes) = &mut self.routes {
            for (layer, (_, tokens)) in layers.enumerate() {
                for (&(row, at), route) in places.iter().zip(tokens) {
                    routes.record(rows[row].slot(at), layer, route);
                }
            }
        }
        self.values = values;
    }

    /// Visits all that a page holds, in a pool of `pages`.
    fn each_part(&mut self, page: PageId, pages: usize, mut visit: impl FnMut(&mut [u8])) {
        for (part, shape) in self.caches.parts.iter().enumerate() {
            let blank = || [shape.head_dim, shape.value_dim].map(|width| vec![f32::NAN; shape.kv_heads * width]);
            for place in 0..PAGE_TOKENS {
                let both = self.kv.entry((part, (page, place))).or_insert_with(blank);
                both.iter_mut().for_each(|values| visit(bytemuck::cast_slice_mut(values)));
            }
        }
        for value in self.program.values() {
            if let Some(len) = self.program[value].state_len() {
                visit(bytemuck::cast_slice_mut(self.states.piece(value, len, page)));
            }
        }
        self.routes.iter_mut().for_each(|routes| visit(PlainSlots::part(routes.bytes(), page, pages)));
    }

    fn evaluate(&mut self, index: usize, values: &[Matrix], batch: Batch) -> Matrix {
        let Batch { rows, spans, places, source, .. } = batch;
        let part =
            |part, &(row, at): &(Row, usize)| rows[row].embedding_part(part, at).filter(|_| self.takes_embeddings);
        let given = |place| part(0, place).map(Vec::from);
        match &self.program.ops()[index] {
            Op::Embed { table } => {
                let is_first = self.program.origin(Value(index)) == Value(index);
                let table_of = |row: Row| {
                    let adapted = self.adapters.as_ref().and_then(|it| it.op(rows[row].adapter, Value(index)));
                    adapted.map_or(table, |op| op.matrices()[0])
                };
                let embed = |place| match given(place) {
                    Some(vector) if is_first => vector,
                    Some(_) => table_of(place.0).row(self.placeholder as usize),
                    None => table_of(place.0).row(rows[place.0].tokens[place.1] as usize),
                };
                places.iter().map(embed).collect()
            }
            Op::AddEmbedding { x, part: index } => {
                let mut sums = values[x.0].clone();
                for (sum, place) in sums.iter_mut().zip(places) {
                    sum.iter_mut().zip(part(*index, place).unwrap_or_default()).for_each(|(sum, more)| *sum += more);
                }
                sums
            }
            Op::Rope { x, rope } if self.takes_embeddings => {
                let text_start = self.program.text_start();
                let rotated = |(x, &(row, at)): (&Vec<f32>, &(Row, usize))| {
                    let coordinates = rows[row].coordinates.of(at).map(|coordinate| coordinate - text_start);
                    rotate(x, rope.head_dim, rope.frequencies.len(), |pair| {
                        rope.turn_at(at - text_start, coordinates, pair)
                    })
                };
                values[x.0].iter().zip(places).map(rotated).collect()
            }
            Op::Input { .. } => {
                let earlier = self.program.ops()[..index].iter().filter(|op| matches!(op, Op::Input { .. }));
                batch.given.inputs[earlier.count()].clone()
            }
            Op::Source { .. } => source.iter().map(|place| given(place).expect("a row has its source")).collect(),
            Op::Attention { q, kv, shape, sinks } => {
                let layer = self.program.ops()[..index].iter().filter(|op| matches!(op, Op::Attention { .. })).count();
                let LayerCache { group, part } = self.caches.layers[layer];
                let stored = if shape.causal { places } else { source };
                for (both, &(row, at)) in keys_and_values(*kv, shape, values).into_iter().zip(stored) {
                    self.kv.insert((part, rows[row].tables.slot(group, at)), both.map(Vec::from));
                }
                self.attend(layer, *kv, *shape, sinks.clone(), &values[q.0], batch)
            }
            op if op.state_len().is_some() => self.states.evaluate(Value(index), op, values, rows, spans),
            Op::Select { x } => {
                let picked = spans.iter().flat_map(|span| (0..span.len).map(|i| span.len - i <= span.picks));
                values[x.0].iter().zip(picked).filter(|(_, picked)| *picked).map(|(x, _)| x.clone()).collect()
            }
            op => {
                let mut result = row_by_row(op, values, |token| places[token].1 - self.program.text_start());
                if let Some(adapters) = &self.adapters {
                    let owners: Vec<Row> = match self.program[self.program.origin(Value(index))] {
                        Op::Select { .. } => Rows::picks(spans).map(|(row, _)| row).collect(),
                        Op::Source { .. } => source.iter().map(|&(row, _)| row).collect(),
                        _ => places.iter().map(|&(row, _)| row).collect(),
                    };
                    let slots: Vec<_> = owners.into_iter().map(|row| rows[row].adapter).collect();
                    adapters.apply(Value(index), values, &slots, &mut result);
                }
                result
            }
        }
    }

    fn attend(
        &mut self,
        layer: usize,
        kv: Kv,
        shape: Attention,
        sinks: Option<Weight>,
        q: &Matrix,
        Batch { rows, spans, places, given, .. }: Batch,
    ) -> Matrix {
        let (stored, LayerCache { group, part }) = match (kv, given.target) {
            (Kv::Target { layer }, Some(target)) => (&target.kv, target.caches.layers[layer]),
            _ => (&self.kv, self.caches.layers[layer]),
        };
        let store = Layer { kv: stored, part, widths: [shape.head_dim, shape.value_dim], sparsity: &self.sparsity };
        let mut tasks = Vec::new();
        if self.sparsity.applies_to(layer, &shape) {
            tasks = self.selector.tasks(layer, group, shape.kv_heads, rows, spans);
        }
        tasks.iter_mut().for_each(|task| task.run(&self.sparsity, &shape, rows, &store, |token| &q[token]));
        let selections = self.selector.finish(layer, rows, tasks);

        let (len, first) = (self.program.source_len(), if shape.causal { self.program.text_start() } else { 0 });
        let mut out = vec![Vec::new(); q.len()];
        let is_bidirectional = self.takes_embeddings && shape.bidirectional_embeddings;
        for (token, &(row, position)) in places.iter().enumerate() {
            let ahead = if is_bidirectional { rows[row].bidirectional_end(position) - position - 1 } else { 0 };
            let end = spans.iter().find(|span| span.row == row).map_or(0, Span::end);
            for (kv_head, queries) in q[token].chunks(q[token].len() / shape.kv_heads).enumerate() {
                let (pages, position) = match selections.get(&(token, kv_head)) {
                    Some(kept) => (&kept[..], position_among(kept.len(), position)),
                    None => (&rows[row].tables[group], position),
                };
                let at = |at: usize| {
                    stored[&(part, (pages[at / PAGE_TOKENS], at % PAGE_TOKENS))].each_ref().map(Vec::as_slice)
                };
                let keys = given.keys.of(shape.sees(position - first, len), end);
                let seen: Vec<_> = (keys.start..keys.end + ahead).map(|key| at(first + key)).collect();
                out[token].extend(attend(queries, kv_head, &seen, &shape, sinks.as_ref()));
            }
        }
        out
    }
}

/// One attention op's pages. Their fields are worked out whenever they are read.
struct Layer<'a> {
    kv: &'a HashMap<(usize, Place), [Vec<f32>; 2]>,
    part: usize,
    /// Of a head's key, and of its value.
    widths: [usize; 2],
    sparsity: &'a Sparsity,
}

impl Layer<'_> {
    fn read(&self, page: PageId, kv_head: usize, side: usize) -> Vec<f32> {
        let stored = (0..PAGE_TOKENS).map_while(|place| self.kv.get(&(self.part, (page, place))));
        let width = self.widths[side];
        stored.flat_map(|both| &both[side][kv_head * width..][..width]).copied().collect()
    }
}

impl Store for Layer<'_> {
    fn keys(&self, page: PageId, kv_head: usize) -> Vec<f32> {
        self.read(page, kv_head, 0)
    }

    fn fields(&self, page: PageId, kv_head: usize, policy: usize) -> Cow<'_, [bf16]> {
        let policy = &self.sparsity.policies[policy];
        let mut fields = vec![bf16::ZERO; policy.field_values()];
        policy.summarize(&self.read(page, kv_head, 0), &self.read(page, kv_head, 1), &mut fields);
        fields.into()
    }
}
