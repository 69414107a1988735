//! Finds when each token of a window was spoken, with one more pass of the decoder's layers over the finished text.
//!
//! That takes a second copy of those layers, so they are loaded only once somebody asks for word times.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::{Mutex, Semaphore};
use tokmill_engine::{Error, TokenId};
use tokmill_media::{AlignmentHead, align};
use tokmill_models::parts::WhisperAlignment;
use tokmill_program::{Extent, Grid, Program, Weight};
use tokmill_runtime::{Embedding, Platform, Tensor};

use super::decoder::Attempt;
use super::timestamps::FRAMES_PER_TIMESTAMP;
use crate::execution::{SinglePass, Stage};
use crate::memory_plan::{Allocation, Loader, Planner};
use crate::threads::off_thread;

/// The windows whose queries and keys the host works on at once. Each takes a core, and up to some hundreds of MB.
const OPEN_WINDOWS: usize = 4;

pub struct Aligner {
    stage: Stage<SinglePass>,
    weights: Arc<Mutex<Weights>>,
    layout: Arc<Layout>,
    median_filter_width: usize,
    open_windows: Arc<Semaphore>,
}

struct Weights {
    model: WhisperAlignment,
    loader: Loader,
    /// `None` until the stage has loaded.
    embedding: Option<Weight>,
}

/// Of the stage's result. [`WhisperAlignment`] describes it.
struct Layout {
    width: usize,
    source_len: usize,
    head_counts: Vec<usize>,
    head_dim: usize,
}

impl Aligner {
    pub fn plan(
        model: WhisperAlignment,
        program: Program,
        source_len: usize,
        platform: &'static dyn Platform,
        planner: &mut Planner<'static>,
    ) -> Result<impl FnOnce(&Allocation) -> Result<Self> + use<>> {
        let WhisperAlignment { head_dim, median_filter_width, max_tokens, .. } = model;
        let width = program.width(program.output());
        let layout = Layout { width, source_len, head_counts: model.head_counts(), head_dim };
        let capacity = Extent::new(&program, [vec![Grid::line(max_tokens), Grid::line(source_len)]]);
        let stage = planner.encoder("word aligner", platform, program, capacity)?;
        Ok(move |allocation: &Allocation| {
            let (stage, loader) = stage.defer(allocation)?;
            let weights = Mutex::new(Weights { model, loader, embedding: None }).into();
            let open_windows = Semaphore::new(OPEN_WINDOWS).into();
            Ok(Self { stage, weights, layout: layout.into(), median_filter_width, open_windows })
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
        // The lock goes with the load, which a client that hangs up does not stop.
        let mut weights = self.weights.clone().lock_owned().await;
        let embedding = off_thread(move || weights.load_once()).await?;
        let embedded = tokens.iter().flat_map(|&token| embedding.row(token as usize)).collect();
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

impl Weights {
    /// Returns the table of embeddings.
    fn load_once(&mut self) -> Result<Weight, Error> {
        if let Some(embedding) = &self.embedding {
            return Ok(embedding.clone());
        }
        let (program, embedding) = self.model.load().map_err(|error| {
            tracing::error!("cannot load the word aligner: {error:#}");
            let message = "words cannot be timed until the server is restarted, since the model's files have changed";
            Error::invalid("timestamp_granularities", message)
        })?;
        self.loader.load(&program)?;
        Ok(self.embedding.insert(embedding).clone())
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
