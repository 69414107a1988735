//! Lowers the embedding and linear ops, and chooses the shapes of a matmul's workgroups.

use std::ops::RangeInclusive;

use anyhow::Result;
use tokmill_program::quant::RUN;
use tokmill_program::{Op, Value, Weight};

use super::builder::{Builder, Held, Stack};
use crate::kernels::{EMBED, MATMUL_PANELS, MATMUL_SLICES, args};
use crate::plan::{ALIGN, Buffer, Content, Grid, Groups, LANES, Launch, Layout, Piece, Rows, starts};

/// What a workgroup of a matmul computes.
#[derive(Clone, PartialEq)]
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
    /// A quantised run is requested whole, so that its scales are unpacked once. Half the tiles make room for that.
    fn adapted_to(self, layout: &Layout) -> Self {
        if layout.is_quantised() && self != PANELS {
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
    /// With experts: each token's choices, and the order in which group.wgsl has put them.
    pub routing: Option<[Buffer; 2]>,
}

impl Builder<'_> {
    /// `experts` has the matrices of each expert. A dense layer has one expert.
    pub fn stack(&mut self, experts: &[Vec<Weight>]) -> Result<Stack> {
        let mut pieces = Vec::new();
        for piece in Piece::cut(experts, self.limits.piece_bytes)? {
            let layout = piece.layout;
            let channels = piece.channels.clone();
            pieces.push((self.plan.constant(Content::Weights(piece)), layout, channels));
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
        for (weights, layout, channels) in &stack.pieces {
            self.launches.push(Launch {
                name: "embed",
                kernel: EMBED,
                constants: layout.constants(),
                args: args![
                    runs: layout.runs, tile_quads: layout.tile_quads(), tiles: channels.len() / LANES,
                    first_channel: channels.start, stride: out.stride,
                ],
                buffers: vec![*weights, Buffer::Places, out.buffer],
                grid: Grid::Rows(Rows::Tokens, 1),
            });
        }
        self.embeddings.insert(table.name.clone(), stack);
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
        Ok(Matmul { stack, bias: self.plan.constant(Content::Floats(biases)), factor, routing: None })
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
        let Matmul { ref stack, bias, factor, routing } = *matmul;
        let out = self.matrix(rows, stack.width());
        let [routes, order] = routing.unwrap_or([Buffer::Unused; 2]);
        let top_k = rows.top_k();
        let rows_per_input = if x.rows == Rows::Tokens { top_k.max(1) } else { 1 };
        let most_rows = self.capacity(rows) / top_k.max(1);
        for (weights, layout, channels) in &stack.pieces {
            let tiles = channels.len() / LANES;
            for shape in SHAPES {
                let shape = shape.adapted_to(layout);
                let own =
                    [("TILES", shape.tiles), ("ROWS", shape.rows), ("AHEAD", shape.ahead), ("SLICES", slices(layout))];
                self.launches.push(Launch {
                    name,
                    kernel: if shape == PANELS { MATMUL_PANELS } else { MATMUL_SLICES },
                    constants: [layout.constants(), own.into()].concat(),
                    args: args![
                        runs: layout.runs, tile_quads: layout.tile_quads(), tiles, first_channel: channels.start,
                        x_stride: x.stride, x_column: x.column, out_stride: out.stride, first_row: rows.first(),
                        most_rows, of_picks: x.rows == Rows::Picks, top_k, factor, rows_per_input,
                    ],
                    buffers: vec![*weights, x.buffer, bias, routes, order, out.buffer],
                    grid: Grid::Groups(shape.groups(rows, stack.experts), tiles / shape.tiles),
                });
            }
        }
        out
    }
}
