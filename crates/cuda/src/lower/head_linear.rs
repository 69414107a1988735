//! Lowers `HeadLinear` to one matmul, in which each head's channels meet planes of the input of their own.

use tokmill_program::{Value, Weight};

use super::buffer::{BufferId, Form};
use super::builder::Builder;
use super::chain::{Chain, Cut};
use super::parts::{Linear, PLANE_CHANNELS, stacked};
use super::steps::{MatmulInput, MatmulOutput, Step};

impl Builder<'_> {
    /// Heads that are not whole planes are padded by a row-wise kernel before it, and closed up by one after it.
    pub fn head_linear(&mut self, value: Value, x: Value, matrices: &[Weight]) {
        let (heads, rows) = (matrices.len(), self.rows_of(value));
        let Weight { rows: outputs, cols: inputs, .. } = matrices[0];
        let [padded_outputs, padded_inputs] = [outputs, inputs].map(|width| width.next_multiple_of(PLANE_CHANNELS));
        let mut planes = self.in_form(x, Form::Planes);
        if padded_inputs > inputs {
            let padded = self.buffer(Form::Planes, rows, heads * padded_inputs);
            let cut = Cut { head: padded_inputs, at: 0, from_head: inputs, channels: 0..inputs };
            self.copy_heads(value, planes, padded, cut);
            planes = padded;
        }
        let matrix = self.placer.heads(stacked(matrices.iter().map(Linear::unbiased)));
        let result = self.result(value, Form::Planes);
        let to = if padded_outputs > outputs { self.buffer(Form::Planes, rows, matrix.channels()) } else { result };
        let matmul = self.matmul("heads", MatmulInput { planes, norm: None }, matrix, MatmulOutput::planes(to));
        self.push(value, Step::Matmul(matmul));
        if to != result {
            let cut = Cut { head: outputs, at: 0, from_head: padded_outputs, channels: 0..outputs };
            self.copy_heads(value, to, result, cut);
        }
    }

    fn copy_heads(&mut self, value: Value, from: BufferId, to: BufferId, cut: Cut) {
        let mut chain = Chain::new(self.program.origin(value), self.buffers[to.0].width, None);
        let variable = chain.load_slice((from, Form::Planes), cut);
        chain.define(value, variable);
        chain.store(value, to, Form::Planes);
        self.push(value, Step::Rowwise(chain));
    }
}
