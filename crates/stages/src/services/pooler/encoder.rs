//! A pooling model as a stage of one pass. Texts lie end to end in a batch, with no padding.

use anyhow::{Result, ensure};
use tokmill_engine::{Error, Precision};
use tokmill_models::parts::{Network, TokenRows};
use tokmill_program::{Extent, Grid};
use tokmill_runtime::Tensor;

use super::{BatchSize, Pooled, Runner, Sequence, StartRunner};
use crate::execution::{Stage, Work};
use crate::memory_plan::Planner;
use crate::spec::ModelSpec;

/// A larger batch spends less on what each pass costs by itself, and keeps a query waiting longer. On a CPU, it also
/// outgrows the caches.
const CPU_BATCH: BatchSize = BatchSize { sequences: 256, tokens: 1024 };
const GPU_BATCH: BatchSize = BatchSize { sequences: 1024, tokens: 16_384 };
/// Ids and positions go to the device as f32.
const MOST_EXACT: usize = 1 << f32::MANTISSA_DIGITS;

pub struct Encoder {
    pub batch_size: BatchSize,
    stage: Stage<Chunk>,
    rows: TokenRows,
}

struct Chunk {
    items: Vec<Vec<Tensor>>,
    results: Vec<Vec<f32>>,
}

impl Work for Chunk {
    fn items(&self) -> Vec<Vec<Tensor>> {
        self.items.clone()
    }

    fn advance(&mut self, results: Vec<Vec<f32>>) -> bool {
        self.results = results;
        true
    }
}

impl Encoder {
    pub fn plan<'a>(
        name: &'static str,
        spec: &ModelSpec<'a>,
        Network { program, rows, vocab, .. }: Network,
        max_tokens: usize,
        planner: &mut Planner<'a>,
    ) -> Result<StartRunner<'a>> {
        let flags = &spec.engine;
        for (flag, precision) in [("--quantization", flags.weights), ("--kv-cache-dtype", flags.kv)] {
            if precision != Precision::Auto {
                tracing::warn!("{flag} has no effect on a pooling model that is not read at its last token");
            }
        }
        let usual = if spec.platform.uses_host_memory() { CPU_BATCH } else { GPU_BATCH };
        // A text is never split between passes.
        let tokens = flags.max_num_batched_tokens.unwrap_or(usual.tokens).max(max_tokens);
        let sequences = flags.max_num_seqs.unwrap_or(usual.sequences).min(tokens);
        ensure!(sequences > 0, "--max-num-seqs is 0; it must be at least 1");
        ensure!(tokens.max(vocab) <= MOST_EXACT, "a batch and a vocabulary may each have at most {MOST_EXACT} tokens");
        // There may be a vector for each token.
        let share = |item: usize| vec![Grid::line((tokens + item) / sequences); 2];
        let capacity = Extent::new(&program, (0..sequences).map(share));
        let planned = planner.encoder(name, spec.platform, program, capacity)?;
        let batch_size = BatchSize { sequences, tokens };
        Ok(Box::new(move |allocation| {
            Ok(Runner::Encoder(Self { batch_size, stage: planned.start(allocation)?, rows }))
        }))
    }

    pub async fn pool(&self, sequences: &[Sequence], per_token: bool) -> Result<Pooled, Error> {
        let item = |Sequence { ids, types, skipped }: &Sequence| {
            let len = ids.len();
            let ranges = if per_token {
                Tensor::new(Grid::line(len), TokenRows::of_ranges((0..len).map(|token| token..token + 1)))
            } else {
                Tensor::new(Grid::line(1), TokenRows::of_ranges(Some((len - 1).min(*skipped)..len)))
            };
            vec![Tensor::new(Grid::line(len), self.rows.of_tokens(ids, types)), ranges]
        };
        let chunk = Chunk { items: sequences.iter().map(item).collect(), results: Vec::new() };
        Ok(Pooled { vectors: self.stage.run(chunk).await?.results, cached_tokens: 0 })
    }
}
