//! A plain f32 reading of a program: slow, and the oracle for every kernel.

use std::borrow::Cow;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use anyhow::{Context, Result};
use half::bf16;

use crate::sparse::{Selector, Sparsity, Store, position_among};
use crate::{
    Attention, Batching, Compute, Device, Expert, Host, Mask, Moves, Op, Options, PAGE_TOKENS, PageId, Pick,
    PlainSlots, Platform, Program, Role, Rope, Routes, Row, Rows, Runner, Slots, Span, Step, StepOutput, TokenId,
    Unavailable, Value, Weight,
};

/// One vector for each token.
type Matrix = Vec<Vec<f32>>;

/// A page and a place in it.
type Place = (PageId, usize);

pub struct Interpreter;

impl Platform for Interpreter {
    fn name(&self) -> &'static str {
        "interpreter"
    }

    fn probe(&self) -> Result<Device, Unavailable> {
        let (description, batching) = ("f32 interpreter".into(), Batching { rows: 16, picks: 16, step_tokens: 256 });
        Ok(Device { description, kernels: "f32", total_memory: 0, free_memory: 0, batching, break_even: 64.0 })
    }

    fn compile(&self, program: &Program, options: &Options) -> Result<Box<dyn Runner>> {
        let pages = options.pages.unwrap_or(options.batching.rows * options.context.div_ceil(PAGE_TOKENS));
        let machine = |(program, options): (&Program, Options)| Machine {
            routes: options.routing(program).map(|routing| Routes::new(routing, pages)),
            program: program.clone(),
            vocab: options.vocab,
            kv: HashMap::new(),
            sparsity: options.sparsity,
            selector: Selector::default(),
            logits: Vec::new(),
        };
        Ok(Box::new(Interpreting {
            pages,
            host: Host::new(options.batching.rows, options.drafter.as_ref()),
            machines: options.programs(program).into_iter().map(machine).collect(),
            drafts: Vec::new(),
            done: VecDeque::new(),
            slots: None,
        }))
    }
}

struct Interpreting {
    pages: usize,
    host: Host,
    machines: Vec<Machine>,
    drafts: Vec<Vec<TokenId>>,
    done: VecDeque<StepOutput>,
    slots: Option<Arc<PlainSlots>>,
}

impl Runner for Interpreting {
    fn pages(&self) -> usize {
        self.pages
    }

    fn forward(&mut self, step: Step) -> Result<()> {
        self.machines[Role::Target as usize].selector.begin(&step);
        self.drafts = self.host.draft(step, &mut self.machines);
        self.host.forward(&mut self.machines);
        Ok(())
    }

    fn drafts(&mut self) -> Result<Vec<Vec<TokenId>>> {
        Ok(std::mem::take(&mut self.drafts))
    }

    fn sample(&mut self, masks: Vec<Mask>) -> Result<()> {
        self.done.push_back(self.host.sample(&masks, &mut self.machines));
        Ok(())
    }

    fn wait(&mut self) -> Result<StepOutput> {
        self.done.pop_front().context("no step is in flight")
    }

    fn add_slots(&mut self, bytes: usize) -> Result<Arc<dyn Slots>> {
        let machine = &mut self.machines[Role::Target as usize];
        Ok(self.slots.insert(PlainSlots::new(bytes, |page, visit| machine.each_part(page, self.pages, visit))).clone())
    }

    fn start_moves(&mut self, moves: Moves) -> Result<()> {
        let (machine, slots) = (&mut self.machines[Role::Target as usize], self.slots.as_ref().context("no slots")?);
        slots.run(&moves, |page, visit| machine.each_part(page, self.pages, visit));
        Ok(())
    }

    fn sleep(&mut self, park: bool) -> Result<()> {
        self.machines.iter_mut().for_each(|machine| machine.kv.clear());
        if park { Ok(()) } else { self.load_weights(&Program::default()) }
    }

    fn load_weights(&mut self, program: &Program) -> Result<()> {
        self.machines[Role::Target as usize].program = program.clone();
        Ok(())
    }
}

struct Machine {
    program: Program,
    vocab: usize,
    /// The key and value of each attention op and slot.
    kv: HashMap<(usize, Place), [Vec<f32>; 2]>,
    sparsity: Sparsity,
    selector: Selector,
    routes: Option<Routes>,
    logits: Matrix,
}

impl Compute for Vec<Machine> {
    fn forward(&mut self, role: Role, rows: &Rows, spans: &[Span]) {
        let (machine, mut values) = (&mut self[role as usize], Vec::new());
        let places: Vec<_> = spans.iter().flat_map(|s| (s.start..s.end()).map(|at| (s.row, at))).collect();
        for index in 0..machine.program.ops().len() {
            values.push(machine.evaluate(index, &values, Batch { rows, spans, places: &places }));
        }
        let layers = machine.program.ops().iter().zip(&values).filter(|(op, _)| matches!(op, Op::Route { .. }));
        if let Some(routes) = &mut machine.routes {
            for (layer, (_, tokens)) in layers.enumerate() {
                places
                    .iter()
                    .zip(tokens)
                    .for_each(|(&(row, at), route)| routes.record(rows[row].slot(at), layer, route));
            }
        }
        machine.logits = values.pop().expect("a program has ops");
    }

