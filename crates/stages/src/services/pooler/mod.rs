//! An embedder, a reranker or a classifier: token ids in, and a vector for each text out.
//!
//! A model that is read at its last token runs on an engine, as a `decoder`, and has the prefix cache. Any other is an
//! `encoder`, whose passes hold the texts of many requests end to end.

mod decoder;
mod encoder;

use std::sync::Arc;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, stream};
use tokmill_engine::{Engine, Error, Tenant, TokenId};
use tokmill_models::parts::{Inputs, Output, Pooling};
use tokmill_runtime::Feature;
use tokmill_text::Tokenizer;

use self::decoder::Decoder;
use self::encoder::Encoder;
use crate::execution::is_finite;
use crate::memory_plan::{Allocation, Planner};
use crate::spec::ModelSpec;

/// A request's texts go in chunks, of which this many fill a batch. Smaller ones fill it more fully, and cost more to
/// hand over.
const CHUNKS_PER_BATCH: usize = 8;
/// The chunks of one request that are under way. They keep the device busy, and another request waits for no more.
const OPEN_CHUNKS: usize = 3 * CHUNKS_PER_BATCH;

/// One text, or one pair.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sequence {
    /// At least one, at most [`Pooler::max_tokens`], and all below [`Pooler::vocab`].
    pub ids: Vec<TokenId>,
    /// Each token's type. Empty if all are 0.
    pub types: Vec<u32>,
    /// So many of the first tokens are left out of the pooling.
    pub skipped: usize,
}

#[derive(Clone, Debug, Default)]
pub struct PoolOptions {
    /// A vector for each token. It needs a model without an [engine](Pooler::engine).
    pub per_token: bool,
    /// These three are as in [`tokmill_engine::Request`].
    pub tenant: Tenant,
    pub cache_salt: Option<String>,
    pub priority: i64,
}

#[derive(Default)]
pub struct Pooled {
    /// For each sequence: its vector, or those of its tokens one after another. All values are finite.
    pub vectors: Vec<Vec<f32>>,
    pub cached_tokens: usize,
}

/// The most that a batch holds.
#[derive(Clone, Copy)]
struct BatchSize {
    sequences: usize,
    tokens: usize,
}

enum Runner {
    Encoder(Encoder),
    Decoder(Decoder),
}

type StartRunner<'a> = Box<dyn FnOnce(&Allocation) -> Result<Runner> + 'a>;

pub struct Pooler {
    pub tokenizer: Arc<Tokenizer>,
    pub inputs: Inputs,
    pub output: Output,
    /// Of a vector.
    pub width: usize,
    pub vocab: usize,
    pub max_tokens: usize,
    subtracts: bool,
    runner: Runner,
}

