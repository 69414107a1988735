//! Lowers the ops that read matrices: the embedding, linear layers and experts.

use std::ops::Range;

use anyhow::{Result, ensure};
use tokmill_program::quant::RUN;
use tokmill_program::{Expert, Op, Value, Weight};

use crate::kernels::{EMBED, GROUP, MATMUL_PANELS, MATMUL_SLICES, args};
use crate::launch::{Grid, Groups, Launch, Rows};
use crate::lower::{Held, Lowering};
use crate::plan::{ALIGN, Buffer, Content};
use crate::tiles::{self, LANES, Layout, Piece};

/// What a workgroup of a product computes.
#[derive(Clone, Copy, PartialEq)]
struct Shape {
    tiles: usize,
    rows: usize,
    /// The eights of a run whose weights are requested together. More hides memory's delay, and takes registers.
    ahead: usize,
}

impl Shape {
    /// A quantised run is requested whole, so that its scales are unpacked once. Half the tiles make room for that.
    fn adapted_to(self, layout: &Layout) -> Self {
        if layout.is_quantised() && self != PANELS {
            Self { tiles: self.tiles.div_ceil(2), rows: self.rows, ahead: RUN / 8 }
        } else {
            self
        }
    }
}

/// Larger ones load less for each product, but give fewer workgroups, and waste more on a step that does not fill them.
const SHAPES: [Shape; 4] = [
    Shape { tiles: 1, rows: 1, ahead: 4 },
    Shape { tiles: 4, rows: 4, ahead: 2 },
    Shape { tiles: 8, rows: 8, ahead: 2 },
    PANELS,
];

/// The one shape of panel.wgsl. Its slices do not run side by side, so it takes many rows to keep a large GPU busy.
const PANELS: Shape = Shape { tiles: 8, rows: 64, ahead: 4 };

const _: () = assert!(ALIGN.is_multiple_of(PANELS.tiles * LANES), "a piece is a whole number of workgroups");

/// A longer sum is cut into more slices, so that one row alone keeps a large GPU busy.
fn slices(layout: &Layout) -> usize {
    if layout.runs < 32 { 8 } else { 32 }
}

/// Matrices with the same input, one below the other, as they are on the device.
#[derive(Clone)]
pub struct Stack {
    pieces: Vec<(Buffer, Layout, Range<usize>)>,
    starts: Vec<usize>,
    experts: usize,
}

impl Stack {
    pub fn width(&self) -> usize {
        self.starts[self.starts.len() - 1]
    }
}

/// `out = factor * x * stack^T + bias`, for some rows of `x`.
pub struct Product<'a> {
    pub name: &'static str,
    pub x: Held,
    pub rows: Range<usize>,
    pub stack: &'a Stack,
    pub bias: Buffer,
    pub factor: f32,
    pub out: Held,
}

impl Product<'_> {
    pub fn launches(self) -> Vec<Launch> {
        let Self { name, x, ref rows, stack, bias, factor, out } = self;
        let (top_k, of_picks, experts) = (out.rows.top_k(), x.rows == Rows::Picks, stack.experts);
        let (first_row, most_rows) = (rows.start, rows.len());
        let launch = |(weights, layout, channels): &(Buffer, Layout, Range<usize>), shape: Shape| {
            let (tiles, shape) = (channels.len() / LANES, shape.adapted_to(layout));
            let own =
                [("TILES", shape.tiles), ("ROWS", shape.rows), ("AHEAD", shape.ahead), ("SLICES", slices(layout))];
            let rows = if of_picks { Rows::Round { first: first_row, most: most_rows } } else { out.rows };
            Launch {
                name,
                kernel: if shape == PANELS { MATMUL_PANELS } else { MATMUL_SLICES },
                constants: [layout.constants(), own.into()].concat(),
                args: args![
                    runs: layout.runs, tile_quads: layout.tile_quads(), tiles, first_channel: channels.start,
                    x_stride: x.stride, out_stride: out.stride, first_row, most_rows, of_picks, top_k, factor,
                    rows_per_input: if x.rows == out.rows { 1 } else { top_k },
                ],
                buffers: vec![*weights, x.buffer, bias, Buffer::Routes, Buffer::Order, out.buffer],
                grid: Grid::Groups(groups(shape, rows, experts), tiles / shape.tiles),
            }
        };
        stack.pieces.iter().flat_map(|piece| SHAPES.map(|shape| launch(piece, shape))).collect()
    }
}

fn groups(shape: Shape, rows: Rows, experts: usize) -> Groups {
    let serves = match shape.rows {
        1 => 1..=1,
        4 => 2..=8,
        8 => 9..=255,
        _ => 256..=u32::MAX as usize,
    };
    Groups { rows, experts, group_rows: shape.rows, serves }
}

