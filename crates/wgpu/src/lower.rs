//! Turns a program into a plan, op by op.
//!
//! Each kind of op writes to one buffer, which all layers share. An op that a later kernel computes on the way, such as
//! an add or a rope, is passed over until then. So reading a value fails, with its name, if no kernel has computed it
//! or if it has been overwritten.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use tokmill_program::{Op, Program, Rope, Value, Weight};
use tokmill_runtime::Options;

use crate::kernels::{ADD_NORM, REDUCING_THREADS, ROUTE, SWIGLU, args};
use crate::launch::{Grid, Launch, Rows};
use crate::plan::{Buffer, Content, Plan, padded};
use crate::products::Stack;

const SWIGLU_THREADS: usize = 64;
/// Their scores and counts must fit in workgroup memory.
const MAX_EXPERTS: usize = 2048;

/// Where a value is.
#[derive(Clone, Copy)]
pub struct Held {
    pub buffer: Buffer,
    pub column: usize,
    pub stride: usize,
    pub rows: Rows,
}

pub struct Lowering<'p> {
    pub program: &'p Program,
    pub options: &'p Options,
    /// The most in one binding, and in one piece of a matrix or of the pool.
    pub binding_bytes: usize,
    pub piece_bytes: usize,
    pub plan: Plan,
    pub ropes: Vec<(Arc<Rope>, Buffer)>,
    /// The embedding, for a head that is tied to it.
    pub table: Option<(Arc<str>, Stack)>,
    held: HashMap<Value, Held>,
}

pub fn lower(
    program: &Program,
    options: &Options,
    [binding_bytes, piece_bytes]: [usize; 2],
    pages: usize,
) -> Result<Plan> {
    let plan = Plan { pages, most_pages: usize::MAX, ..Plan::default() };
    let (ropes, held) = Default::default();
    let mut lowering = Lowering { program, options, binding_bytes, piece_bytes, plan, ropes, table: None, held };
    lowering.place();
    (0..program.ops().len()).try_for_each(|index| lowering.op(Value(index)))?;
    ensure!(!lowering.plan.sample.is_empty(), lowering.misplaced(program.output()));
    Ok(lowering.plan)
}

impl<'p> Lowering<'p> {
    fn op(&mut self, value: Value) -> Result<()> {
        match &self.program[value] {
            Op::Embed { table } => self.embed(value, table),
            Op::Linear { .. } if self.held.contains_key(&value) => Ok(()),
            Op::Linear { x, .. } => self.linears(*x),
            Op::Norm { x, .. } if matches!(self.program[*x], Op::Linear { .. }) => Ok(()),
            Op::Norm { x, gain, eps } => self.norm(value, *x, gain, *eps),
            Op::Attention { q, k, v, shape } => self.attention(value, [*q, *k, *v], *shape),
            Op::SwiGlu { gate, up } => {
                let [gate, up] = [self.read(*gate, Buffer::Wide)?, self.read(*up, Buffer::Wide)?];
                let out = self.swiglu(gate, up.column, self.program.width(value));
                self.hold(value, out);
                Ok(())
            }
            Op::Route { logits, top_k, normalize } => self.route(value, *logits, *top_k, *normalize),
            Op::Experts { x, route, experts } => self.experts(value, *x, *route, experts),
            Op::Add { .. } | Op::Scale { .. } | Op::Select { .. } | Op::Rope { .. } => Ok(()),
            op => Err(anyhow!("the wgpu platform has no kernel for op {} ({})", value.0, op.name())),
        }
    }

    pub fn misplaced(&self, value: Value) -> anyhow::Error {
        anyhow!("the wgpu platform has no kernel for op {} ({}) in this place", value.0, self.program[value].name())
    }

    pub fn read(&self, value: Value, buffer: Buffer) -> Result<Held> {
        self.held.get(&value).copied().filter(|held| held.buffer == buffer).ok_or_else(|| self.misplaced(value))
    }

