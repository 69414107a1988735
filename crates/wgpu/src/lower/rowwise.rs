//! Lowers the ops that take each row by itself: any run of them as a generated kernel, and two common ones by hand.

use std::collections::HashMap;

use tokmill_program::{Activation, Op, Value};

use super::builder::{Builder, Held};
use super::row_kernel::RowKernel;
use super::rules::AddNorm;
use super::schedule::Run;
use crate::kernels::abi::Joined;
use crate::kernels::{ADD_NORM, REDUCING_THREADS, SWIGLU, args};
use crate::plan::{Buffer, Content, Grid, Index, Launch, Rows};

const SWIGLU_THREADS: usize = 64;

/// The kernel of a run, and what stands in it for each value so far.
struct RunKernel {
    kernel: RowKernel,
    values: HashMap<Value, String>,
}

impl Builder<'_> {
    pub fn run(&mut self, run: &Run, rows: Rows) {
        let program = self.program;
        let kernel = RowKernel::new(rows, program.width(run.ops[0]), run.norm_width(program));
        let mut own = RunKernel { kernel, values: HashMap::new() };
        for &value in &run.ops {
            let expression = self.expression(&mut own, value);
            let computed = own.kernel.compute(&expression);
            own.values.insert(value, computed);
        }
        for &value in &run.results {
            own.kernel.store(&own.values[&value], self.result(value, rows).buffer);
        }
        let names: Vec<_> = run.ops.iter().map(|&value| program[value].name()).collect();
        self.launches.push(own.kernel.finish(names.join(" + "), &mut self.plan));
    }

    /// Channel `c` of a value, which is loaded the first time unless the run computes it.
    fn operand(&self, own: &mut RunKernel, value: Value) -> String {
        let load = || {
            let element = own.kernel.element(self.held[&value], "row", "c");
            own.kernel.compute(&element)
        };
        own.values.entry(value).or_insert_with(load).clone()
    }

    /// A field of the row's `Place`.
    fn place_field(&mut self, own: &mut RunKernel, rows: Rows, field: &str) -> String {
        format!("{}[row].{field}", own.kernel.input(self.places(rows), "Place"))
    }

    /// Channel `c` of an op's result.
    fn expression(&mut self, own: &mut RunKernel, value: Value) -> String {
        let program = self.program;
        let rows = self.rows_of(value);
        match program[value] {
            Op::Add { a, b } => format!("{} + {}", self.operand(own, a), self.operand(own, b)),
            Op::Mul { a, b } => format!("{} * {}", self.operand(own, a), self.operand(own, b)),
            Op::Scale { x, factor } => format!("{} * {}", self.operand(own, x), own.kernel.float(factor)),
            Op::ScaleRows { x, by } => {
                let factor = own.kernel.element(self.held[&by], "row", "0u");
                format!("{} * {factor}", self.operand(own, x))
            }
            Op::SwiGlu { gate, up } => format!("silu({}) * {}", self.operand(own, gate), self.operand(own, up)),
            Op::Activate { x, function } => {
                let function = match function {
                    Activation::Gelu => "gelu",
                    Activation::GeluTanh => "gelu_tanh",
                    Activation::Sigmoid => "sigmoid",
                    Activation::Silu => "silu",
                    Activation::Tanh => "safe_tanh",
                    Activation::SquaredRelu => unreachable!("the platform lacks that feature"),
                };
                format!("{function}({})", self.operand(own, x))
            }
            Op::Norm { x, ref gain, eps } => {
                let x = self.operand(own, x);
                normalised(&mut own.kernel, &x, &gain.row(0), eps)
            }
            Op::LayerNorm { x, ref affine } => {
                let x = self.operand(own, x);
                let mean = own.kernel.mean(&x);
                let centred = own.kernel.compute(&format!("{x} - {mean}"));
                let scaled = normalised(&mut own.kernel, &centred, &affine.gain.row(0), affine.eps);
                format!("{scaled} + {}", own.kernel.vector(&affine.bias.row(0)))
            }
            Op::GroupNorm { x, groups, ref affine } => {
                let item = self.place_field(own, rows, "row");
                let all = own.kernel.input(self.moments[&value], "vec2f");
                let moments = format!("{all}[{item} * {groups}u + c / {}u]", program.width(x) / groups);
                let x = self.operand(own, x);
                let gain = own.kernel.vector(&affine.gain.row(0));
                format!("({x} - {moments}.x) * {moments}.y * {gain} + {}", own.kernel.vector(&affine.bias.row(0)))
            }
            Op::Modulate { x, by } => {
                let item = self.place_field(own, rows, "row");
                format!("{} * {}", self.operand(own, x), own.kernel.element(self.held[&by], &item, "c"))
            }
            Op::Join { a, b } => {
                let index = Index::Join { a: self.origin(a), b: self.origin(b) };
                let joined = own.kernel.input(self.index::<Joined>(index, self.capacity(rows)), "Joined");
                let of_a = own.kernel.element(self.held[&a], &format!("{joined}[row].a"), "c");
                let of_b = own.kernel.element(self.held[&b], &format!("{joined}[row].b"), "c");
                format!("select({of_a}, {of_b}, {joined}[row].is_b > 0)")
            }
            Op::Select { x } => {
                let draws = own.kernel.input(Buffer::Draws, "Draw");
                own.kernel.element(self.held[&x], &format!("{draws}[row].place"), "c")
            }
            Op::Positions { x, ref table } => {
                let positions = table.rows.min(self.positions(rows));
                let values = (0..positions).flat_map(|position| table.row(position)).collect();
                let buffer = self.plan.constant(Content::Floats(values));
                let table = Held { buffer, column: 0, stride: table.cols, rows };
                let position = self.place_field(own, rows, "position");
                format!("{} + {}", self.operand(own, x), own.kernel.element(table, &position, "c"))
            }
            Op::Rope { x, ref rope } => {
                let pairs = rope.frequencies.len();
                let table = Held { buffer: self.cos_sin(rope, rows), column: 0, stride: 2 * pairs, rows };
                let position = self.place_field(own, rows, "position");
                rotated(&mut own.kernel, self.held[&x], rope.head_dim, pairs, table, &position)
            }
            Op::Rotate { x, cos_sin } => {
                let head_dim = program.width(cos_sin);
                rotated(&mut own.kernel, self.held[&x], head_dim, head_dim / 2, self.held[&cos_sin], "row")
            }
            Op::Experts { route, .. } => {
                let choices = self.choices[&value];
                let top_k = choices.rows.top_k();
                let choice = format!("row * {top_k}u + rank");
                let routes = own.kernel.input(self.held[&route].buffer, "Entry");
                let term = format!("{routes}[{choice}].score * {}", own.kernel.element(choices, &choice, "c"));
                own.kernel.sum_over_ranks(top_k, &term)
            }
            Op::Embed { .. }
            | Op::Linear { .. }
            | Op::Attention { .. }
            | Op::AddEmbedding { .. }
            | Op::CausalConv { .. }
            | Op::GatedDelta { .. }
            | Op::HeadLinear { .. }
            | Op::Concat { .. }
            | Op::Mamba { .. }
            | Op::Clamp { .. }
            | Op::Gather { .. }
            | Op::Pool { .. }
            | Op::AllGather { .. }
            | Op::AllReduce { .. }
            | Op::ShardedExperts { .. }
            | Op::Route { .. }
            | Op::Input { .. }
            | Op::Source { .. }
            | Op::Conv { .. } => unreachable!("the schedule puts no {} in a run", program[value].name()),
        }
    }

    /// Copies some of a value's rows to a new buffer with the usual padding.
    pub fn copy(&mut self, from: Held, rows: Rows, width: usize) -> Held {
        let to = self.matrix(rows, width);
        let mut kernel = RowKernel::new(rows, width, None);
        let element = kernel.element(from, "args.first_row + row", "c");
        kernel.store(&element, to.buffer);
        self.launches.push(kernel.finish("copy".into(), &mut self.plan));
        to
    }

    /// Copies a value times `factor` to a buffer whose rows have no padding.
    pub fn pack(&mut self, value: Value, factor: f32, to: Buffer) {
        let from = self.held[&value];
        let mut kernel = RowKernel::unpadded(from.rows, self.program.width(value));
        let scaled = format!("{} * {}", kernel.element(from, "row", "c"), kernel.float(factor));
        kernel.store(&scaled, to);
        self.launches.push(kernel.finish("pack".into(), &mut self.plan));
    }

    pub fn add_norm(&mut self, fused: &AddNorm) {
        let &AddNorm { factor, residual, selects, eps, .. } = fused;
        let (branch, routes) = match self.program[fused.branch] {
            Op::Experts { route, .. } => (self.choices[&fused.branch], self.held[&route].buffer),
            _ => (self.held[&fused.branch], Buffer::Unused),
        };
        // The kernel reads a residual even where it has none to add.
        let before = residual.map_or(branch, |residual| self.held[&residual]);
        let rows = self.rows_of(fused.normed);
        let stream = self.result(fused.stream, rows);
        let normed = self.result(fused.normed, rows);

        let mut gain = fused.gain.row(0);
        gain.resize(stream.stride, 0.0);
        let gain = self.plan.constant(Content::Floats(gain));
        self.launches.push(Launch {
            name: "norm",
            kernel: ADD_NORM,
            constants: vec![("STRIDE", stream.stride), ("EACH", stream.stride.div_ceil(4 * REDUCING_THREADS))],
            args: args![
                width: fused.gain.cols as f32, eps, factor, top_k: branch.rows.top_k(), selects,
                is_first: residual.is_none(),
            ],
            buffers: vec![branch.buffer, gain, routes, Buffer::Draws, before.buffer, stream.buffer, normed.buffer],
            grid: Grid::Rows(rows, 1),
        });
    }

    pub fn stacked_swiglu(&mut self, value: Value, gate: Value, up: Value) {
        let out = self.swiglu(self.held[&gate], self.held[&up].column, self.program.width(value));
        self.held.insert(value, out);
    }

    /// `up` is a column in the rows of `gate`.
    pub fn swiglu(&mut self, gate: Held, up: usize, width: usize) -> Held {
        let out = self.matrix(gate.rows, width);
        self.launches.push(Launch {
            name: "swiglu",
            kernel: SWIGLU,
            constants: vec![("THREADS", SWIGLU_THREADS)],
            args: args![stride: out.stride, both_stride: gate.stride, gate: gate.column, up],
            buffers: vec![gate.buffer, out.buffer],
            grid: Grid::Rows(out.rows, out.stride.div_ceil(4 * SWIGLU_THREADS)),
        });
        out
    }
}

fn normalised(kernel: &mut RowKernel, x: &str, gain: &[f32], eps: f32) -> String {
    let squares = kernel.mean(&format!("{x} * {x}"));
    format!("{x} * inverseSqrt({squares} + {}) * {}", kernel.float(eps), kernel.vector(gain))
}

/// `table_row` of `table` has the cosines of a head's `pairs`, and then their sines.
fn rotated(kernel: &mut RowKernel, x: Held, head_dim: usize, pairs: usize, table: Held, table_row: &str) -> String {
    let within_head = format!("c % {head_dim}u");
    let pair = format!("{within_head} % {}u", pairs.max(1));
    let own = kernel.element(x, "row", "c");
    let partner = kernel.element(x, "row", &format!("partner(c, {within_head}, {pairs}u)"));
    let cos = kernel.element(table, table_row, &pair);
    let sin = kernel.element(table, table_row, &format!("{pairs}u + {pair}"));
    format!("rotate({own}, {partner}, {cos}, {sin}, {within_head}, {pairs}u)")
}
