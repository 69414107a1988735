//! One text or pair for an embedder, a reranker or a classifier.

use std::sync::Arc;

use serde::Deserialize;
use tokmill_engine::memory::SHARED;
use tokmill_engine::{Error, TokenId};
use tokmill_frontend::Prompt;
use tokmill_frontend::pooling::{PoolingFields, PoolingFrontend, PoolingInput, PoolingQuery, PoolingTask, Prepared};
use tokmill_frontend::workers::Worker;

use crate::error::parse;
use crate::update::{self, Update};

#[derive(Deserialize)]
struct Request {
    input: RequestInput,
    task: Option<PoolingTask>,
    fields: PoolingFields,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum RequestInput {
    Prompt(String),
    PromptTokenIds(Vec<TokenId>),
    Pair(String, String),
}

pub async fn prepare(frontend: Arc<PoolingFrontend>, json: String) -> Result<Prepared, Error> {
    let worker = Worker::acquire(json.len()).await;
    let work = move || {
        let Request { input, task, fields } = parse(&json)?;
        let input = match input {
            RequestInput::Prompt(text) => PoolingInput::Prompts(vec![Prompt::Text(text)]),
            RequestInput::PromptTokenIds(ids) => PoolingInput::Prompts(vec![Prompt::Tokens(ids)]),
            RequestInput::Pair(query, document) => {
                PoolingInput::Pairs { queries: vec![query], documents: vec![document] }
            }
        };
        // The memory is the calling program's own.
        frontend.prepare(PoolingQuery { input, task, fields }, &SHARED.reservation(usize::MAX))
    };
    worker.run(work).await
}

pub async fn run(frontend: &PoolingFrontend, prepared: Prepared) -> Result<Update, Error> {
    let prompt = update::Prompt { token_ids: prepared.token_ids(), ..Default::default() };
    let pooled = frontend.run(prepared).await?.vectors();
    let vectors = pooled.rows[0].chunks(pooled.width).map(Vec::from).collect();
    Ok(Update { prompt: Some(prompt), vectors, cached_tokens: pooled.cached_tokens, finished: true, choices: vec![] })
}