impl Pooler {
    /// `earlier` counts the poolers before it in the process.
    pub(crate) fn plan<'a>(
        spec: &ModelSpec<'a>,
        earlier: usize,
        planner: &mut Planner<'a>,
    ) -> Result<impl FnOnce(&Allocation) -> Result<Self> + use<'a>> {
        Feature::Pooling.require(spec.platform)?;
        let flags = &spec.engine;
        let model = Pooling::read(&spec.path, &flags.hf_overrides, spec.conversion)?;
        let inputs = model.inputs.clone();
        let tokenizer = Tokenizer::load(flags.tokenizer.as_deref().unwrap_or(&spec.path))?;
        let tokenizer = Arc::new(if inputs.lowercases { tokenizer.lowercasing()? } else { tokenizer });
        let network = model.load(|token| tokenizer.token_id(token))?;

        let context = network.context;
        let stated = inputs.max_tokens.or(tokenizer.max_length()).unwrap_or(context).min(context);
        let max_tokens = flags.max_model_len.unwrap_or(stated);
        ensure!(
            (1..=context).contains(&max_tokens),
            "--max-model-len is {max_tokens}; it must be from 1 to the model's context, {context} tokens"
        );
        // Metrics tell stages apart by their names. Only a pipeline has a second, and it lasts as long as its process.
        let name = if earlier == 0 { "pooling model" } else { format!("pooling model {}", earlier + 1).leak() };
        let subtracts = network.subtracts;
        let width = network.program.width(network.program.output()) - usize::from(subtracts);
        let (output, vocab) = (network.output.clone(), network.vocab.min(tokenizer.vocab_size()));
        let start: StartRunner = match network.decoder(max_tokens) {
            Some(model) => Decoder::plan(name, spec, model, tokenizer.clone(), network.trailing_padding, planner)?,
            None => Encoder::plan(name, spec, network, max_tokens, planner)?,
        };
        Ok(move |allocation: &Allocation| {
            let runner = start(allocation)?;
            let max_tokens = if let Runner::Decoder(decoder) = &runner { decoder.max_tokens() } else { max_tokens };
            Ok(Self { tokenizer, inputs, output, width, vocab, max_tokens, subtracts, runner })
        })
    }

    /// Of a model that is read at its last token.
    pub fn engine(&self) -> Option<&Engine> {
        if let Runner::Decoder(decoder) = &self.runner { Some(&decoder.engine) } else { None }
    }

    /// The most sequences that run at once.
    pub fn max_sequences(&self) -> usize {
        self.batch_size().sequences
    }

    fn batch_size(&self) -> BatchSize {
        match &self.runner {
            Runner::Encoder(encoder) => encoder.batch_size,
            Runner::Decoder(decoder) => decoder.batch_size(),
        }
    }

    /// It needs no async runtime. Dropping the future cancels what has not run.
    pub async fn pool(&self, sequences: Vec<Sequence>, options: &PoolOptions) -> Result<Pooled, Error> {
        let chunks = chunks(sequences, self.batch_size());
        let mut parts = stream::iter(chunks).map(|chunk| self.pool_chunk(chunk, options)).buffered(OPEN_CHUNKS);
        let mut all = Pooled::default();
        while let Some(part) = parts.next().await {
            let Pooled { vectors, cached_tokens } = part?;
            all.vectors.extend(vectors);
            all.cached_tokens += cached_tokens;
        }
        Ok(all)
    }

    async fn pool_chunk(&self, chunk: Vec<Sequence>, options: &PoolOptions) -> Result<Pooled, Error> {
        let mut pooled = match &self.runner {
            Runner::Encoder(encoder) => encoder.pool(&chunk, options.per_token).await?,
            Runner::Decoder(decoder) => decoder.pool(chunk, options).await?,
        };
        for vector in pooled.vectors.iter_mut().filter(|_| self.subtracts) {
            *vector = vector.chunks(2).map(|logits| logits[0] - logits[1]).collect();
        }
        if pooled.vectors.iter().all(|vector| is_finite(vector)) { Ok(pooled) } else { Err(Error::Corrupted) }
    }
}

/// A sequence that is longer than a chunk is one by itself.
fn chunks(sequences: Vec<Sequence>, batch: BatchSize) -> Vec<Vec<Sequence>> {
    let mut chunks: Vec<Vec<Sequence>> = Vec::new();
    let mut tokens = 0;
    for sequence in sequences {
        tokens += sequence.ids.len();
        match chunks.last_mut() {
            Some(last)
                if last.len() < batch.sequences / CHUNKS_PER_BATCH && tokens <= batch.tokens / CHUNKS_PER_BATCH =>
            {
                last.push(sequence);
            }
            _ => {
                tokens = sequence.ids.len();
                chunks.push(vec![sequence]);
            }
        }
    }
    chunks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chunk_ends_at_its_share_of_a_batchs_tokens_or_sequences() {
        let sequences = [4, 6, 1, 30, 1, 1, 1, 1].map(|len| Sequence { ids: vec![0; len], ..Sequence::default() });
        let chunks = chunks(sequences.into(), BatchSize { sequences: 24, tokens: 80 });
        let lengths: Vec<Vec<usize>> =
            chunks.iter().map(|chunk| chunk.iter().map(|it| it.ids.len()).collect()).collect();
        assert_eq!(lengths, [vec![4, 6], vec![1], vec![30], vec![1, 1, 1], vec![1]]);
    }
}