    fn picks(&mut self, role: Role, rows: &Rows, spans: &[Span], masks: &[Mask]) -> Vec<Pick> {
        let Machine { logits, vocab, selector, routes, .. } = &mut self[role as usize];
        let pick = |((row, position), logits): (_, &Vec<f32>)| rows.pick(row, position, &logits[..*vocab], masks);
        let mut picks: Vec<_> = Rows::picks(spans).zip(&*logits).map(pick).collect();
        selector.report(spans, &mut picks);
        routes.iter().for_each(|routes| routes.report(rows, spans, &mut picks));
        picks
    }
}

#[derive(Clone, Copy)]
struct Batch<'a> {
    rows: &'a Rows,
    spans: &'a [Span],
    /// The row and position of each token.
    places: &'a [(Row, usize)],
}

impl Machine {
    /// Visits all that a page holds, in a pool of `pages`.
    fn each_part(&mut self, page: PageId, pages: usize, mut visit: impl FnMut(&mut [u8])) {
        for (index, op) in self.program.ops().iter().enumerate() {
            let Op::Attention { k, .. } = op else { continue };
            let blank = || [(); 2].map(|()| vec![f32::NAN; self.program.width(*k)]);
            for place in 0..PAGE_TOKENS {
                let both = self.kv.entry((index, (page, place))).or_insert_with(blank);
                both.iter_mut().for_each(|values| visit(bytemuck::cast_slice_mut(values)));
            }
        }
        self.routes.iter_mut().for_each(|routes| visit(PlainSlots::part(routes.bytes(), page, pages)));
    }

    fn evaluate(&mut self, index: usize, values: &[Matrix], batch: Batch) -> Matrix {
        let Batch { rows, spans, places } = batch;
        let of = |value: &Value| values[value.0].iter();
        match &self.program.ops()[index] {
            Op::Embed { table } => places.iter().map(|&(row, at)| table.row(rows[row].tokens[at] as _)).collect(),
            Op::Norm { x, gain, eps } => of(x).map(|x| norm(x, &gain.row(0), *eps)).collect(),
            Op::Linear { x, weight, bias } => linear(&values[x.0], weight, bias.as_ref()),
            Op::Rope { x, rope } => of(x).zip(places).map(|(x, place)| rotate(x, rope, place.1)).collect(),
            Op::Attention { q, k, v, shape } => {
                for ((k, v), &(row, at)) in of(k).zip(of(v)).zip(places) {
                    self.kv.insert((index, rows[row].slot(at)), [k.clone(), v.clone()]);
                }
                self.attend(index, *shape, &values[q.0], batch)
            }
            Op::SwiGlu { gate, up } => of(gate).zip(of(up)).map(|(gate, up)| pairwise(gate, up, swiglu)).collect(),
            Op::Add { a, b } => of(a).zip(of(b)).map(|(a, b)| pairwise(a, b, |a, b| a + b)).collect(),
            Op::Scale { x, factor } => of(x).map(|x| x.iter().map(|x| x * factor).collect()).collect(),
            Op::Route { logits, top_k, normalize } => of(logits).map(|x| route(x, *top_k, *normalize)).collect(),
            Op::Experts { x, route, experts } => of(x).zip(of(route)).map(|(x, r)| mixture(x, r, experts)).collect(),
            Op::Select { x } => {
                let picked = spans.iter().flat_map(|span| (0..span.len).map(|i| span.len - i <= span.picks));
                of(x).zip(picked).filter(|(_, picked)| *picked).map(|(x, _)| x.clone()).collect()
            }
        }
    }

