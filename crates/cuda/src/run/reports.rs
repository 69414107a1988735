//! Carries back which pages sparse tokens kept, for the rows that ask. Those have no drafts, so their positions are sure.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use tokmill_runtime::Pick;
use tokmill_runtime::sparse::{Kept, KeptByHead};

use super::prefixes::Reader;
use super::rows::HostRow;
use crate::driver::{Gpu, Pinned};

#[derive(Default)]
pub struct Reports {
    memory: Option<Pinned<u32>>,
    /// Each draw that has a report, with its words in the memory and the pages that it kept.
    draws: Vec<(usize, Range<usize>, usize)>,
}

impl Reports {
    /// Gives room to the readers that ask. `heads` counts the KV heads of all sparse layers.
    pub fn place(readers: &mut [Reader], rows: &[HostRow], heads: usize, gpu: &Arc<Gpu>) -> Result<Self> {
        let (mut asking, mut draws, mut end) = (Vec::new(), Vec::new(), 0);
        for Reader { span, .. } in readers.iter_mut().filter(|reader| reader.span.selects > 0) {
            let row = &rows[span.row as usize];
            if !row.sparse.as_ref().is_some_and(|sparse| sparse.report) {
                continue;
            }
            let kept = |offset: u32| row.kept((span.start + offset) as usize);
            let (offsets, first_pick) = (span.len - span.selects..span.len, span.len - span.picks);
            let (words, first) = (heads * (1 + offsets.clone().filter_map(kept).max().unwrap_or(0)), end);
            for offset in offsets {
                if let Some(kept) = kept(offset).filter(|_| offset >= first_pick) {
                    draws.push(((span.first_draw + offset - first_pick) as usize, end..end + heads * (1 + kept), kept));
                }
                end += words;
            }
            span.report_words = words as u32;
            asking.push((span, first));
        }
        if asking.is_empty() {
            return Ok(Self::default());
        }
        let memory = Pinned::new(gpu, end)?;
        asking.into_iter().for_each(|(span, first)| span.report = memory.ptr().at(first));
        Ok(Self { memory: Some(memory), draws })
    }

    /// Adds them to the picks of their step, which has ended.
    pub fn read(&self, picks: &mut [Pick]) {
        let Some(memory) = &self.memory else { return };
        for (draw, words, kept) in &self.draws {
            if let Some(logprobs) = &mut picks[*draw].logprobs {
                let head = |words: &[u32]| KeptByHead { mass: f32::from_bits(words[0]), pages: words[1..].into() };
                logprobs.kept = Some(Kept { heads: memory.read(words.clone()).chunks(1 + kept).map(head).collect() });
            }
        }
    }
}
