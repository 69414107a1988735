//! Compiles each op of a dense model into a closure that computes one token.
//!
//! No sum depends on the other tokens of a step, which is all that the same bits take.

use std::iter::zip;

use tokmill::platform::anyhow::{Result, bail};
use tokmill::platform::{
    Activation, Attention, Compute, Kv, Mask, Op, PAGE_TOKENS, Pick, Program, Role, RowState, Rows, Span, Value, Weight,
};

/// One token of a step, with its result of each op so far.
struct Token<'a> {
    row: &'a RowState,
    position: usize,
    is_picked: bool,
    values: Vec<Vec<f32>>,
}

impl Token<'_> {
    fn of(&self, value: Value) -> &[f32] {
        &self.values[value.0]
    }

    /// Where the pool holds a position of this token's row.
    fn slot(&self, position: usize) -> usize {
        let (page, place) = self.row.slot(position);
        page.0 as usize * PAGE_TOKENS + place
    }
}

type OfToken = dyn Fn(&Token) -> Vec<f32> + Send;

enum Kernel {
    EachToken(Box<OfToken>),
    /// With the key and the value in each slot of its pool.
    Attention([Value; 3], Attention, Vec<[Vec<f32>; 2]>),
}

pub struct Loops {
    kernels: Vec<Kernel>,
    vocab: usize,
    /// Those of each pick of the latest step.
    logits: Vec<Vec<f32>>,
}

impl Loops {
    pub fn load(program: &Program, vocab: usize, pages: usize) -> Result<Self> {
        let mut kernels = Vec::new();
        for value in program.values() {
            let kernel = compile(program[value].clone(), pages)?;
            let is_after_select = matches!(program[program.origin(value)], Op::Select { .. });
            kernels.push(match kernel {
                Kernel::EachToken(kernel) if is_after_select => {
                    each(move |it| if it.is_picked { kernel(it) } else { Vec::new() })
                }
                kernel => kernel,
            });
        }
        Ok(Self { kernels, vocab, logits: Vec::new() })
    }
}

fn compile(op: Op, pages: usize) -> Result<Kernel> {
    Ok(match op {
        Op::Embed { table } => {
            let table = table.detached();
            each(move |it| table.row(it.row.tokens[it.position] as usize))
        }
        Op::Norm { x, gain, eps } => {
            let gain = gain.row(0);
            each(move |it| it.of(x).chunks(gain.len()).flat_map(|x| normalised(x, &gain, eps)).collect())
        }
        Op::LayerNorm { x, affine } => {
            let (gain, bias) = (affine.gain.row(0), affine.bias.row(0));
            each(move |it| {
                let mean = it.of(x).iter().sum::<f32>() / gain.len() as f32;
                let centred: Vec<f32> = it.of(x).iter().map(|x| x - mean).collect();
                sum(&normalised(&centred, &gain, affine.eps), &bias)
            })
        }
        Op::Positions { x, table } => {
            let table = table.detached();
            each(move |it| sum(it.of(x), &table.row(it.position)))
        }
        Op::Linear { x, weight, bias } => {
            let (rows, bias) = (expanded(&weight), bias.map_or(vec![0.0; weight.rows], |bias| bias.row(0)));
            each(move |it| zip(&rows, &bias).map(|(row, bias)| dot(row, it.of(x)) + bias).collect())
        }
        Op::Rope { x, rope } => {
            each(move |it| rotated(it.of(x), rope.frequencies.len(), |pair| rope.turn(it.position, pair)))
        }
        Op::Rotate { x, cos_sin } => each(move |it| {
            let (cos, sin) = it.of(cos_sin).split_at(it.of(cos_sin).len() / 2);
            rotated(it.of(x), cos.len(), |pair| (cos[pair], sin[pair]))
        }),
        Op::SwiGlu { gate, up } => {
            each(move |it| zip(it.of(gate), it.of(up)).map(|(gate, up)| gate * up / (1.0 + (-gate).exp())).collect())
        }
        Op::Activate { x, function } => each(move |it| it.of(x).iter().map(|&x| activate(function, x)).collect()),
        Op::Add { a, b } => each(move |it| sum(it.of(a), it.of(b))),
        Op::Mul { a, b } => each(move |it| zip(it.of(a), it.of(b)).map(|(a, b)| a * b).collect()),
        Op::ScaleRows { x, by } => each(move |it| it.of(x).iter().map(|x| x * it.of(by)[0]).collect()),
        Op::Scale { x, factor } => each(move |it| it.of(x).iter().map(|x| x * factor).collect()),
        Op::Attention { q, kv: Kv::Pair { k, v }, shape, .. } => {
            Kernel::Attention([q, k, v], shape, vec![Default::default(); pages * PAGE_TOKENS])
        }
        Op::Select { x } => each(move |it| it.of(x).into()),
        other => bail!("the example platform has no kernel for {}", other.name()),
    })
}

