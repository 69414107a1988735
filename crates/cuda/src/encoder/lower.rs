//! Turns an encoder into steps over buffers, by walking back from its result.
//!
//! Products take their activations with them, and attention its projections, head norms and rope. The other ops join
//! [chains](super::chain), which store a value only if a later step asks for it.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use tokmill_program::{Activation, Attention, Extent, Op, PAGE_TOKENS, Program, Value, Window};
use tokmill_runtime::Precision;

use super::buffers::{Buffer, Form, place};
use super::chain::Chain;
use super::pass::Pass;
use crate::abi::{BF16, GroupArgs, Kv, RotateArgs, SLICES, STORE_BF16};
use crate::fuse::{Heads, Linear, Turns, Walk};
use crate::heads;
use crate::launch::Target;
use crate::matrices::{Matrix, PLANE_CHANNELS, Parts, Placer, Transfers, stacked};
use crate::memory::{Arena, Ptr};
use crate::scratch::{padded_head, page_bytes};

/// The places of a window that are gathered and multiplied at a time: two tiles for each multiprocessor of an H100.
pub const WINDOW_BAND: usize = 2 * 132 * 128;
/// The same for the queries of a wide head. More fills more multiprocessors; fewer needs less room for scores.
pub const QUERY_BAND: usize = 4096;

/// A `usize` is an index into [`Plan::buffers`].
pub enum Step {
    Chain(Chain),
    Product {
        x: usize,
        matrix: Matrix,
        epilogue: u32,
        out: usize,
    },
    Conv {
        x: usize,
        window: Window,
        gathered: usize,
        matrix: Matrix,
        out: usize,
    },
    /// `rotate` has what the layer decides.
    Attention {
        qkv: usize,
        turns: Option<usize>,
        q: usize,
        shape: Attention,
        rotate: RotateArgs,
        out: usize,
    },
    WideAttention {
        qkv: [usize; 3],
        scale: f32,
        weights: [usize; 2],
        scores: usize,
        shares: usize,
        out: usize,
    },
    /// `args` has the weights.
    Fit {
        x: usize,
        groups: usize,
        args: GroupArgs,
        sums: usize,
        line: [usize; 2],
    },
}

pub struct Plan {
    pub target: Target,
    pub steps: Vec<Step>,
    pub buffers: Vec<Buffer>,
    /// Those that the result needs.
    pub inputs: Vec<Option<usize>>,
    pub result: usize,
    /// Room for what the host works out for a batch, and for a stamp that nobody reads.
    pub tables: Ptr<u32>,
    pub table_words: usize,
    pub stamp: Ptr<u64>,
    /// Of the weights, the buffers, and attention's pages.
    pub ends: [u64; 3],
}

struct Lowering<'a> {
    walk: Walk<'a>,
    largest: &'a Extent,
    placer: Placer<'a>,
    /// A page holds only finite values, so each shape has its own.
    pool: (Arena, Vec<(Attention, Kv)>),
    steps: Vec<Step>,
    buffers: Vec<Buffer>,
    stored: HashMap<(Value, Form), usize>,
    /// The step of each value that a chain computes.
    chained: HashMap<Value, usize>,
}

impl Plan {
    pub fn new(program: &Program, largest: &Extent, target: Target, starts: [u64; 3]) -> Result<(Self, Transfers)> {
        let (mut weights, mut transfers) = (Arena::new(starts[0]), Transfers::default());
        let mut lowering = Lowering {
            walk: Walk { program },
            largest,
            placer: Placer { arena: &mut weights, target, precision: Precision::Auto, transfers: &mut transfers },
            pool: (Arena::new(starts[2]), Vec::new()),
            steps: Vec::new(),
            buffers: Vec::new(),
            stored: HashMap::new(),
            chained: HashMap::new(),
        };
        lowering.compute(program.output())?;
        let result = lowering.as_form(program.output(), Form::Plain);
        let Lowering { steps, mut buffers, stored, pool, .. } = lowering;
        // The kernels reach a row of a plane, and a query, by 32 bits.
        let is_far = |step: &Step| matches!(*step, Step::Attention { q, .. } if buffers[q].bytes >> 32 > 0);
        let rows = buffers.iter().map(|buffer| largest.rows(buffer.rows)).fold(0, usize::max);
        ensure!(
            rows < 1 << 25 && !steps.iter().any(is_far),
            "a batch of {rows} rows is too large for the cuda platform"
        );
        let inputs = (0..program.ops().len()).map(Value).filter(|&value| matches!(program[value], Op::Input { .. }));
        let inputs = inputs.map(|value| stored.get(&(value, Form::Plain)).copied()).collect();
        let mut room = Arena::new(place(&mut buffers, starts[1]));
        let (stamp, tables) = (room.take(1), room.take(0));
        let mut plan = Self { target, steps, buffers, inputs, result, tables, table_words: 0, stamp, ends: [0; 3] };
        // A smaller batch may round up to a few more tiles.
        plan.table_words = 2 * Pass::new(&plan, largest).table_words;
        room.take::<u32>(plan.table_words);
        plan.ends = [weights, room, pool.0].map(|arena| arena.end());
        Ok((plan, transfers))
    }
}

