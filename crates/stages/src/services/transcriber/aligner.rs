//! Finds when each token of a window was spoken, with one more pass of the decoder's layers over the finished text.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::Semaphore;
use tokmill_engine::{Error, TokenId};
use tokmill_media::{AlignmentHead, align};
use tokmill_models::parts::WhisperAlignment;
use tokmill_program::{Extent, Grid, Weight};
use tokmill_runtime::{Embedding, Platform, Tensor};

use super::decoder::Attempt;
use super::timestamps::FRAMES_PER_TIMESTAMP;
use crate::execution::{SinglePass, Stage};
use crate::memory_plan::{Allocation, Planner};
use crate::threads::off_thread;

/// The windows whose queries and keys the host works on at once. Each takes a core, and up to some hundreds of MB.
const OPEN_WINDOWS: usize = 4;

pub struct Aligner {
    stage: Stage<SinglePass>,
    embedding: Weight,
    layout: Arc<Layout>,
    median_filter_width: usize,
    open_windows: Arc<Semaphore>,
}

/// Of the stage's result. [`WhisperAlignment`] describes it.
struct Layout {
    width: usize,
    source_len: usize,
    head_counts: Vec<usize>,
    head_dim: usize,
}

impl Aligner {
    pub fn plan<'a>(
        model: WhisperAlignment,
        source_len: usize,
        platform: &'a dyn Platform,
        planner: &mut Planner<'a>,
    ) -> Result<impl FnOnce(&Allocation) -> Result<Self> + use<'a>> {
        let WhisperAlignment { program, embedding, head_counts, head_dim, median_filter_width, max_tokens } = model;
        let layout = Layout { width: program.width(program.output()), source_len, head_counts, head_dim };
        let capacity = Extent::new(&program, [vec![Grid::line(max_tokens), Grid::line(source_len)]]);
        let stage = planner.encoder("word aligner", platform, program, capacity)?;
        Ok(move |allocation: &Allocation| {
            let stage = stage.start(allocation)?;
            let open_windows = Semaphore::new(OPEN_WINDOWS).into();
            Ok(Self { stage, embedding, layout: layout.into(), median_filter_width, open_windows })
        })
    }

    /// The frame at which each of the attempt's tokens ends, in a window whose sound has so many `frames`.
    ///
    /// The position that reads a token attends to the sound of the next one, and so marks this one's end.
    pub async fn token_ends(&self, source: &Embedding, attempt: &Attempt, frames: usize) -> Result<Vec<usize>, Error> {
        // As in transformers, a token that was drawn last is never read, and ends with the one before it.
        let read = &attempt.tokens[..attempt.tokens.len().saturating_sub(usize::from(attempt.was_cut_off))];
        let tokens: Vec<TokenId> = [&attempt.prompt, read].concat();
        let permit = self.open_windows.clone().acquire_owned().await;
        let embedded = tokens.iter().flat_map(|&token| self.embedding.row(token as usize)).collect();
        let inputs = vec![
            Tensor::new(Grid::line(tokens.len()), embedded),
            Tensor { grid: Grid::line(self.layout.source_len), values: source.values.clone() },
        ];
        let result = self.stage.encode(inputs).await?;

        let layout = self.layout.clone();
        let drawn = attempt.prompt.len()..tokens.len();
        let len = (frames / FRAMES_PER_TIMESTAMP).max(1);
        let filter_width = self.median_filter_width;
        let positions = off_thread(move || {
            let _permit = permit;
            align(&layout.heads(&result, drawn), len, filter_width)
        });
        let mut ends: Vec<usize> = positions.await.iter().map(|position| position * FRAMES_PER_TIMESTAMP).collect();
        ends.resize(attempt.tokens.len(), ends.last().copied().unwrap_or(0));
        Ok(ends)
    }
}

impl Layout {
    /// With the queries of these `tokens`, which are the last that the stage read.
    fn heads<'a>(&self, result: &'a [f32], tokens: Range<usize>) -> Vec<AlignmentHead<'a>> {
        let mut heads = Vec::new();
        let layers = result.chunks((tokens.end + self.source_len) * self.width);
        for (layer, &count) in layers.zip(&self.head_counts) {
            for head in 0..count {
                let rows = || layer.chunks(self.width).map(|row| &row[head * self.head_dim..][..self.head_dim]);
                let queries = rows().take(tokens.end).skip(tokens.start).collect();
                heads.push(AlignmentHead { queries, keys: rows().skip(tokens.end).collect() });
            }
        }
        heads
    }
}
