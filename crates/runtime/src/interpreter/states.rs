//! The interpreter's recurrent states.

use std::collections::HashMap;

use tokmill_program::interpreter::{Matrix, advance};
use tokmill_program::{Op, Program, Value};

use crate::{PageId, Row, Rows, Span, StatePages};

/// Any count would do. With several, and one to spare, a caller that mixes them up gets other results.
const PAGES: StatePages = StatePages { snapshot: 2, working: 3 };

pub fn state_pages(program: &Program) -> StatePages {
    if program.is_recurrent() { PAGES } else { StatePages::default() }
}

#[derive(Default)]
pub struct States {
    /// Each op's state is cut into a piece for each page of a snapshot.
    pieces: HashMap<(Value, PageId), Vec<f32>>,
    /// For each op and row, the inputs of each token from the row's state on.
    kept: HashMap<(Value, Row), Vec<Matrix>>,
}

impl States {
    /// A page's piece of an op's state.
    pub fn piece(&mut self, op: Value, len: usize, page: PageId) -> &mut [f32] {
        self.pieces.entry((op, page)).or_insert_with(|| vec![f32::NAN; len.div_ceil(PAGES.snapshot)])
    }

    /// The result of the recurrent op `value` for each token of the spans.
    pub fn evaluate(&mut self, value: Value, op: &Op, values: &[Matrix], rows: &Rows, spans: &[Span]) -> Matrix {
        let len = op.state_len().expect("the op is recurrent");
        let mut results = Matrix::new();
        for span in spans {
            let replay = rows[span.row].recurrence.replay(span);
            let mut state = vec![0.0; len];
            let piece_len = len.div_ceil(PAGES.snapshot);
            for (to, &page) in state.chunks_mut(piece_len).zip(replay.from.unwrap_or_default()) {
                to.copy_from_slice(&self.piece(value, len, page)[..to.len()]);
            }
            let mut inputs = self.kept.remove(&(value, span.row)).unwrap_or_default();
            inputs.truncate(span.start - replay.first);
            let of_token = |token: usize| op.inputs().iter().map(|input| values[input.0][token].clone()).collect();
            inputs.extend((results.len()..results.len() + span.len).map(of_token));
            for position in replay.first..=span.end() {
                for (_, pages) in replay.saves.iter().filter(|save| save.0 == position) {
                    for (from, &page) in state.chunks(piece_len).zip(*pages) {
                        self.piece(value, len, page)[..from.len()].copy_from_slice(from);
                    }
                }
                if position < span.end() {
                    let result = advance(op, &mut state, &inputs[position - replay.first]);
                    results.extend((position >= span.start).then_some(result));
                }
            }
            self.kept.insert((value, span.row), inputs.split_off(span.state_position() - replay.first));
        }
        results
    }
}