impl Lowering<'_> {
    fn compute(&mut self, value: Value) -> Result<()> {
        let (walk, program) = (self.walk, self.walk.program);
        if self.chained.contains_key(&value)
            || [Form::Planes, Form::Plain].iter().any(|&form| self.stored.contains_key(&(value, form)))
        {
            return Ok(());
        }
        if let Some((x, hidden)) = walk.hidden(value) {
            let (parts, epilogue) = hidden.parts();
            return self.product(value, x, parts, epilogue).map(drop);
        }
        match &program[value] {
            Op::Input { .. } => {
                let buffer = self.result(value, Form::Plain, program.width(value));
                self.buffers[buffer].life = 0..=0;
            }
            Op::Linear { x, .. } => _ = self.product(value, *x, stacked([walk.linear(value)?.1]).0, STORE_BF16)?,
            Op::Conv { x, weight, bias, window } => {
                ensure!(program.width(*x).is_multiple_of(8), walk.unexpected(value, "a multiple of 8 channels"));
                let x = self.planes(*x)?;
                let gathered =
                    self.scratch(value, Form::Planes, self.largest.rows(value).min(WINDOW_BAND), weight.cols);
                let matrix = self.placer.bf16(Linear { weight, bias: bias.as_ref() });
                let out = self.result(value, Form::Planes, weight.rows);
                self.steps.push(Step::Conv { x, window: *window, gathered, matrix, out });
            }
            &Op::Attention { q, k, v, shape } if shape.head_dim > 128 => {
                self.wide_attention(value, [q, k, v], shape)?
            }
            Op::Attention { .. } => self.attention(value, walk.heads(value)?)?,
            op => {
                // A modulation's factors go first: between two ops of a chain, they would cut it in two.
                let inputs = if let Op::Modulate { x, by } = *op { vec![by, x] } else { op.inputs() };
                inputs.into_iter().try_for_each(|input| self.compute(input))?;
                self.link(value)?;
            }
        }
        Ok(())
    }

    /// Returns the buffer, which holds `value` unless attention goes on from it.
    fn product(&mut self, value: Value, x: Value, parts: Parts, epilogue: u32) -> Result<usize> {
        let (x, matrix) = (self.planes(x)?, self.placer.matrix(vec![parts], BF16, false));
        let is_attention = matches!(self.walk.program[value], Op::Attention { .. });
        let out = self.result(
            value,
            Form::Planes,
            if is_attention { matrix.channels() } else { self.walk.program.width(value) },
        );
        self.steps.push(Step::Product { x, matrix, epilogue, out });
        Ok(out)
    }

    fn attention(&mut self, value: Value, Heads { shape, inputs, qkv, norms, turns }: Heads) -> Result<()> {
        let (walk, width) = (self.walk, shape.heads * shape.head_dim);
        ensure!(
            width.is_multiple_of(PLANE_CHANNELS),
            walk.unexpected(value, "a multiple of 64 channels over all heads")
        );
        ensure!(shape.window.is_none(), walk.unexpected(value, "no sliding window"));
        let (parts, starts) = stacked(qkv);
        let qkv = self.product(value, walk.same(value, inputs)?, parts, STORE_BF16)?;
        let turns = match turns {
            Turns::None => None,
            Turns::Given(turns) if matches!(walk.program[turns], Op::Input { .. }) => {
                self.compute(turns)?;
                Some(self.as_form(turns, Form::Plain))
            }
            _ => return Err(walk.unexpected(value, "turns that are an input")),
        };
        let norms = norms.map(|norms| norms.map(|norm| self.placer.norm(norm)));
        let rotate = RotateArgs { kv: self.pages(shape), ..heads::projected(&shape, starts, norms) };
        let q = self.scratch(value, Form::Planes, self.largest.rows(value), shape.heads * padded_head(&shape));
        let (qkv, out) = (self.keep(qkv), self.result(value, Form::Planes, width));
        self.steps.push(Step::Attention { qkv, turns, q, shape, rotate, out });
        Ok(())
    }

    fn pages(&mut self, shape: Attention) -> Kv {
        let (arena, known) = &mut self.pool;
        known.iter().find(|known| known.0 == shape).map(|known| known.1).unwrap_or_else(|| {
            let keys = self.walk.program.ops().iter().filter_map(|op| match op {
                Op::Attention { k, shape: other, .. } if *other == shape => Some(self.largest.rows(*k)),
                _ => None,
            });
            let pages = keys.max().unwrap_or(0) / PAGE_TOKENS + self.largest.items();
            let kv = Kv { data: arena.take(pages * page_bytes(&shape, Precision::Auto)), heads: shape.kv_heads as u32 };
            known.push((shape, kv));
            kv
        })
    }

    fn wide_attention(&mut self, value: Value, qkv: [Value; 3], shape: Attention) -> Result<()> {
        let is_plain = shape.heads == 1 && !shape.causal && shape.window.is_none() && self.largest.items() == 1;
        ensure!(is_plain, self.walk.unexpected(value, "heads of up to 128 channels, or one that sees all of one item"));
        let qkv = [self.planes(qkv[0])?, self.planes(qkv[1])?, self.planes(qkv[2])?].map(|buffer| self.keep(buffer));
        let [keys, width] =
            [self.largest.rows(value), shape.head_dim].map(|size| size.next_multiple_of(PLANE_CHANNELS));
        let weights = [(); 2].map(|()| self.scratch(value, Form::Planes, keys, width));
        let [scores, shares] =
            [Form::Plain, Form::Planes].map(|form| self.scratch(value, form, keys.min(QUERY_BAND), keys));
        let out = self.result(value, Form::Planes, shape.head_dim);
        self.steps.push(Step::WideAttention { qkv, scale: shape.scale, weights, scores, shares, out });
        Ok(())
    }

    /// Adds an op to a chain. Its inputs are computed.
    fn link(&mut self, value: Value) -> Result<()> {
        let (walk, op) = (self.walk, &self.walk.program[value]);
        let line = if let Op::GroupNorm { x, groups, affine } = op {
            let ((x, _), items, width) = (self.as_stored(*x), self.largest.items(), affine.gain.cols);
            let sums = self.scratch(value, Form::Plain, 2 * items * SLICES as usize, width);
            let line = [(); 2].map(|()| self.scratch(value, Form::Plain, items, width));
            let [gain, bias] = [&affine.gain, &affine.bias].map(|weight| self.placer.table(weight));
            let args = GroupArgs { gain, bias, eps: affine.eps, ..GroupArgs::default() };
            self.steps.push(Step::Fit { x, groups: *groups, args, sums, line });
            line.map(|buffer| self.keep(buffer)).to_vec()
        } else {
            Vec::new()
        };
        self.open_chain(value);
        let weight = |this: &mut Self, weight, index| {
            let weight = this.placer.table(weight);
            this.chain().weight(weight, index)
        };
        let expression = match op {
            Op::Norm { x, .. } => {
                let norm = walk.stream_norm(value)?.1;
                format!("rms_norm({}, {}, {:e}f)", self.read(*x, "row"), weight(self, norm.gain, "0"), norm.eps)
            }
            Op::LayerNorm { x, affine } => {
                let [gain, bias] = [&affine.gain, &affine.bias].map(|vector| weight(self, vector, "0"));
                format!("layer_norm({}, {gain}, {bias}, {:e}f)", self.read(*x, "row"), affine.eps)
            }
            Op::GroupNorm { x, .. } => {
                let [slope, shift] = [line[0], line[1]].map(|buffer| self.chain().load(buffer, Form::Plain, "item"));
                format!("ROW(fmaf({}.at[i], {slope}.at[i], {shift}.at[i]))", self.read(*x, "row"))
            }
            Op::Activate { x, function } => {
                let function = match function {
                    Activation::Gelu => "gelu",
                    Activation::GeluTanh => "gelu_tanh",
                    Activation::Silu => "silu",
                    Activation::Tanh => "tanhf",
                };
                format!("ROW({function}({}.at[i]))", self.read(*x, "row"))
            }
            Op::Add { a, b } => format!("ROW({}.at[i] + {}.at[i])", self.read(*a, "row"), self.read(*b, "row")),
            Op::Positions { x, table } => {
                format!("ROW({}.at[i] + {}.at[i])", self.read(*x, "row"), weight(self, table, "position"))
            }
            Op::Modulate { x, by } => format!("ROW({}.at[i] * {}.at[i])", self.read(*x, "row"), self.read(*by, "item")),
            Op::Scale { x, factor } => format!("ROW({}.at[i] * {factor:e}f)", self.read(*x, "row")),
            Op::Join { a, b } => {
                let both = [*a, *b].map(|part| self.as_stored(part));
                self.chain().join(both)
            }
            _ => return Err(walk.unexpected(value, "an op that an encoder can have")),
        };
        self.chain().define(value, expression);
        self.chained.insert(value, self.steps.len() - 1);
        Ok(())
    }

    /// Makes the last step a chain that can take this value.
    fn open_chain(&mut self, value: Value) {
        let (origin, width) = (self.walk.program.origin(value), self.walk.program.width(value));
        if !matches!(self.steps.last(), Some(Step::Chain(chain)) if chain.takes(origin, width)) {
            self.steps.push(Step::Chain(Chain::new(origin, width)));
        }
    }

    fn chain(&mut self) -> &mut Chain {
        self.chain_at(self.steps.len() - 1)
    }

    fn chain_at(&mut self, step: usize) -> &mut Chain {
        let Step::Chain(chain) = &mut self.steps[step] else { unreachable!("step {step} is a chain") };
        chain
    }

    /// The open chain's variable for a value.
    fn read(&mut self, value: Value, index: &str) -> String {
        self.chain().variable(value).unwrap_or_else(|| {
            let (buffer, form) = self.as_stored(value);
            self.chain().load(buffer, form, index)
        })
    }

    /// A computed value, in the most precise form that takes no step of its own.
    fn as_stored(&mut self, value: Value) -> (usize, Form) {
        let is_plain = self.chained.contains_key(&value) || self.stored.contains_key(&(value, Form::Plain));
        let form = if is_plain { Form::Plain } else { Form::Planes };
        (self.as_form(value, form), form)
    }

    fn planes(&mut self, value: Value) -> Result<usize> {
        self.compute(value).map(|()| self.as_form(value, Form::Planes))
    }

    /// A computed value's buffer of this form, which stays until the next step has run.
    fn as_form(&mut self, value: Value, form: Form) -> usize {
        if let Some(&buffer) = self.stored.get(&(value, form)) {
            return self.keep(buffer);
        }
        let step = self.chained.get(&value).copied().unwrap_or_else(|| {
            self.open_chain(value);
            let variable = self.read(value, "row");
            self.chain().define(value, variable);
            self.steps.len() - 1
        });
        let buffer = self.result(value, form, self.walk.program.width(value));
        self.buffers[buffer].life = step..=self.steps.len();
        self.chain_at(step).store(value, buffer, form);
        buffer
    }

    fn keep(&mut self, buffer: usize) -> usize {
        self.buffers[buffer].life = *self.buffers[buffer].life.start()..=self.steps.len();
        buffer
    }

    /// A buffer for a value that the next step writes.
    fn result(&mut self, value: Value, form: Form, width: usize) -> usize {
        let buffer = self.scratch(value, form, self.largest.rows(value), width);
        self.stored.insert((value, form), buffer);
        buffer
    }

    /// A buffer for the next step alone.
    fn scratch(&mut self, value: Value, form: Form, rows: usize, width: usize) -> usize {
        let life = self.steps.len()..=self.steps.len();
        self.buffers.push(Buffer { form, rows: value, width, bytes: form.bytes(rows, width), life, address: 0 });
        self.buffers.len() - 1
    }
}
