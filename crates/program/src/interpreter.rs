//! A plain f32 reading of a program: slow, and the oracle for every kernel.

use std::collections::{HashMap, VecDeque};

use anyhow::{Context, Result};

use crate::{
    Attention, Batching, Device, Expert, Mask, Op, Options, PAGE_TOKENS, PageId, Platform, Program, Rope, Row,
    RowState, Rows, Runner, Span, Step, StepOutput, Unavailable, Value, Weight,
};

/// One vector for each token.
type Matrix = Vec<Vec<f32>>;

/// A page and a place in it.
type Slot = (PageId, usize);

pub struct Interpreter;

impl Platform for Interpreter {
    fn name(&self) -> &'static str {
        "interpreter"
    }

    fn probe(&self) -> Result<Device, Unavailable> {
        let batching = Batching { rows: 16, step_tokens: 256 };
        Ok(Device { description: "f32 interpreter".into(), total_memory: 0, free_memory: 0, batching })
    }

    fn compile(&self, program: &Program, options: &Options) -> Result<Box<dyn Runner>> {
        Ok(Box::new(Machine {
            program: program.clone(),
            vocab: options.vocab,
            pages: options.pages.unwrap_or(options.batching.rows * options.context.div_ceil(PAGE_TOKENS)),
            rows: Rows::new(options.batching.rows),
            kv: HashMap::new(),
            spans: Vec::new(),
            logits: Vec::new(),
            done: VecDeque::new(),
        }))
    }
}

struct Machine {
    program: Program,
    vocab: usize,
    pages: usize,
    rows: Rows,
    /// The key and value of each attention op and slot.
    kv: HashMap<(usize, Slot), [Vec<f32>; 2]>,
    spans: Vec<Span>,
    logits: Matrix,
    done: VecDeque<StepOutput>,
}

impl Runner for Machine {
    fn pages(&self) -> usize {
        self.pages
    }

    fn forward(&mut self, step: Step) -> Result<()> {
        self.spans = self.rows.begin(step);
        let places: Vec<_> = self.spans.iter().flat_map(|s| (s.start..s.end()).map(|at| (s.row, at))).collect();
        let mut values = Vec::new();
        for index in 0..self.program.ops().len() {
            values.push(self.evaluate(index, &values, &places));
        }
        self.logits = values.pop().context("the program is empty")?;
        Ok(())
    }

    fn sample(&mut self, masks: Vec<Mask>) -> Result<()> {
        let picks: Vec<_> = Rows::picks(&self.spans)
            .zip(&self.logits)
            .map(|((row, position), logits)| self.rows.pick(row, position, &logits[..self.vocab], &masks))
            .collect();
        self.rows.finish(&self.spans, &picks);
        self.done.push_back(StepOutput { picks, kernels: Vec::new() });
        Ok(())
    }

    fn wait(&mut self) -> Result<StepOutput> {
        self.done.pop_front().context("no step is in flight")
    }
}

impl Machine {
    /// `places` holds the row and position of each token of the step.
    fn evaluate(&mut self, index: usize, values: &[Matrix], places: &[(Row, usize)]) -> Matrix {
        let of = |value: &Value| values[value.0].iter();
        match &self.program.ops()[index] {
            Op::Embed { table } => places.iter().map(|&(row, at)| table.row(self.rows[row].tokens[at] as _)).collect(),
            Op::Norm { x, gain, eps } => of(x).map(|x| norm(x, &gain.row(0), *eps)).collect(),
            Op::Linear { x, weight, bias } => linear(&values[x.0], weight, bias.as_ref()),
            Op::Rope { x, rope } => of(x).zip(places).map(|(x, place)| rotate(x, rope, place.1)).collect(),
            Op::Attention { q, k, v, shape } => {
                for ((k, v), &(row, at)) in of(k).zip(of(v)).zip(places) {
                    self.kv.insert((index, self.rows[row].slot(at)), [k.clone(), v.clone()]);
                }
                of(q).zip(places).map(|(q, &(row, at))| self.attend(index, shape, q, &self.rows[row], at)).collect()
            }
            Op::SwiGlu { gate, up } => of(gate).zip(of(up)).map(|(gate, up)| pairwise(gate, up, swiglu)).collect(),
            Op::Add { a, b } => of(a).zip(of(b)).map(|(a, b)| pairwise(a, b, |a, b| a + b)).collect(),
            Op::Scale { x, factor } => of(x).map(|x| x.iter().map(|x| x * factor).collect()).collect(),
            Op::Route { logits, top_k, normalize } => of(logits).map(|x| route(x, *top_k, *normalize)).collect(),
            Op::Experts { x, route, experts } => of(x).zip(of(route)).map(|(x, r)| mixture(x, r, experts)).collect(),
            Op::Select { x } => {
                let picked = self.spans.iter().flat_map(|span| (0..span.len).map(|i| span.len - i <= span.picks));
                of(x).zip(picked).filter(|(_, picked)| *picked).map(|(x, _)| x.clone()).collect()
            }
        }
    }

    fn attend(&self, op: usize, shape: &Attention, q: &[f32], row: &RowState, position: usize) -> Vec<f32> {
        let first = shape.window.map_or(0, |window| (position + 1).saturating_sub(window));
        let seen: Vec<_> = (first..=position).map(|at| &self.kv[&(op, row.slot(at))]).collect();
        let mut out = vec![0.0; q.len()];
        for (head, (q, out)) in q.chunks(shape.head_dim).zip(out.chunks_mut(shape.head_dim)).enumerate() {
            let offset = head / (shape.heads / shape.kv_heads) * shape.head_dim;
            let scores: Vec<f32> = seen.iter().map(|[k, _]| dot(q, &k[offset..][..q.len()]) * shape.scale).collect();
            for (share, [_, v]) in softmax(&scores).into_iter().zip(&seen) {
                out.iter_mut().zip(&v[offset..]).for_each(|(out, v)| *out += share * v);
            }
        }
        out
    }
}

/// Sums in eight lanes, which lets the compiler use vectors.
fn dot(a: &[f32], b: &[f32]) -> f32 {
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

fn softmax(scores: &[f32]) -> Vec<f32> {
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
