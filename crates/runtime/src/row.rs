//! What a running request owns, and the checks on what a step gives it.

use std::ops::Index;

use anyhow::{Result, ensure};
use tokmill_program::{PAGE_TOKENS, TokenId};

use crate::{
    AdapterSlot, Admission, Coordinates, Embedding, MAX_BIASES, MAX_TOP_LOGPROBS, Options, PageId, RowRecurrence,
    Sampling, Span,
};

/// A row's page table for each cache group. They are equally long.
#[derive(Clone, Debug, Default)]
pub struct PageTables(Vec<Vec<PageId>>);

impl PageTables {
    pub fn new(groups: usize) -> Self {
        Self(vec![Vec::new(); groups])
    }

    pub fn groups(&self) -> usize {
        self.0.len()
    }

    /// The length of each table.
    pub fn places(&self) -> usize {
        self.0.first().map_or(0, Vec::len)
    }

    /// Appends a span's [`Span::new_pages`].
    pub fn extend(&mut self, new_pages: &[PageId]) {
        let groups = self.groups();
        for (index, &page) in new_pages.iter().enumerate() {
            self.0[index % groups].push(page);
        }
    }

    /// The same for a device whose kernels trust the tables: it refuses a span that would reach outside its memory.
    /// Returns the first place that is new.
    pub fn map(&mut self, span: &Span, options: &Options, pool_pages: usize) -> Result<usize> {
        let first_new = self.places();
        ensure!(self.groups() > 0, "the row of {span:?} has no request");
        ensure!(span.new_pages.len().is_multiple_of(self.groups()), "{span:?} lacks a group's page");
        ensure!(span.new_pages.iter().all(|page| (page.0 as usize) < pool_pages), "{span:?} leaves the pool");
        self.extend(&span.new_pages);
        let legal_places = span.end().div_ceil(PAGE_TOKENS)..=options.context.div_ceil(PAGE_TOKENS);
        let fits = span.end() + span.picks.min(1) <= options.context && span.picks <= span.len;
        ensure!(legal_places.contains(&self.places()) && fits, "{span:?} outruns its pages or the context");
        Ok(first_new)
    }

    /// The page that holds a position in a group, and the position's place in that page.
    pub fn slot(&self, group: usize, position: usize) -> (PageId, usize) {
        (self.0[group][position / PAGE_TOKENS], position % PAGE_TOKENS)
    }
}

impl Index<usize> for PageTables {
    type Output = [PageId];

    fn index(&self, group: usize) -> &[PageId] {
        &self.0[group]
    }
}

impl Admission {
    /// Refuses one that would not fit a device's tables.
    pub fn check(&self, options: &Options) -> Result<()> {
        let row = self.row.0 as usize;
        let Sampling { bias, suppress, logprobs, .. } = &self.sampling;
        ensure!(row < options.batching.rows, "there is no row {row}");
        ensure!((1..=options.context).contains(&self.tokens.len()), "row {row} is empty, or longer than the context");
        ensure!(bias.len().max(suppress.len()) <= MAX_BIASES, "row {row} has too many biases");
        ensure!(logprobs.unwrap_or(0) <= MAX_TOP_LOGPROBS, "row {row} asks for too many alternatives");
        let slots = options.adapters.map_or(0, |limits| limits.slots);
        ensure!(self.adapter.is_none_or(|slot| (slot.0 as usize) < slots), "row {row} names no slot for adapters");
        Ok(())
    }

    /// The first position at which the tokens of [`Sampling::suppress`] may be drawn.
    pub fn suppress_until(&self, options: &Options) -> usize {
        self.prompt_len.saturating_add(self.sampling.min_tokens).min(options.context)
    }
}

/// A row in host memory.
#[derive(Clone, Debug, Default)]
pub struct RowState {
    pub tokens: Vec<TokenId>,
    /// How many of the last tokens are drafts.
    pub drafts: usize,
    pub prompt_len: usize,
    pub tables: PageTables,
    pub sampling: Sampling,
    pub embeddings: Vec<Embedding>,
    pub coordinates: Coordinates,
    pub recurrence: RowRecurrence,
    pub adapter: Option<AdapterSlot>,
}

impl RowState {
    pub fn known(&self) -> usize {
        self.tokens.len() - self.drafts
    }

    /// The vector that stands in for a position's token.
    pub fn embedding(&self, position: usize) -> Option<&[f32]> {
        self.embedding_part(0, position)
    }

    /// The same, or one of the further vectors that come with it.
    pub fn embedding_part(&self, part: usize, position: usize) -> Option<&[f32]> {
        let embedding = self.embeddings.iter().find(|embedding| embedding.positions.contains(&position))?;
        Some(embedding.part(part, position..position + 1))
    }

    /// Where the keys end that a position sees with [`bidirectional_embeddings`](tokmill_program::Attention::bidirectional_embeddings).
    pub fn bidirectional_end(&self, position: usize) -> usize {
        let own = self.embeddings.iter().find(|embedding| embedding.positions.contains(&position));
        own.map_or(position + 1, |embedding| embedding.positions.end)
    }

    /// The page that holds a position in the first cache group, and the position's place in that page.
    pub fn slot(&self, position: usize) -> (PageId, usize) {
        self.tables.slot(0, position)
    }

    /// How many pages a position reads in a sparse layer, unless it reads them all.
    pub fn kept(&self, position: usize) -> Option<usize> {
        self.sampling.sparse.as_ref()?.kept(self.prompt_len, position)
    }
}