impl Lowering<'_> {
    fn stack(&mut self, experts: &[Vec<Weight>]) -> Result<Stack> {
        let place = |piece: Piece| {
            let (layout, channels) = (piece.layout, piece.channels.clone());
            (self.plan.constant(Content::Weights(piece)), layout, channels)
        };
        let pieces = Piece::cut(experts, self.piece_bytes)?.into_iter().map(place).collect();
        Ok(Stack { pieces, starts: tiles::starts(&experts[0]), experts: experts.len() })
    }

    pub fn embed(&mut self, value: Value, table: &Weight) -> Result<()> {
        let (stack, out) = (self.stack(&[vec![table.clone()]])?, self.write(Buffer::Branch, Rows::Tokens, table.cols));
        self.plan.forward.extend(stack.pieces.iter().map(|(weights, layout, channels)| Launch {
            name: "embed",
            kernel: EMBED,
            constants: layout.constants(),
            args: args![
                runs: layout.runs, tile_quads: layout.tile_quads(), tiles: channels.len() / LANES,
                first_channel: channels.start, stride: out.stride,
            ],
            buffers: vec![*weights, Buffer::Places, out.buffer],
            grid: Grid::Rows(Rows::Tokens, 1),
        }));
        self.table = Some((table.name.clone(), stack));
        self.hold(value, out);
        Ok(())
    }

    /// All the linear ops that read a value, as one product.
    pub fn linears(&mut self, input: Value) -> Result<()> {
        let (mut values, mut weights, mut biases) = (Vec::new(), Vec::new(), Vec::new());
        for (index, op) in self.program.ops().iter().enumerate() {
            if let Op::Linear { x, weight, bias } = op
                && *x == input
            {
                values.push(Value(index));
                weights.push(weight.clone());
                biases.push(bias);
            }
        }
        let stack = match (&self.table, &weights[..]) {
            (Some((name, table)), [only]) if *name == only.name => table.clone(),
            _ => self.stack(&[weights])?,
        };
        let x = self.read(input, Buffer::Normed).or_else(|_| self.read(input, Buffer::Inner))?;
        let (logits, factor) = self.unscaled(self.program.output());
        let factor = if x.rows == Rows::Picks { factor } else { 1.0 };
        let mut all = vec![0.0; stack.width()];
        for (bias, &start) in biases.into_iter().zip(&stack.starts) {
            let values = bias.iter().flat_map(|bias| bias.row(0));
            all[start..].iter_mut().zip(values).for_each(|(to, bias)| *to = bias * factor);
        }
        let bias = self.plan.constant(Content::Floats(all));
        if x.rows == Rows::Picks {
            ensure!(values == [logits], self.misplaced(values[0]));
            return self.sample(x, &stack, bias, factor);
        }

        let (name, buffer) = match (x.buffer, &self.program[input], values.len()) {
            (Buffer::Inner, Op::Attention { .. }, 1) => ("out", Buffer::Branch),
            (Buffer::Inner, _, 1) => ("down", Buffer::Branch),
            (_, _, 1) => ("router", Buffer::Wide),
            (_, _, 2) => ("gate and up", Buffer::Wide),
            _ => ("qkv", Buffer::Wide),
        };
        let out = self.product(name, x, &stack, bias, buffer, x.rows);
        values.into_iter().zip(stack.starts).for_each(|(value, column)| self.hold(value, Held { column, ..out }));
        Ok(())
    }

    /// The results of a token's experts stay apart until a norm adds them.
    pub fn experts(&mut self, value: Value, x: Value, route: Value, experts: &[Expert]) -> Result<()> {
        let (x, top_k, count) = (self.read(x, Buffer::Normed)?, self.program.width(route) / 2, experts.len());
        self.read(route, Buffer::Routes)?;
        ensure!(count > 1, self.misplaced(value));
        for shape in SHAPES.into_iter().filter(|shape| shape.rows > 1) {
            self.plan.reserve::<u32>(Buffer::Order, self.options.batching.step_tokens * top_k + count * shape.rows);
            self.plan.forward.push(Launch {
                name: "group",
                kernel: GROUP,
                constants: vec![("EXPERTS", count)],
                args: args![top_k, rows: shape.rows],
                buffers: vec![Buffer::Routes, Buffer::Order],
                grid: Grid::AnyGroups(groups(shape, Rows::Choices(top_k), count)),
            });
        }
        let both = self.stack(&Vec::from_iter(experts.iter().map(|it| vec![it.gate.clone(), it.up.clone()])))?;
        let down = self.stack(&Vec::from_iter(experts.iter().map(|it| vec![it.down.clone()])))?;
        let zeros = self.plan.constant(Content::Floats(vec![0.0; both.width().max(down.width())]));
        let wide = self.product("gate and up", x, &both, zeros, Buffer::Wide, Rows::Choices(top_k));
        let inner = self.swiglu(wide, both.starts[1], experts[0].gate.rows);
        let out = self.product("down", inner, &down, zeros, Buffer::Branch, inner.rows);
        self.hold(value, out);
        Ok(())
    }

    fn product(&mut self, name: &'static str, x: Held, stack: &Stack, bias: Buffer, to: Buffer, rows: Rows) -> Held {
        let (out, rows) = (self.write(to, rows, stack.width()), 0..self.options.batching.step_tokens);
        self.plan.forward.extend(Product { name, x, rows, stack, bias, factor: 1.0, out }.launches());
        out
    }
}
