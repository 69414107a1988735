//! Computes a program while it is being built, on the inputs that it will be tested with.
//!
//! Each value is computed twice: in f32, and with every op's result rounded to bf16. The first tells the generator how
//! large a value is. The gap between the two is what rounding does to this very program, and sets its tolerance.

use half::bf16;
use tokmill_program::interpreter::{Matrix, advance, encode, row_by_row};
use tokmill_program::{Format, Grid, Kv, Op, Program, Value};

/// One text of a decoder, all of whose tokens are selected, or one item of an encoder. All fields are by value.
#[derive(Default)]
pub struct Probe {
    pub grids: Vec<Grid>,
    pub exact: Vec<Matrix>,
    pub rounded: Vec<Matrix>,
}

impl Probe {
    /// Adds the result of an op that has no inputs.
    pub fn give(&mut self, grid: Grid, rows: Matrix) {
        self.grids.push(grid);
        self.rounded.push(to_bf16(rows.clone()));
        self.exact.push(rows);
    }

    /// Adds the result of the program's last op.
    pub fn compute(&mut self, program: &Program) {
        let op = &program[program.output()];
        let grid = match *op {
            Op::Join { a, b } => Grid::line(self.grids[a.0].rows() + self.grids[b.0].rows()),
            Op::Conv { x, window, .. } => window.over(self.grids[x.0]),
            _ => self.grids[op.inputs()[0].0],
        };
        let exact = evaluate(program, op, &self.grids, &self.exact);
        let rounded = match op {
            Op::Route { .. } => evaluate(program, op, &self.grids, &self.rounded),
            // Beside quantised weights, a platform may round a matmul's input to 8-bit integers.
            Op::Linear { x, weight, bias } if matches!(weight.format, Format::Blocks(_)) => {
                let linear = Op::Linear { x: Value(0), weight: weight.clone(), bias: bias.clone() };
                to_bf16(row_by_row(&linear, &[to_int8(self.rounded[x.0].clone())], |row| row))
            }
            _ => to_bf16(evaluate(program, op, &self.grids, &self.rounded)),
        };
        self.grids.push(grid);
        self.exact.push(exact);
        self.rounded.push(rounded);
    }
}

fn evaluate(program: &Program, op: &Op, grids: &[Grid], values: &[Matrix]) -> Matrix {
    match op {
        Op::Select { x } => values[x.0].clone(),
        Op::Attention { .. } | Op::Join { .. } | Op::GroupNorm { .. } | Op::Conv { .. } => {
            across_rows(program, op, grids, values)
        }
        _ if let Some(len) = op.state_len() => {
            let mut state = vec![0.0; len];
            let inputs = |row: usize| op.inputs().iter().map(|input| values[input.0][row].clone()).collect::<Matrix>();
            (0..values[op.inputs()[0].0].len()).map(|row| advance(op, &mut state, &inputs(row))).collect()
        }
        _ => row_by_row(op, values, |row| row),
    }
}

/// Runs the op as an encoder of its own. A decoder's attention over one whole text is the same as an encoder's.
fn across_rows(program: &Program, op: &Op, grids: &[Grid], values: &[Matrix]) -> Matrix {
    let mut alone = Program::default();
    let mut op = op.clone();
    if let Op::Attention { kv, .. } = &mut op
        && let Kv::Shared { attention } = *kv
        && let Op::Attention { kv: stored, .. } = program[attention]
    {
        *kv = stored;
    }
    let mut given = Vec::new();
    for input in op.inputs_mut() {
        given.push((grids[input.0], values[input.0].concat()));
        *input = alone.push(Op::Input { width: program.width(*input) });
    }
    let result = alone.push(op);
    let given: Vec<_> = given.iter().map(|(grid, values)| (*grid, &values[..])).collect();
    encode(&alone, &given).chunks(alone.width(result)).map(Vec::from).collect()
}

fn to_bf16(mut rows: Matrix) -> Matrix {
    for value in rows.iter_mut().flatten() {
        *value = bf16::from_f32(*value).to_f32();
    }
    rows
}

/// With a scale for every 32 values.
fn to_int8(mut rows: Matrix) -> Matrix {
    for block in rows.iter_mut().flat_map(|row| row.chunks_mut(32)) {
        let step = block.iter().fold(f32::MIN_POSITIVE, |largest, value| largest.max(value.abs())) / 127.0;
        for value in block {
            *value = (*value / step).round() * step;
        }
    }
    rows
}

pub fn rms(values: impl IntoIterator<Item = f32>) -> f32 {
    let mut squares = 0.0;
    let mut count = 0.0;
    for value in values {
        squares += f64::from(value).powi(2);
        count += 1.0;
    }
    (squares / count).sqrt() as f32
}
