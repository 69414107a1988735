//! Request rows in host memory, for platforms that compute there.

use std::ops::Index;

use crate::{Mask, PAGE_TOKENS, PageId, Pick, Row, Sampling, Span, Step, TokenId, sampler};

#[derive(Clone, Debug, Default)]
pub struct RowState {
    pub tokens: Vec<TokenId>,
    pub prompt_len: usize,
    pub pages: Vec<PageId>,
    pub sampling: Sampling,
}

impl RowState {
    /// The page that holds a position, and the position's place in it.
    pub fn slot(&self, position: usize) -> (PageId, usize) {
        (self.pages[position / PAGE_TOKENS], position % PAGE_TOKENS)
    }

    /// How many pages a position reads in a sparse layer, unless it reads them all.
    pub fn kept(&self, position: usize) -> Option<usize> {
        self.sampling.sparse.as_ref()?.kept(self.prompt_len, position)
    }
}

#[derive(Debug)]
pub struct Rows(Vec<RowState>);

impl Rows {
    pub fn new(count: usize) -> Self {
        Self(vec![RowState::default(); count])
    }

    /// Applies a step's admissions and new pages, and returns its spans.
    pub fn begin(&mut self, step: Step) -> Vec<Span> {
        for new in step.admissions {
            self.0[new.row.0 as usize] =
                RowState { tokens: new.tokens, prompt_len: new.prompt_len, pages: Vec::new(), sampling: new.sampling };
        }
        for span in &step.spans {
            let row = &mut self.0[span.row.0 as usize];
            row.pages.extend(&span.new_pages);
            assert!(span.end() <= row.tokens.len().min(row.pages.len() * PAGE_TOKENS), "{span:?} outruns its row");
        }
        step.spans
    }

    /// The row of each pick of a step, and the position of the token that it picks.
    pub fn picks(spans: &[Span]) -> impl Iterator<Item = (Row, usize)> {
        spans.iter().flat_map(|span| (span.end() - span.picks..span.end()).map(|position| (span.row, position + 1)))
    }

    /// Scores or draws the token at `position`, given the logits of the position before it.
    pub fn pick(&self, row: Row, position: usize, logits: &[f32], masks: &[Mask]) -> Pick {
        let allowed = masks.iter().find(|mask| mask.row == row).map(|mask| mask.allowed.as_slice());
        sampler::pick(logits, &self[row], position, allowed)
    }

    /// Appends a step's drawn tokens to their rows.
    pub fn finish(&mut self, spans: &[Span], picks: &[Pick]) {
        for ((row, position), pick) in Self::picks(spans).zip(picks) {
            let tokens = &mut self.0[row.0 as usize].tokens;
            if position == tokens.len() {
                tokens.push(pick.token);
            }
        }
    }
}

impl Index<Row> for Rows {
    type Output = RowState;

    fn index(&self, row: Row) -> &RowState {
        &self.0[row.0 as usize]
    }
}
