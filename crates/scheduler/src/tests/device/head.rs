//! The simulated draft head. A token's state is a digest of it, and the head notes any key that came from another state.

use anyhow::Result;
use tokmill_program::interpreter::Matrix;
use tokmill_program::{BlockShape, Drafting, Head, HeadPart, Op, Program, Vocabulary};
use tokmill_runtime::drafts::{Drafter, Lookup};
use tokmill_runtime::head::{HeadCompute, HeadPass, Keys};
use tokmill_runtime::{Role, RowState, Span};

use super::{Models, Number, Unpaged, VOCAB, embed, fold, pick, slot};

/// Each value of a state is a byte, which bf16 holds exactly.
const WIDTH: usize = 3;

pub fn drafter(is_block: bool) -> Drafter {
    let mut projection = Program::default();
    let state = projection.push(Op::Input { width: WIDTH });
    let shape = BlockShape { mask: 0, size: 9, predicts_next: false };
    let block = Drafting::Block { shape, context: Program::default(), kv: Vec::new(), bias: None };
    let drafting = if is_block { block } else { Drafting::Chain { state } };
    let head =
        Head { taps: Vec::new(), projection, decoder: Program::default(), drafting, vocabulary: Vocabulary::All };
    Drafter::Head(Box::new(head), Lookup::new(1, 2))
}

/// Of a token whose first layer holds this.
pub fn state(first_layer: Number) -> Vec<f32> {
    first_layer.unwrap_or(0).to_le_bytes()[..WIDTH].iter().map(|&byte| byte.into()).collect()
}

fn key(state: &[f32], token: u32) -> Number {
    state.iter().try_fold(token.into(), |key, &value| fold(Some(key), Some(value as u64)))
}

impl Models {
    /// Whether the keys of a row's sure positions are right. A chain's is of a token and the state before it.
    fn has_true_keys(&self, row: &RowState, is_chain: bool) -> bool {
        let [target, own] = [Role::Target, Role::Draft].map(|role| &self.kv[role as usize][0]);
        (0..row.known() - 1).all(|at| {
            let state = state(embed(row.tokens[at], at, row.sampling.top_k, 0));
            let (place, token) = if is_chain { (at + 1, row.tokens[at + 1]) } else { (at, 0) };
            target[slot(row, 0, at)].is_none() || own[slot(row, 0, place)] == key(&state, token)
        })
    }

    /// The logits of a span's drafts, which mostly foresee the target.
    fn foresee(&self, row: &RowState, span: &Span, is_chain: bool) -> Matrix {
        let mut target = Unpaged::new(&self.shape, row.sampling.top_k);
        let before = if is_chain { &row.tokens[..] } else { &row.tokens[..row.known()] };
        let mut digest = before.iter().fold(None, |_, &token| target.push(token, 0));
        let next = |_| {
            let errs = digest.is_some_and(|digest| digest.is_multiple_of(5));
            let token = pick(digest, None, row.sampling.seed + u64::from(errs), None).token;
            digest = target.push(token, 0);
            (0..VOCAB).map(|id| if id == token.into() { 1e4 } else { 0.0 }).collect()
        };
        (0..span.picks).map(next).collect()
    }
}

impl HeadCompute for Models {
    fn taps(&self) -> Vec<Matrix> {
        vec![self.tapped.clone()]
    }

    fn run(&mut self, HeadPass { part, rows, spans, inputs, keys }: HeadPass) -> Result<Vec<Matrix>> {
        if part == HeadPart::Projection {
            return Ok(inputs.to_vec());
        }
        assert!(spans.iter().map(|span| span.len).sum::<usize>() <= self.batching.step_tokens);
        assert!(spans.iter().map(|span| span.picks).sum::<usize>() <= self.batching.picks);
        let is_chain = keys == Keys::AfterFirst;
        let places = spans.iter().flat_map(|span| (span.start..span.end()).map(|at| (&rows[span.row], at)));
        for (index, (row, at)) in places.enumerate() {
            let token = if is_chain { row.tokens[at] } else { 0 };
            self.kv[Role::Draft as usize][0][slot(row, 0, at)] = inputs.first().and_then(|it| key(&it[index], token));
        }
        let mut logits = Vec::new();
        for span in spans.iter().filter(|span| span.picks > 0) {
            self.draft_misled |= !self.has_true_keys(&rows[span.row], is_chain);
            logits.extend(self.foresee(&rows[span.row], span, is_chain));
        }
        let states = vec![vec![-1.0; WIDTH]; logits.len()];
        Ok(vec![logits, states])
    }
}
