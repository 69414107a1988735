//! What one recurrent op sees of one span: the tokens to replay, the new ones, and where states come from and go.

use std::ops::Range;

use tokmill_runtime::{PageId, Replay, Rows, Span};

use crate::layout::matrix::Matrix;
use crate::layout::state::{OpState, StateMemory};
use crate::ops::workers::Workers;

pub struct Sequence<'a> {
    pub replay: Replay<'a>,
    pub span: &'a Span,
    /// The row of the pass that has the span's first token.
    pub first_row: usize,
    pub memory: &'a StateMemory<'a>,
    pub state: OpState,
    working_pages: &'a [PageId],
    inputs: &'a [Matrix<'a>],
}

impl<'a> Sequence<'a> {
    /// One for each span.
    pub fn all(
        rows: &'a Rows,
        spans: &'a [Span],
        inputs: &'a [Matrix],
        memory: &'a StateMemory,
        state: OpState,
    ) -> Vec<Self> {
        let mut sequences = Vec::new();
        let mut first_row = 0;
        for span in spans {
            let recurrence = &rows[span.row].recurrence;
            let replay = recurrence.replay(span);
            sequences.push(Self { replay, span, first_row, memory, state, working_pages: &recurrence.pages, inputs });
            first_row += span.len;
        }
        sequences
    }

    /// Some channels of one of the op's inputs, at any position from `replay.first` to the span's end.
    pub fn read_input(&self, input: usize, position: usize, channels: Range<usize>, to: &mut [f32]) {
        match position.checked_sub(self.span.start) {
            Some(token) => to.copy_from_slice(&self.inputs[input].row(self.first_row + token)[channels]),
            // SAFETY: rings are written only by `keep_inputs`, which is a job of its own.
            None => unsafe { self.memory.read(self.working_pages, self.kept_at(input, position) + channels.start, to) },
        }
    }

    fn kept_at(&self, input: usize, position: usize) -> usize {
        self.state.kept_at(position) + self.inputs[..input].iter().map(|earlier| earlier.width).sum::<usize>()
    }
}

/// After the op: keeps the inputs that each row's next span will replay.
pub fn keep_inputs(workers: &mut Workers, sequences: &[Sequence]) {
    workers.threads.run(sequences.len(), &|index| {
        let sequence @ Sequence { span, .. } = &sequences[index];
        assert!(span.end() - span.state_position() <= sequence.state.ring_tokens(), "{span:?} has too many drafts");
        for position in span.state_position().max(span.start)..span.end() {
            for (input, matrix) in sequence.inputs.iter().enumerate() {
                let row = matrix.row(sequence.first_row + position - span.start);
                // SAFETY: a row has one span, and its working pages are its own.
                unsafe { sequence.memory.write(sequence.working_pages, sequence.kept_at(input, position), row) };
            }
        }
    });
}