    fn attend(&mut self, op: usize, shape: Attention, q: &Matrix, Batch { rows, spans, places }: Batch) -> Matrix {
        let layer = self.program.ops()[..op].iter().filter(|op| matches!(op, Op::Attention { .. })).count();
        let store = Layer { kv: &self.kv, op, dim: shape.head_dim, sparsity: &self.sparsity };
        let mut tasks = Vec::new();
        if self.sparsity.applies_to(layer, &shape) {
            tasks = self.selector.tasks(layer, shape.kv_heads, rows, spans);
        }
        tasks.iter_mut().for_each(|task| task.run(&self.sparsity, &shape, rows, &store, |token| &q[token]));
        let selections = self.selector.finish(layer, rows, tasks);

        let mut out = vec![Vec::new(); q.len()];
        for (token, &(row, position)) in places.iter().enumerate() {
            for (kv_head, group) in q[token].chunks(q[token].len() / shape.kv_heads).enumerate() {
                let (pages, position) = match selections.get(&(token, kv_head)) {
                    Some(kept) => (kept, position_among(kept.len(), position)),
                    None => (&rows[row].pages, position),
                };
                let first = shape.window.map_or(0, |window| (position + 1).saturating_sub(window));
                let at = |at: usize| &self.kv[&(op, (pages[at / PAGE_TOKENS], at % PAGE_TOKENS))];
                let (seen, offset): (Vec<_>, _) = ((first..=position).map(at).collect(), kv_head * shape.head_dim);
                for q in group.chunks(shape.head_dim) {
                    let scores = seen.iter().map(|[k, _]| dot(q, &k[offset..][..q.len()]) * shape.scale);
                    let mut sum = vec![0.0; q.len()];
                    for (share, [_, v]) in softmax(&scores.collect::<Vec<_>>()).into_iter().zip(&seen) {
                        sum.iter_mut().zip(&v[offset..]).for_each(|(sum, v)| *sum += share * v);
                    }
                    out[token].extend(sum);
                }
            }
        }
        out
    }
}

/// One attention op's pages. Their fields are worked out whenever they are read.
struct Layer<'a> {
    kv: &'a HashMap<(usize, Place), [Vec<f32>; 2]>,
    op: usize,
    dim: usize,
    sparsity: &'a Sparsity,
}

impl Layer<'_> {
    fn read(&self, page: PageId, kv_head: usize, side: usize) -> Vec<f32> {
        let stored = (0..PAGE_TOKENS).map_while(|place| self.kv.get(&(self.op, (page, place))));
        stored.flat_map(|both| &both[side][kv_head * self.dim..][..self.dim]).copied().collect()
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

/// Sums in eight lanes, which lets the compiler use vectors.
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let lanes = a.iter().zip(b).fold([0.0; 8], |sum, (a, b)| std::array::from_fn(|i| sum[i] + a[i] * b[i]));
    lanes.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

fn pairwise(a: &[f32], b: &[f32], f: impl Fn(f32, f32) -> f32) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| f(*a, *b)).collect()
}

fn swiglu(gate: f32, up: f32) -> f32 {
    gate / (1.0 + (-gate).exp()) * up
}

pub(crate) fn softmax(scores: &[f32]) -> Vec<f32> {
    let max = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let powers: Vec<f32> = scores.iter().map(|score| (score - max).exp()).collect();
    let sum: f32 = powers.iter().sum();
    powers.into_iter().map(|power| power / sum).collect()
}

fn norm(x: &[f32], gain: &[f32], eps: f32) -> Vec<f32> {
    let normed = |run: &[f32]| {
        let rms = (dot(run, run) / run.len() as f32 + eps).sqrt();
        pairwise(run, gain, |x, gain| x / rms * gain)
    };
    x.chunks(gain.len()).flat_map(normed).collect()
}

fn linear(x: &[Vec<f32>], weight: &Weight, bias: Option<&Weight>) -> Matrix {
    let mut out = vec![bias.map_or(vec![0.0; weight.rows], |bias| bias.row(0)); x.len()];
    for channel in 0..weight.rows {
        let row = weight.row(channel);
        out.iter_mut().zip(x).for_each(|(out, x)| out[channel] += dot(x, &row));
    }
    out
}

fn rotate(x: &[f32], rope: &Rope, position: usize) -> Vec<f32> {
    let pairs = rope.frequencies.len();
    let mut out = x.to_vec();
    for head in out.chunks_mut(2 * pairs) {
        for pair in 0..pairs {
            let ((cos, sin), a, b) = (rope.turn(position, pair), head[pair], head[pair + pairs]);
            (head[pair], head[pair + pairs]) = (a * cos - b * sin, b * cos + a * sin);
        }
    }
    out
}

fn route(logits: &[f32], top_k: usize, normalize: bool) -> Vec<f32> {
    let shares = softmax(logits);
    let mut ranked: Vec<usize> = (0..logits.len()).collect();
    ranked.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    ranked.truncate(top_k);
    let total = if normalize { ranked.iter().map(|&expert| shares[expert]).sum() } else { 1.0 };
    ranked.into_iter().flat_map(|expert| [expert as f32, shares[expert] / total]).collect()
}

fn mixture(x: &[f32], route: &[f32], experts: &[Expert]) -> Vec<f32> {
    let apply = |x: &[f32], weight: &Weight| linear(&[x.to_vec()], weight, None).remove(0);
    route.as_chunks().0.iter().fold(vec![0.0; x.len()], |sum, &[expert, share]| {
        let Expert { gate, up, down } = &experts[expert as usize];
        let out = apply(&pairwise(&apply(x, gate), &apply(x, up), swiglu), down);
        pairwise(&sum, &out, |sum, out| sum + share * out)
    })
}
