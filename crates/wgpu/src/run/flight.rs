//! The host's side of a step in flight: its spans and masks on the way in, and its picks on the way out.

use anyhow::{Context, Result, ensure};
use tokmill_program::TokenId;
use tokmill_runtime::{Draft, Logprobs, Mask, Pick, Span, StepOutput};

use super::pass::Sizes;
use crate::kernels::abi::{NONE, Picked, RowSpan, Size};
use crate::plan::{Pairing, Plan, Queries};

#[derive(Default)]
pub struct Flight {
    pub sizes: Sizes,
    /// The part of each of the step's spans that is text, which may be empty.
    pub spans: Vec<RowSpan>,
    drafts: Vec<Option<Draft>>,
}

impl Flight {
    pub fn new(spans: &[Span], text_start: usize) -> Self {
        let mut size = Size { spans: spans.len() as u32, text_start: text_start as u32, ..Size::default() };
        let place = |span: &Span| {
            let start = span.start.max(text_start);
            let len = span.end().saturating_sub(start);
            let [start, len, picks] = [start, len, span.picks.min(len)].map(|count| count as u32);
            let Size { tokens: first_token, picks: first_pick, .. } = size;
            size.tokens += len;
            size.picks += picks;
            let guesses = span.draft.map_or(0, |draft| draft.tokens.max(1) as u32).min(picks);
            RowSpan { row: span.row.0, start, len, picks, first_token, first_pick, guesses, masks: 0, first_mask: 0 }
        };
        let placed = spans.iter().map(place).collect();
        Self { sizes: Sizes::new(size), spans: placed, drafts: spans.iter().map(|span| span.draft).collect() }
    }

    pub fn picks(&self) -> usize {
        self.sizes.whole.picks as usize
    }

    /// Causal attention is over a row's text, and any other over its source.
    pub fn queries(&self, pairing: Pairing, plan: &Plan) -> Vec<Queries> {
        let source_len = plan.source.map_or(0, |source| source.len as u32);
        let of_span = |&RowSpan { row, start, len, .. }: &RowSpan| {
            let keys = if pairing.causal { start + len - plan.text_start as u32 } else { source_len };
            Queries { row, len, keys }
        };
        self.spans.iter().map(of_span).collect()
    }

    /// Gives the spans their masks, and returns those end to end, each of `words` words.
    pub fn add_masks(&mut self, masks: Vec<Mask>, words: usize) -> Result<Vec<u32>> {
        let mut all = Vec::new();
        for Mask { row, allowed, .. } in masks {
            let span = self.spans.iter_mut().find(|span| span.row == row.0).context("a mask's row has no span")?;
            ensure!(span.masks == 0, "{row:?} has two masks");
            span.first_mask = (all.len() / words) as u32;
            span.masks = span.picks.min(allowed.len() as u32);
            for mut allowed in allowed.into_iter().take(span.masks as usize) {
                allowed.resize(words, 0);
                all.extend(allowed);
            }
        }
        Ok(all)
    }

    pub fn drafts(&self, guesses: &[u32]) -> Vec<Vec<TokenId>> {
        let drafts =
            |span: &RowSpan| guessed(span, guesses).into_iter().take(span.len.saturating_sub(1) as usize).collect();
        self.spans.iter().map(drafts).collect()
    }

    pub fn output(&self, picked: &[Picked], guesses: &[u32]) -> StepOutput {
        let mut output = StepOutput::default();
        for (span, draft) in self.spans.iter().zip(&self.drafts) {
            let picks = picked[span.first_pick as usize..][..span.picks as usize].iter().map(pick).collect();
            let masks = (span.masks > 0).then_some(span.masks as usize);
            output.add_span(picks, *draft, &guessed(span, guesses), masks);
        }
        output
    }
}

fn guessed(span: &RowSpan, guesses: &[u32]) -> Vec<TokenId> {
    let own = &guesses[span.first_pick as usize..][..span.guesses as usize];
    own.iter().copied().take_while(|&guess| guess != NONE).collect()
}

fn pick(picked: &Picked) -> Pick {
    let top = || picked.top.iter().take(picked.top_count as usize).map(|entry| (entry.index, entry.score)).collect();
    let logprobs = (picked.rank > 0).then(|| Logprobs {
        logprob: picked.logprob,
        rank: picked.rank,
        top: top(),
        ..Logprobs::default()
    });
    Pick { token: picked.token, logprobs, corrupted: picked.is_corrupted > 0, ..Pick::default() }
}
