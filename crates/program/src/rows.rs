//! Request rows in host memory, for platforms that compute there.

use std::ops::Index;

use crate::{Admission, Embedding, Mask, PAGE_TOKENS, PageId, Pick, Row, Sampling, Span, Step, TokenId, sampler};

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RowState {
    pub tokens: Vec<TokenId>,
    /// How many of the last tokens are drafts.
    pub drafts: usize,
    pub prompt_len: usize,
    pub pages: Vec<PageId>,
    pub sampling: Sampling,
    #[doc(hidden)]
    pub embeddings: Vec<Embedding>,
}

impl RowState {
    pub fn known(&self) -> usize {
        self.tokens.len() - self.drafts
    }

    /// The vector that stands in for a position's token.
    #[doc(hidden)]
    pub fn embedding(&self, position: usize) -> Option<&[f32]> {
        let embedding = self.embeddings.iter().find(|embedding| embedding.positions.contains(&position))?;
        Some(embedding.at(position..position + 1))
    }

    /// The page that holds a position, and the position's place in it.
    pub fn slot(&self, position: usize) -> (PageId, usize) {
        (self.pages[position / PAGE_TOKENS], position % PAGE_TOKENS)
    }

    /// How many pages a position reads in a sparse layer, unless it reads them all.
    #[doc(hidden)]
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

    /// Applies a step's admissions and new pages, and returns its spans at their true positions.
    pub(crate) fn begin(&mut self, mut step: Step) -> Vec<Span> {
        for Admission { row, tokens, prompt_len, sampling, embeddings } in step.admissions {
            self.0[row.0 as usize] = RowState { tokens, prompt_len, sampling, embeddings, ..RowState::default() };
        }
        for span in &mut step.spans {
            let row = &mut self.0[span.row.0 as usize];
            row.pages.extend(&span.new_pages);
            span.start = span.start.min(row.tokens.len() - 1);
            let room = (row.tokens.len() + span.drafts()).min(row.pages.len() * PAGE_TOKENS);
            assert!(span.end() <= room, "{span:?} outruns its row");
        }
        step.spans
    }

    pub(crate) fn push_draft(&mut self, row: Row, token: TokenId) {
        let row = &mut self.0[row.0 as usize];
        row.tokens.push(token);
        row.drafts += 1;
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
        let row = &mut self.0[span.row.0 as usize];
        let given = row.known().saturating_sub(span.end() + 1 - span.picks);
        row.tokens.truncate(row.known());
        row.drafts = 0;
        row.tokens.extend(picks.iter().skip(given).map(|pick| pick.token));
    }
}

impl Index<Row> for Rows {
    type Output = RowState;

    fn index(&self, row: Row) -> &RowState {
        &self.0[row.0 as usize]
    }
}
