//! Lowers the nodes that multiply by weights: linear layers, convolutions, and the embedding that a head may share.

use std::collections::HashMap;
use std::sync::Arc;

use tokmill_program::{Op, Value, Weight};

use super::buffer::{BufferId, Form};
use super::builder::Builder;
use super::matrices::{Matrix, Operands};
use super::node::{Addend, Epilogue, Lookup};
use super::parts::{Linear, Parts, alone, stacked};
use super::steps::{Conv, Embed, FoldedNorm, Matmul, MatmulInput, MatmulOutput, ResidualOutput, Squares, Step};
use crate::abi::{CHUNK_RANKS, Ptr, Updates};

/// The places of a window that are gathered and multiplied at a time: two tiles for each multiprocessor of an H100.
pub const WINDOW_BAND: usize = 2 * 132 * 128;

/// What the matmuls of a program share.
pub struct Matmuls {
    /// Embeddings by name, for a head that is tied to one.
    tables: HashMap<Arc<str>, Matrix>,
    /// A row of sums of squares for each folded norm.
    pub squares: BufferId,
    pub norms: usize,
    /// The most in any layer.
    pub experts: usize,
}

/// Where a node's result joins the residual stream.
#[derive(Clone, Copy)]
pub struct Residual {
    pub addend: Addend,
    /// No later step reads the stream as it was.
    pub in_place: bool,
}

impl Matmuls {
    pub fn new(b: &mut Builder) -> Self {
        let squares = b.buffer_of(Form::Plain, b.rows_of(b.program.output()), 0, 0);
        Self { tables: HashMap::new(), squares, norms: 0, experts: 0 }
    }

    pub fn embed(&mut self, b: &mut Builder, value: Value, Lookup { op, factor, positions, norm }: Lookup) {
        let Op::Embed { table } = &b.program[op] else { unreachable!("the node is of an embedding") };
        let tokens = b.program.shard().map_or(0..table.rows, |shard| shard.tokens(op));
        let table = self.table(b, table);
        let positions = positions.map_or(Ptr::default(), |positions| b.placer.table(positions));
        let is_packed = matches!(table.operands, Operands::Packed(_));
        let unpacked = is_packed.then(|| b.buffer(Form::Planes, b.rows_of(value), table.inputs));
        let values = b.result(value, Form::Residual);
        let output = self.residual_output(b, value, values, norm);
        let takes_vectors = b.program.origin(op) == op;
        let mut step = Embed { table, tokens, is_looked_up: false, takes_vectors, unpacked, factor, positions, output };
        if b.program.shard().is_some() {
            let (tokens, output) = (step.tokens.clone(), ResidualOutput { values, norm: None });
            let bare = Embed { tokens, takes_vectors: false, factor: 1.0, positions: Ptr::default(), output, ..step };
            b.push(value, Step::Embed(bare));
            b.push(value, Step::AllReduce(values));
            (step.is_looked_up, step.unpacked, step.table.updates) = (true, None, Updates::default());
        }
        b.push(value, Step::Embed(step));
    }

    fn table(&mut self, b: &mut Builder, table: &Weight) -> Matrix {
        let copies = vec![alone(Linear::unbiased(table))];
        let of_target = b.settings.of_head.as_ref().and_then(|of_head| of_head.table);
        let of_target = of_target.filter(|(weight, _)| weight.is_same(table)).map(|(_, matrix)| matrix);
        if let Some(placed) = of_target.or(self.tables.get(&table.name).copied()) {
            return b.placer.again(placed, &copies);
        }
        // Only a matmul can put reordered channels back.
        let matrix = if table.format.order().is_some() { b.placer.bf16(copies) } else { b.placer.as_stored(copies) };
        self.tables.insert(table.name.clone(), matrix);
        matrix
    }

    /// `in_place` is as in [`Residual`], if the epilogue adds to one.
    pub fn linear(&mut self, b: &mut Builder, value: Value, x: Value, epilogue: &Epilogue, in_place: bool) {
        let input = b.matmul_input(x);
        let mut name = match b.program[x] {
            Op::Attention { .. } | Op::HeadLinear { .. } => "out",
            Op::SwiGlu { .. } | Op::Mul { .. } | Op::Activate { .. } => "down",
            _ => "linear",
        };
        let (matrix, output) = match *epilogue {
            Epilogue::Bf16(first, activation) => {
                name = if activation.is_gated { "gate and up" } else { name };
                let to = b.result(value, Form::Planes);
                (b.matrix(value, vec![first.parts()]), MatmulOutput::Planes { to, activation })
            }
            Epilogue::F32(linear, factor) => {
                let is_selected = matches!(b.program[b.program.origin(value)], Op::Select { .. });
                name = if is_selected || b.program.is_pooled(value) { "head" } else { "router" };
                let tied = self.tables.get(&linear.weight.name).filter(|_| linear.bias.is_none()).copied();
                let copies = vec![alone(linear)];
                let matrix = match tied {
                    // This is most of what a draft reads, and no reply depends on its rounding.
                    _ if b.settings.of_head.is_some() && b.is_output(value) => b.placer.coarse(copies),
                    Some(table) => b.placer.again(table, &copies),
                    None => b.placer.as_stored(copies),
                };
                let to = b.padded_result(value, Form::Plain, matrix.channels());
                (matrix, MatmulOutput::Plain { to, factor })
            }
            Epilogue::Residual(linear, addend) => {
                let residual = self.add_to(b, value, Residual { addend, in_place });
                (b.matrix(value, vec![alone(linear)]), MatmulOutput::AddTo { residual, factor: addend.factor })
            }
        };
        let matmul = b.matmul(name, input, matrix, output);
        b.push(value, Step::Matmul(matmul));
    }

