//! Texts in, and their embeddings, classes or scores out.
//!
//! | Step | Module |
//! |---|---|
//! | A caller builds a [`PoolingQuery`] | `query` |
//! | The request's choice of the model's prompts is found | `prompts` |
//! | Each text or pair is framed or rendered, and tokenized | `sequences` |
//! | One that is too long is cut, or refused | `truncation` |
//! | The model's vectors are cut, normalised, squashed or compared | `vectors` |

mod prompts;
mod query;
mod sequences;
mod truncation;
mod vectors;

use std::path::Path;
use std::sync::Arc;

use tokmill_engine::TokenId;
use tokmill_engine::memory::Reservation;
use tokmill_models::parts::Output;
use tokmill_stages::{PoolOptions, Pooled, Pooler, Sequence};

pub use self::query::{PoolingFields, PoolingInput, PoolingQuery, PoolingTask};
use self::sequences::Formatter;
use self::vectors::Finish;
pub use self::vectors::Vectors;
use crate::error::{Result, require};
use crate::{ModelConfig, limits};

/// What a token takes while its request waits: its id and its type. A text has no more tokens than bytes.
const BYTES_PER_TOKEN: usize = 8;

/// A pooling model with all that reads its queries.
pub struct PoolingFrontend {
    pooler: Arc<Pooler>,
    formatter: Formatter,
    config: ModelConfig,
}

/// A query that has been checked and tokenized.
pub struct Prepared {
    sequences: Vec<Sequence>,
    options: PoolOptions,
    finish: Finish,
    pub tokens: usize,
    /// How many numbers the model will yield.
    pub values: usize,
}

/// What the model yielded for a query.
pub struct Outcome {
    pooled: Pooled,
    finish: Finish,
    tokens: usize,
}

impl PoolingFrontend {
    /// Its chat template, if it has one, is at `path`.
    pub fn new(path: &Path, config: ModelConfig, pooler: Arc<Pooler>) -> anyhow::Result<Self> {
        Ok(Self { formatter: Formatter::new(path, &config, &pooler)?, pooler, config })
    }

    pub fn pooler(&self) -> &Pooler {
        &self.pooler
    }

    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// `None` for an embedder.
    pub fn labels(&self) -> Option<&[String]> {
        if let Output::Logits(classes) = &self.pooler.output { Some(&classes.labels) } else { None }
    }

    /// Checks a query and tokenizes it, which blocks. `memory` is the request's own.
    pub fn prepare(&self, query: PoolingQuery, memory: &Reservation) -> Result<Prepared> {
        let bytes = query.text_bytes();
        let PoolingQuery { input, task, fields } = query;
        let per_token = matches!(task, Some(PoolingTask::TokenEmbed | PoolingTask::TokenClassify));
        self.check_task(task, per_token)?;
        let queries = if let PoolingInput::Pairs { queries, .. } = &input { Some(queries.len()) } else { None };
        let finish = Finish::new(&self.pooler, self.config.name(), &fields, queries)?;
        let texts = check_size(&input, bytes)?;
        memory.try_grow_to(BYTES_PER_TOKEN * bytes.min(texts * self.pooler.max_tokens))?;
        let sequences = self.formatter.sequences(&self.pooler, input, &fields)?;

        let tokens = sequences.iter().map(|sequence| sequence.ids.len()).sum();
        let values = self.pooler.width * if per_token { tokens } else { sequences.len() };
        let limit = limits::POOLED_VALUES;
        require!(
            values <= limit,
            "input",
            "the model would yield {values} numbers, and the limit is {limit}; send fewer texts"
        );
        let PoolingFields { tenant, cache_salt, priority, .. } = fields;
        let options = PoolOptions { per_token, tenant, cache_salt, priority: priority.unwrap_or(0) };
        Ok(Prepared { sequences, options, finish, tokens, values })
    }

    /// The ids that one text would have, with its prompt and special tokens, however many they are. It blocks.
    pub fn tokenize(&self, text: String, fields: &PoolingFields) -> Result<Vec<TokenId>> {
        self.formatter.whole(&self.pooler, text, fields)
    }

    fn check_task(&self, task: Option<PoolingTask>, per_token: bool) -> Result<()> {
        let name = self.config.name();
        let is_embedder = self.labels().is_none();
        let wants_embeddings = task.map(|task| matches!(task, PoolingTask::Embed | PoolingTask::TokenEmbed));
        let [is, is_not] =
            if is_embedder { ["an embedder", "classify"] } else { ["a classifier or a reranker", "embed"] };
        require!(
            wants_embeddings.is_none_or(|wants| wants == is_embedder),
            "model",
            "`{name}` is {is}, and cannot {is_not}"
        );
        require!(
            !per_token || self.pooler.engine().is_none(),
            "task",
            "`{name}` is read at its last token alone, so task must be embed or classify"
        );
        Ok(())
    }

    /// It needs no async runtime.
    pub async fn run(&self, Prepared { sequences, options, finish, tokens, .. }: Prepared) -> Result<Outcome> {
        Ok(Outcome { pooled: self.pooler.pool(sequences, &options).await?, finish, tokens })
    }
}

impl Prepared {
    /// Those of all its sequences, one after another.
    pub fn token_ids(&self) -> Vec<TokenId> {
        self.sequences.iter().flat_map(|sequence| &sequence.ids).copied().collect()
    }

    /// The memory that it takes until its vectors have been made.
    pub fn bytes(&self) -> usize {
        BYTES_PER_TOKEN * self.tokens + size_of::<f32>() * self.values
    }
}

impl Outcome {
    /// It takes time in proportion to [`Prepared::values`].
    pub fn vectors(self) -> Vectors {
        let (rows, width) = self.finish.apply(self.pooled.vectors);
        Vectors { rows, width, tokens: self.tokens, cached_tokens: self.pooled.cached_tokens }
    }
}

/// Returns the most sequences that the input makes.
fn check_size(input: &PoolingInput, bytes: usize) -> Result<usize> {
    let (field, count) = match input {
        PoolingInput::Prompts(prompts) => ("input", prompts.len()),
        PoolingInput::Messages(messages) => ("messages", messages.len().min(1)),
        PoolingInput::Pairs { documents, .. } => ("documents", documents.len()),
    };
    let limit = limits::POOLED_INPUTS;
    require!(count > 0, field, "{field} is empty; give at least one");
    require!(count <= limit, field, "{field} has {count} texts; the limit is {limit}");
    let limit = limits::POOLED_BYTES;
    require!(
        bytes <= limit,
        field,
        "{field} has {bytes} bytes of text, with any query and instruction counted for each; the limit is {limit}, so \
         send fewer"
    );
    let PoolingInput::Pairs { queries, .. } = input else { return Ok(count) };
    require!(
        [1, count].contains(&queries.len()),
        "queries",
        "there are {} queries for {count} documents; give one query, or one for each document",
        queries.len()
    );
    Ok(queries.len() + count)
}
