//! Request rows in host memory, for platforms that compute there.

use std::ops::Index;

use tokmill_program::{PAGE_TOKENS, TokenId};

use crate::{Admission, Coordinates, Mask, PageTables, Pick, Row, RowRecurrence, RowState, Span, Step, sampler};

#[derive(Debug)]
pub struct Rows(Vec<RowState>);

impl Rows {
    pub fn new(count: usize) -> Self {
        Self(vec![RowState::default(); count])
    }

    /// Applies a step's admissions and new pages, and returns its spans at their true positions.
    pub(crate) fn begin(&mut self, mut step: Step, groups: usize) -> Vec<Span> {
        for Admission { row, tokens, prompt_len, sampling, embeddings, state, restore, adapter } in step.admissions {
            let tables = PageTables::new(groups);
            let recurrence = RowRecurrence::new(state, restore);
            let coordinates = Coordinates::new(&embeddings);
            self.0[row.0 as usize] = RowState {
                tokens,
                drafts: 0,
                prompt_len,
                tables,
                sampling,
                embeddings,
                coordinates,
                recurrence,
                adapter,
            };
        }
        for span in &mut step.spans {
            let row = &mut self.0[span.row.0 as usize];
            row.tables.extend(&span.new_pages);
            span.start = span.start.min(row.tokens.len() - 1);
            let capacity = (row.tokens.len() + span.drafts()).min(row.tables.places() * PAGE_TOKENS);
            assert!(span.end() <= capacity, "{span:?} outruns its row");
        }
        step.spans
    }

    pub(crate) fn push_draft(&mut self, row: Row, token: TokenId) {
        let row = &mut self.0[row.0 as usize];
        row.tokens.push(token);
        row.drafts += 1;
    }

    pub(crate) fn drop_drafts(&mut self, row: Row) {
        let row = &mut self.0[row.0 as usize];
        row.tokens.truncate(row.known());
        row.drafts = 0;
    }

    /// Exchanges a row's token at a position with its last.
    pub(crate) fn swap_with_last(&mut self, row: Row, position: usize) {
        let tokens = &mut self.0[row.0 as usize].tokens;
        let last = tokens.len() - 1;
        tokens.swap(position, last);
    }

    /// The row and the position of each token of some spans.
    pub(crate) fn places(spans: &[Span]) -> impl Iterator<Item = (Row, usize)> {
        spans.iter().flat_map(|span| (span.start..span.end()).map(|position| (span.row, position)))
    }

    /// The row of each pick of a step, and the position of the token that it picks.
    pub fn picks(spans: &[Span]) -> impl Iterator<Item = (Row, usize)> {
        spans.iter().flat_map(|span| (span.end() - span.picks..span.end()).map(|position| (span.row, position + 1)))
    }

    /// Scores or draws the token at `position`, given the logits of the position before it.
    pub fn pick(&self, row: Row, position: usize, logits: &[f32], masks: &[Mask]) -> Pick {
        let (masks, state) = (masks.iter().find(|mask| mask.row == row), &self[row]);
        let allowed = masks.and_then(|masks| masks.allowed.get(position.checked_sub(state.known())?));
        sampler::pick(logits, state, position, allowed.map(Vec::as_slice))
    }

    /// Replaces a row's drafts with the tokens that its span drew.
    pub(crate) fn finish(&mut self, span: &Span, picks: &[Pick]) {
        self.drop_drafts(span.row);
        let row = &mut self.0[span.row.0 as usize];
        let given = row.known().saturating_sub(span.end() + 1 - span.picks);
        row.recurrence.finish(span);
        row.tokens.extend(picks.iter().skip(given).map(|pick| pick.token));
    }
}

impl Index<Row> for Rows {
    type Output = RowState;

    fn index(&self, row: Row) -> &RowState {
        &self.0[row.0 as usize]
    }
}
