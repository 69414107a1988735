//! Lowers the rows that the host gives: an encoder's inputs, a decoder's source, and vectors that stand in for tokens.

use tokmill_program::{Op, Value};

use super::builder::{Builder, Held};
use crate::kernels::abi::Place;
use crate::kernels::{STAND_IN, args};
use crate::plan::{Buffer, Grid, Launch, Rows, padded};

impl Builder<'_> {
    /// Makes `buffer` one that the host fills with rows like those of `value`.
    fn given(&mut self, buffer: Buffer, value: Value) -> Held {
        let rows = self.rows_of(value);
        let width = self.program.width(value);
        self.plan.reserve::<f32>(buffer, self.capacity(rows) * padded(width));
        self.plan.inputs.insert(buffer, width);
        Held { buffer, column: 0, stride: padded(width), rows }
    }

    pub fn input(&mut self, value: Value) {
        let number = self.program.ops()[..value.0].iter().filter(|op| matches!(op, Op::Input { .. })).count();
        let held = self.given(Buffer::Input(number), value);
        self.held.insert(value, held);
    }

    pub fn source(&mut self, value: Value) {
        let held = self.given(Buffer::Source, value);
        self.plan.reserve::<Place>(Buffer::SourcePlaces, self.capacity(held.rows));
        self.held.insert(value, held);
    }

    /// Overwrites the result of an embedding, for the tokens that have vectors.
    pub fn stand_in(&mut self, value: Value) {
        let vectors = self.given(Buffer::Vectors(self.program.width(value)), value);
        self.plan.reserve::<u32>(Buffer::HasVector, self.capacity(Rows::Tokens));
        self.launches.push(Launch {
            name: "stand in",
            kernel: STAND_IN,
            constants: Vec::new(),
            args: args![stride: vectors.stride],
            buffers: vec![Buffer::HasVector, vectors.buffer, self.held[&value].buffer],
            grid: Grid::Rows(Rows::Tokens, 1),
        });
    }
}