    /// The buffer in which a node adds its result to the stream, which then holds `value`.
    pub fn add_to(&mut self, b: &mut Builder, value: Value, Residual { addend, in_place }: Residual) -> ResidualOutput {
        let values = if in_place { b.in_form(addend.to, Form::Residual) } else { b.copy(addend.to, Form::Residual) };
        b.hold(value, values);
        self.residual_output(b, value, values, addend.norm)
    }

    fn residual_output(
        &mut self,
        b: &mut Builder,
        value: Value,
        values: BufferId,
        norm: Option<Value>,
    ) -> ResidualOutput {
        let Some(norm) = norm else { return ResidualOutput { values, norm: None } };
        let Op::Norm { gain, eps, .. } = &b.program[norm] else { unreachable!("only a norm is folded") };
        let piece =
            b.program.shard().zip(b.cut_of(value)).map(|(shard, cut)| gain.select_values(cut.piece(shard.rank)));
        let gain = piece.as_ref().unwrap_or(gain);
        let rows = b.buffers[values.0].rows;
        let squares = Squares { buffer: self.squares, index: self.norms };
        self.norms += 1;
        b.buffers[self.squares.0].bytes = self.norms * b.most_rows(rows).next_multiple_of(8) * size_of::<u64>();
        let planes = b.buffer(Form::Planes, rows, gain.cols);
        let normed = MatmulInput { planes, norm: Some(FoldedNorm { squares, eps: *eps }) };
        b.folded.insert(norm, normed);
        ResidualOutput { values, norm: Some((normed, b.placer.table(gain))) }
    }
}

impl Builder<'_> {
    /// The weight of a matmul with the rows of a value. Only those that every token of a step meets may be rounded.
    pub fn matrix(&mut self, value: Value, copies: Vec<Parts>) -> Matrix {
        match self.program[self.program.origin(value)] {
            Op::Embed { .. } => self.placer.quantizable(copies),
            _ => self.placer.as_stored(copies),
        }
    }

    pub fn matmul(&mut self, name: &'static str, input: MatmulInput, matrix: Matrix, output: MatmulOutput) -> Matmul {
        let rows = self.buffers[input.planes.0].rows;
        // A plane holds twice as many channels in FP8.
        let quantized = matrix
            .operands
            .is_fp8()
            .then(|| [self.buffer(Form::Planes, rows, matrix.inputs.div_ceil(2)), self.table::<f32>(rows)]);
        let reordered = (!matrix.order.is_null()).then(|| self.buffer(Form::Planes, rows, matrix.inputs));
        let Updates { chunks, parts, .. } = matrix.updates;
        let words = (chunks * parts * CHUNK_RANKS / 2) as usize;
        let shrunk = matrix.updates.exist().then(|| [self.buffer(Form::Plain, rows, words), self.table::<u32>(rows)]);
        Matmul { name, input, quantized, reordered, shrunk, matrix, is_of_expert: false, output }
    }

    /// Several `Linear`s of one input as one matmul.
    pub fn projections(&mut self, x: Value, linears: &[(Value, Linear)]) {
        let input = self.matmul_input(x);
        let parts = stacked(linears.iter().map(|(_, linear)| *linear));
        let matrix = self.matrix(x, vec![parts.clone()]);
        let to = self.buffer(Form::Planes, self.rows_of(x), matrix.channels());
        for ((value, _), (_, placement)) in linears.iter().zip(parts) {
            self.view(*value, to, placement.channel(0, matrix.operands.turn()));
        }
        let matmul = self.matmul("projections", input, matrix, MatmulOutput::planes(to));
        self.push(x, Step::Matmul(matmul));
    }

    /// Narrows a folded norm, which was made for every token, to the selected ones.
    pub fn select_folded(&mut self, norm: Value) {
        let from = self.folded[&norm];
        let rows = self.rows_of(norm);
        let squares = Squares { buffer: self.table::<u64>(rows), index: 0 };
        let planes = self.buffer(Form::Planes, rows, self.buffers[from.planes.0].width);
        let to = MatmulInput { planes, norm: from.norm.map(|norm| FoldedNorm { squares, ..norm }) };
        self.folded.insert(norm, to);
        self.push(norm, Step::Select { from, to });
    }

    pub fn conv(&mut self, value: Value) {
        let Op::Conv { x, weight, bias, window } = &self.program[value] else { unreachable!("the op is a conv") };
        let x = self.in_form(*x, Form::Planes);
        let rows = self.rows_of(value);
        let gathered = self.buffer_of(Form::Planes, rows, weight.cols, self.most_rows(rows).min(WINDOW_BAND));
        let matrix = self.placer.bf16(vec![alone(Linear { weight, bias: bias.as_ref() })]);
        let out = self.result(value, Form::Planes);
        self.push(value, Step::Conv(Conv { x, window: *window, gathered, matrix, out }));
    }
}
