//! Lowers the embedding, linear ops and convolutions, and chooses the shapes of a matmul's workgroups.

use std::ops::RangeInclusive;

use anyhow::Result;
use tokmill_program::quant::RUN;
use tokmill_program::{Op, Value, Weight, Window};

use super::builder::{Builder, Held, Kind, Stack};
use crate::kernels::{CONV, EMBED, MATMUL_PANELS, MATMUL_SLICES, args};
use crate::plan::{ALIGN, Buffer, Content, Grid, Groups, Index, LANES, Launch, Layout, Piece, Rows, starts};

/// What a workgroup of a matmul computes.
#[derive(Clone)]
pub struct Shape {
    tiles: usize,
    pub rows: usize,
    /// The eights of a run whose weights are requested together. More hides memory's delay, and takes registers.
    ahead: usize,
    /// A step uses it if it has this many rows for each expert.
    serves: RangeInclusive<usize>,
}

/// Larger ones load less for each multiplication, but give fewer workgroups, and waste more on a step that does not fill
/// them. All give the same bits.
pub const SHAPES: [Shape; 4] = [
    Shape { tiles: 1, rows: 1, ahead: 4, serves: 1..=1 },
    Shape { tiles: 4, rows: 4, ahead: 2, serves: 2..=8 },
    Shape { tiles: 8, rows: 8, ahead: 2, serves: 9..=255 },
    PANELS,
];

/// The one shape of matmul_panels.wgsl. Its slices do not run side by side, so it takes many rows to keep a large GPU busy.
const PANELS: Shape = Shape { tiles: 8, rows: 64, ahead: 4, serves: 256..=u32::MAX as usize };

const _: () = assert!(ALIGN.is_multiple_of(PANELS.tiles * LANES), "a piece is a whole number of workgroups");

impl Shape {
    fn is_panels(&self) -> bool {
        self.rows == PANELS.rows
    }

    /// A quantised run is requested whole, so that its scales are unpacked once. Half the tiles make room for that.
    fn adapted_to(self, layout: &Layout) -> Self {
        if layout.is_quantised() && !self.is_panels() {
            Self { tiles: self.tiles.div_ceil(2), ahead: RUN / 8, ..self }
        } else {
            self
        }
    }

    pub fn groups(&self, rows: Rows, experts: usize) -> Groups {
        Groups { rows, experts, group_rows: self.rows, serves: self.serves.clone() }
    }
}

/// A longer sum is cut into more slices, so that one row alone keeps a large GPU busy.
fn slices(layout: &Layout) -> usize {
    if layout.runs < 32 { 8 } else { 32 }
}

/// `factor * x * stack^T + bias`.
pub struct Matmul {
    pub stack: Stack,
    pub bias: Buffer,
    pub factor: f32,
    pub inputs: Inputs,
}

/// What a matmul multiplies for a row of its result.
#[derive(Clone, Copy)]
pub enum Inputs {
    /// That row of `x`.
    Rows,
    /// With experts: each token's choices, and the order in which group.wgsl has put them.
    Routed { routes: Buffer, order: Buffer },
    /// The `taps` rows of `x` that `covered` lists for it, which are `width` wide.
    Windows { covered: Buffer, taps: usize, width: usize },
}

