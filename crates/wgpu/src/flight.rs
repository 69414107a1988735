//! The host's side of a step in flight: its spans and masks on the way in, and its picks on the way out.

use std::sync::mpsc::{Receiver, sync_channel};

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use tokmill_program::TokenId;
use tokmill_runtime::Draft;
use tokmill_runtime::{Logprobs, Mask, Pick, Span, StepOutput};
use wgpu::{Buffer, BufferAsyncError, BufferUsages, CommandEncoder, MapMode};

use crate::abi::{NONE, Picked, RowSpan, Size};
use crate::gpu::Gpu;

/// Carries a buffer's contents to the host.
pub struct Download {
    buffer: Buffer,
    mapped: Option<Receiver<Result<(), BufferAsyncError>>>,
}

impl Download {
    pub fn new(gpu: &Gpu, bytes: u64) -> Self {
        Self { buffer: gpu.buffer(bytes as usize, BufferUsages::MAP_READ), mapped: None }
    }

    pub fn start(&mut self, encoder: &mut CommandEncoder, from: &Buffer) {
        let (done, mapped) = sync_channel(1);
        encoder.copy_buffer_to_buffer(from, 0, &self.buffer, 0, None);
        encoder.map_buffer_on_submit(&self.buffer, MapMode::Read, .., move |outcome| drop(done.send(outcome)));
        self.mapped = Some(mapped);
    }

    /// The first values, once their submission has been waited for.
    pub fn finish<T: Pod>(&mut self, count: usize) -> Result<Vec<T>> {
        self.mapped.take().context("nothing is on its way")?.recv()?.context("the GPU failed")?;
        let view = self.buffer.get_mapped_range(..)?;
        let values = view.chunks(size_of::<T>()).take(count).map(bytemuck::pod_read_unaligned).collect();
        drop(view);
        self.buffer.unmap();
        Ok(values)
    }
}

#[derive(Default)]
pub struct Flight {
    pub size: Size,
    pub spans: Vec<RowSpan>,
    drafts: Vec<Option<Draft>>,
}

impl Flight {
    /// Its size lacks the fields for attention.
    pub fn new(spans: &[Span]) -> Self {
        let mut size = Size { spans: spans.len() as u32, ..Size::default() };
        let place = |span: &Span| {
            let [start, len, picks] = [span.start, span.len, span.picks].map(|count| count as u32);
            let (first_token, first_pick) = (size.tokens, size.picks);
            (size.tokens, size.picks) = (first_token + len, first_pick + picks);
            let guesses = span.draft.map_or(0, |draft| draft.tokens.max(1) as u32).min(picks);
            RowSpan { row: span.row.0, start, len, picks, first_token, first_pick, guesses, masks: 0, first_mask: 0 }
        };
        let placed = spans.iter().map(place).collect();
        Self { size, spans: placed, drafts: spans.iter().map(|span| span.draft).collect() }
    }

    /// Gives the spans their masks, and returns those end to end, each of `words` words.
    pub fn add_masks(&mut self, masks: Vec<Mask>, words: usize) -> Result<Vec<u32>> {
        let mut all = Vec::new();
        for Mask { row, allowed, .. } in masks {
            let span = self.spans.iter_mut().find(|span| span.row == row.0).context("a mask's row has no span")?;
            ensure!(span.masks == 0, "{row:?} has two masks");
            (span.first_mask, span.masks) = ((all.len() / words) as u32, span.picks.min(allowed.len() as u32));
            for mut allowed in allowed.into_iter().take(span.masks as usize) {
                allowed.resize(words, 0);
                all.extend(allowed);
            }
        }
        Ok(all)
    }

    pub fn drafts(&self, guesses: &[u32]) -> Vec<Vec<TokenId>> {
        let drafts = |span: &RowSpan| guessed(span, guesses).into_iter().take(span.len as usize - 1).collect();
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