    /// Takes a buffer from the values that it held.
    pub fn write(&mut self, buffer: Buffer, rows: Rows, width: usize) -> Held {
        self.held.retain(|_, held| held.buffer != buffer);
        self.plan.reserve::<f32>(buffer, self.options.batching.step_tokens * rows.top_k().max(1) * padded(width));
        Held { buffer, column: 0, stride: padded(width), rows }
    }

    pub fn hold(&mut self, value: Value, held: Held) {
        self.held.insert(value, held);
    }

    pub fn unscaled(&self, value: Value) -> (Value, f32) {
        if let Op::Scale { x, factor } = self.program[value] { (x, factor) } else { (value, 1.0) }
    }

    /// With the add and the select before it.
    fn norm(&mut self, value: Value, x: Value, gain: &Weight, eps: f32) -> Result<()> {
        let (sum, rows) = if let Op::Select { x } = self.program[x] { (x, Rows::Picks) } else { (x, Rows::Tokens) };
        let (before, branch) = if let Op::Add { a, b } = self.program[sum] { (Some(a), b) } else { (None, sum) };
        let ((branch, factor), width) = (self.unscaled(branch), self.program.width(x));
        let top_k = self.read(branch, Buffer::Branch)?.rows.top_k();
        let stream = before.map(|before| self.read(before, Buffer::Stream)).transpose()?;
        ensure!(gain.cols == width && stream.is_none_or(|it| it.rows == Rows::Tokens), self.misplaced(value));

        let (stride, of_picks, mut gain) = (padded(width), rows == Rows::Picks, gain.row(0));
        gain.resize(stride, 0.0);
        let gain = self.plan.constant(Content::Floats(gain));
        self.plan.forward.push(Launch {
            name: "norm",
            kernel: ADD_NORM,
            constants: vec![("STRIDE", stride), ("EACH", stride.div_ceil(4 * REDUCING_THREADS))],
            args: args![width: width as f32, eps, factor, top_k, of_picks, is_first: before.is_none()],
            buffers: vec![Buffer::Branch, gain, Buffer::Routes, Buffer::Draws, Buffer::Stream, Buffer::Normed],
            grid: Grid::Rows(rows, 1),
        });
        let [stream, normed] = [Buffer::Stream, Buffer::Normed].map(|buffer| self.write(buffer, rows, width));
        self.held.extend([(sum, stream), (value, normed)]);
        Ok(())
    }

    /// `up` is a column in the rows of `gate`.
    pub fn swiglu(&mut self, gate: Held, up: usize, width: usize) -> Held {
        let out @ Held { stride, rows, .. } = self.write(Buffer::Inner, gate.rows, width);
        self.plan.forward.push(Launch {
            name: "swiglu",
            kernel: SWIGLU,
            constants: vec![("THREADS", SWIGLU_THREADS)],
            args: args![stride, both_stride: gate.stride, gate: gate.column, up],
            buffers: vec![gate.buffer, out.buffer],
            grid: Grid::Rows(rows, stride.div_ceil(4 * SWIGLU_THREADS)),
        });
        out
    }

    fn route(&mut self, value: Value, logits: Value, top_k: usize, normalize: bool) -> Result<()> {
        let (Held { column, stride, .. }, experts) = (self.read(logits, Buffer::Wide)?, self.program.width(logits));
        ensure!(experts <= MAX_EXPERTS, "the wgpu platform takes up to {MAX_EXPERTS} experts, and not {experts}");
        self.plan.forward.push(Launch {
            name: "route",
            kernel: ROUTE,
            constants: vec![("EXPERTS", experts), ("EACH", experts.div_ceil(REDUCING_THREADS))],
            args: args![stride, column, top_k, normalize],
            buffers: vec![Buffer::Wide, Buffer::Routes],
            grid: Grid::Rows(Rows::Tokens, 1),
        });
        let routes = self.write(Buffer::Routes, Rows::Tokens, 2 * top_k);
        self.hold(value, routes);
        Ok(())
    }
}