fn each(kernel: impl Fn(&Token) -> Vec<f32> + Send + 'static) -> Kernel {
    Kernel::EachToken(Box::new(kernel))
}

/// `Weight::row` reads every format. A real platform would keep `Weight::bytes` as they are.
fn expanded(weight: &Weight) -> Vec<Vec<f32>> {
    (0..weight.rows).map(|row| weight.row(row)).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    zip(a, b).map(|(a, b)| a * b).sum()
}

fn sum(a: &[f32], b: &[f32]) -> Vec<f32> {
    zip(a, b).map(|(a, b)| a + b).collect()
}

/// Rotates each head, whose channel `i` pairs with channel `i + pairs`.
fn rotated(x: &[f32], pairs: usize, cos_sin: impl Fn(usize) -> (f32, f32)) -> Vec<f32> {
    let channel = |channel: usize| {
        let (cos, sin) = cos_sin(channel % pairs);
        let partner = if channel % (2 * pairs) < pairs { -x[channel + pairs] } else { x[channel - pairs] };
        x[channel] * cos + partner * sin
    };
    (0..x.len()).map(channel).collect()
}

fn activate(function: Activation, x: f32) -> f32 {
    match function {
        // The two differ by less than 0.0005, and Rust's standard library has no `erf` for the first.
        Activation::Gelu | Activation::GeluTanh => x / 2.0 * (1.0 + (0.797_884_6 * (x + 0.044715 * x.powi(3))).tanh()),
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::SquaredRelu => x.clamp(0.0, f32::INFINITY).powi(2),
        Activation::Tanh => x.tanh(),
    }
}

fn normalised(x: &[f32], gain: &[f32], eps: f32) -> Vec<f32> {
    let shrink = (dot(x, x) / x.len() as f32 + eps).sqrt().recip();
    zip(x, gain).map(|(x, gain)| x * shrink * gain).collect()
}

fn attend(token: &Token, q: Value, shape: &Attention, pool: &[[Vec<f32>; 2]]) -> Vec<f32> {
    let (dim, end) = (shape.head_dim, token.position + 1);
    let seen: Vec<_> = (end - shape.window.unwrap_or(end).min(end)..end).map(|at| &pool[token.slot(at)]).collect();
    let head = |(head, q): (usize, &[f32])| {
        let start = head / (shape.heads / shape.kv_heads) * dim;
        let scores: Vec<f32> = seen.iter().map(|[key, _]| dot(q, &key[start..]) * shape.scale).collect();
        let (top, mut total, mut sums) = (scores.iter().copied().fold(f32::MIN, f32::max), 0.0, vec![0.0; dim]);
        for (score, [_, value]) in zip(scores, &seen) {
            let share = (score - top).exp();
            total += share;
            zip(&mut sums, &value[start..]).for_each(|(sum, value)| *sum += share * value);
        }
        sums.into_iter().map(move |sum| sum / total)
    };
    token.of(q).chunks(dim).enumerate().flat_map(head).collect()
}

// There is only the target's role, since a draft model is refused.
impl Compute for Loops {
    fn forward(&mut self, _: Role, rows: &Rows, spans: &[Span]) -> Result<()> {
        let mut tokens = Vec::new();
        for span in spans {
            let (row, first_pick) = (&rows[span.row], span.end() - span.picks);
            let token = |position| Token { row, position, is_picked: position >= first_pick, values: Vec::new() };
            tokens.extend((span.start..span.end()).map(token));
        }
        for kernel in &mut self.kernels {
            let results: Vec<_> = match kernel {
                Kernel::EachToken(kernel) => tokens.iter().map(kernel).collect(),
                Kernel::Attention([q, k, v], shape, pool) => {
                    // All store before any attends: a span may read a page that another fills in the same step.
                    tokens.iter().for_each(|it| pool[it.slot(it.position)] = [it.of(*k).into(), it.of(*v).into()]);
                    tokens.iter().map(|token| attend(token, *q, shape, pool)).collect()
                }
            };
            zip(&mut tokens, results).for_each(|(token, result)| token.values.push(result));
        }
        tokens.retain(|token| token.is_picked);
        self.logits = tokens.into_iter().filter_map(|mut token| token.values.pop()).collect();
        Ok(())
    }

    fn picks(&mut self, _: Role, rows: &Rows, spans: &[Span], masks: &[Mask]) -> Result<Vec<Pick>> {
        let picks = zip(Rows::picks(spans), &self.logits);
        Ok(picks.map(|((row, position), logits)| rows.pick(row, position, &logits[..self.vocab], masks)).collect())
    }
}