impl Builder<'_> {
    /// `experts` has the matrices of each expert. A dense layer has one expert.
    pub fn stack(&mut self, experts: &[Vec<Weight>]) -> Result<Stack> {
        let mut pieces = Vec::new();
        for piece in Piece::cut(experts, self.limits.piece_bytes)? {
            pieces.push((self.plan.constant(Content::Weights(piece.clone())), piece));
        }
        Ok(Stack { pieces, starts: starts(&experts[0]), experts: experts.len() })
    }

    /// The same for a dense layer. An embedding that is on the device already is not put there again.
    fn dense_stack(&mut self, weights: Vec<Weight>) -> Result<Stack> {
        match self.embeddings.get(&weights[0].name) {
            Some(table) if weights.len() == 1 => Ok(table.clone()),
            _ => self.stack(&[weights]),
        }
    }

    pub fn embed(&mut self, value: Value, table: &Weight) -> Result<()> {
        let stack = self.dense_stack(vec![table.clone()])?;
        let out = self.result(value, Rows::Tokens);
        for (weights, piece) in &stack.pieces {
            self.launches.push(Launch {
                name: "embed",
                kernel: EMBED,
                constants: piece.constants(),
                args: [piece.args(), args![width: table.cols, stride: out.stride]].concat(),
                buffers: vec![*weights, Buffer::Places, out.buffer],
                grid: Grid::Rows(Rows::Tokens, 1),
            });
        }
        self.embeddings.insert(table.name.clone(), stack);
        if matches!(self.kind, Kind::Decoder(options, _) if options.embeddings) {
            self.stand_in(value);
        }
        Ok(())
    }

    /// The matmul of linear ops that share their input, with its result times `factor`.
    pub fn dense_matmul(&mut self, linears: &[Value], factor: f32) -> Result<Matmul> {
        // A linear op's weights are its matrix, and then its bias if it has one.
        let weights: Vec<Vec<&Weight>> = linears.iter().map(|&value| self.program[value].weights()).collect();
        let stack = self.dense_stack(weights.iter().map(|own| own[0].clone()).collect())?;
        let mut biases = vec![0.0; stack.width()];
        for (own, &start) in weights.iter().zip(&stack.starts) {
            let bias = own.get(1).map_or(Vec::new(), |bias| bias.row(0));
            for (to, bias) in biases[start..].iter_mut().zip(bias) {
                *to = bias * factor;
            }
        }
        Ok(Matmul { stack, bias: self.plan.constant(Content::Floats(biases)), factor, inputs: Inputs::Rows })
    }

    /// Linear ops that share their input.
    pub fn linears(&mut self, linears: &[Value]) -> Result<()> {
        let input = self.program[linears[0]].inputs()[0];
        let x = self.held[&input];
        let matmul = self.dense_matmul(linears, 1.0)?;
        let out = self.matmul(self.profile_name(input, linears), &matmul, x, x.rows);
        for (&value, &column) in linears.iter().zip(&matmul.stack.starts) {
            self.held.insert(value, Held { column, ..out });
        }
        Ok(())
    }

    pub fn conv(&mut self, value: Value, x: Value, window: Window) -> Result<()> {
        let rows = self.rows_of(value);
        let taps = window.taps();
        let covered = self.index::<u32>(Index::Covered { x: self.origin(x), window }, self.capacity(rows) * taps);
        let inputs = Inputs::Windows { covered, taps, width: self.program.width(x) };
        let matmul = Matmul { inputs, ..self.dense_matmul(&[value], 1.0)? };
        let out = self.matmul("conv", &matmul, self.held[&x], rows);
        self.held.insert(value, out);
        Ok(())
    }

    /// What such a matmul is in most models. Nothing but a profile depends on it.
    fn profile_name(&self, input: Value, linears: &[Value]) -> &'static str {
        let is_routed = |op: &Op| matches!(op, Op::Route { logits, .. } if *logits == linears[0]);
        match (&self.program[input], linears.len()) {
            (_, 3) => "qkv",
            (_, 2) => "gate and up",
            (Op::Attention { .. }, 1) => "out",
            (Op::SwiGlu { .. } | Op::Mul { .. } | Op::Activate { .. }, 1) => "down",
            (_, 1) if self.program.first(is_routed).is_some() => "router",
            _ => "matmul",
        }
    }

    /// Each piece of the stack has a launch in each shape, of which a step uses one. The result has `rows`.
    pub fn matmul(&mut self, name: &'static str, matmul: &Matmul, x: Held, rows: Rows) -> Held {
        let Matmul { ref stack, bias, factor, inputs } = *matmul;
        let out = self.matrix(rows, stack.width());
        let [routes, order] =
            if let Inputs::Routed { routes, order } = inputs { [routes, order] } else { [Buffer::Unused; 2] };
        // Only panels gather an input once for many channels.
        let only_panels = [Shape { serves: 1..=usize::MAX, ..PANELS }];
        let shapes = if let Inputs::Windows { .. } = inputs { &only_panels[..] } else { &SHAPES };
        let top_k = rows.top_k();
        let rows_per_input = if x.rows.top_k() == 0 { top_k.max(1) } else { 1 };
        let most_rows = self.capacity(rows) / top_k.max(1);
        let args = args![
            x_stride: x.stride, x_column: x.column, out_stride: out.stride, first_row: rows.first(), most_rows,
            of_picks: x.rows == Rows::Picks, top_k, factor, rows_per_input,
        ];
        for (weights, piece) in &stack.pieces {
            let layout = &piece.layout;
            for shape in shapes {
                let shape = shape.clone().adapted_to(layout);
                let own =
                    [("TILES", shape.tiles), ("ROWS", shape.rows), ("AHEAD", shape.ahead), ("SLICES", slices(layout))];
                let mut launch = Launch {
                    name,
                    kernel: if shape.is_panels() { MATMUL_PANELS } else { MATMUL_SLICES },
                    constants: [piece.constants(), own.into()].concat(),
                    args: [piece.args(), args.clone()].concat(),
                    buffers: vec![*weights, x.buffer, bias, routes, order, out.buffer],
                    grid: Grid::Groups(shape.groups(rows, stack.experts), piece.tiles() / shape.tiles),
                };
                if let Inputs::Windows { covered, taps, width } = inputs {
                    launch.kernel = CONV;
                    launch.args.extend(args![taps, x_width: width]);
                    launch.buffers.push(covered);
                }
                self.launches.push(launch);
            }
        }
        out
    }
}
