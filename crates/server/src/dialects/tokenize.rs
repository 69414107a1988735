//! The routes that only tokenize: `/tokenize`, `/detokenize`, `count_tokens`, and the render routes for routers.

use std::borrow::Cow;
use std::sync::Arc;

use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokmill_engine::memory::PLANNED;
use tokmill_frontend::{Conversation, Fields, Frontend, Input, Prompt, Query};
use utoipa::ToSchema;

use super::{anthropic, openai, read};
use crate::http::error::{ApiError, Result, require};
use crate::http::upload::Upload;
use crate::http::{blocking, json, respond};
use crate::limits;
use crate::state::Server;

/// It has either `prompt` or `messages`.
#[derive(Deserialize, ToSchema)]
pub struct TokenizeRequest {
    prompt: Option<String>,
    messages: Option<Vec<Value>>,
    tools: Option<Vec<Value>>,
    documents: Option<Vec<Value>>,
    /// Also return each token's text.
    return_token_strs: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
pub struct DetokenizeRequest {
    tokens: Vec<u32>,
}

/// Reads a query and opens its attachments as if to generate, and then answers with what `report` makes of it.
async fn answer<T: Send + 'static>(
    server: &Server,
    upload: Upload,
    translate: impl FnOnce(&[u8], Fields) -> Result<(Query, T)> + Send + 'static,
    report: fn(&Frontend, Query, T) -> Result<Response>,
) -> Result<Response> {
    let frontend = server.text()?.clone();
    let (query, rest, worker) = read::query(&frontend, upload, translate).await?;
    let (query, worker) = frontend.open_attachments(query, worker).await?;
    worker.run(move || report(&frontend, query, rest)).await
}

pub async fn count_tokens(server: Arc<Server>, upload: Upload) -> Result<Response> {
    let translate = |body: &[u8], fields| Ok((anthropic::query(body, fields)?, ()));
    let count =
        |frontend: &Frontend, query, ()| Ok(respond::json(&json!({"input_tokens": frontend.tokenize(query)?.len()})));
    answer(&server, upload, translate, count).await
}

pub async fn render_completions(server: Arc<Server>, upload: Upload) -> Result<Response> {
    answer(&server, upload, openai::completions::translate, |frontend, query, _| {
        Ok(respond::json(&render(frontend, query)?))
    })
    .await
}

pub async fn render_chat(server: Arc<Server>, upload: Upload) -> Result<Response> {
    answer(&server, upload, openai::chat::translate, |frontend, query, _| {
        Ok(respond::json(&render(frontend, query)?[0]))
    })
    .await
}

/// This and the next are not trees of JSON values, which would take 72 bytes for each id.
#[derive(Serialize)]
struct Rendered {
    token_ids: Vec<u32>,
    features: (),
}

#[derive(Serialize)]
struct Tokenized<'a> {
    count: usize,
    max_model_len: usize,
    token_strs: Option<Vec<Cow<'a, str>>>,
    tokens: &'a [u32],
}

/// One for each prompt.
fn render(frontend: &Frontend, query: Query) -> Result<Vec<Rendered>> {
    Ok(frontend.prompt_tokens(query)?.into_iter().map(|token_ids| Rendered { token_ids, features: () }).collect())
}

pub async fn tokenize(server: Arc<Server>, upload: Upload) -> Result<Response> {
    let report = |frontend: &Frontend, query, with_texts: bool| {
        let (engine, tokens) = (frontend.engine(), frontend.tokenize(query)?);
        let text = |&id| String::from_utf8_lossy(engine.tokenizer().token_bytes(id));
        Ok(respond::json(&Tokenized {
            count: tokens.len(),
            max_model_len: engine.info().max_model_len,
            token_strs: with_texts.then(|| tokens.iter().map(text).collect()),
            tokens: &tokens,
        }))
    };
    answer(&server, upload, translate, report).await
}

/// Also whether each token's text is wanted.
fn translate(body: &[u8], fields: Fields) -> Result<(Query, bool)> {
    let request: TokenizeRequest = json::parse(body)?;
    let input = match (request.prompt, request.messages) {
        (Some(prompt), None) => Input::Prompts(vec![Prompt::Text(prompt)]),
        (None, Some(mut messages)) => {
            let mut tools = request.tools.unwrap_or_default();
            openai::tools::Tools::rewrite(&mut tools, &mut messages)?;
            let documents = request.documents.unwrap_or_default();
            Input::Conversation(Conversation { messages, tools, documents, ..Conversation::default() })
        }
        _ => return Err(ApiError::invalid("prompt", "give either prompt or messages")),
    };
    Ok((Query { input, fields, logprobs: None }, request.return_token_strs == Some(true)))
}

#[derive(Serialize)]
struct Detokenized {
    prompt: String,
}

pub async fn detokenize(server: Arc<Server>, upload: Upload) -> Result<Response> {
    /// At worst a byte is held as it is, as U+FFFD, and as a JSON escape.
    const MEMORY_PER_BYTE: usize = 1 + 3 + 6;

    let (frontend, sent_bytes) = (server.text()?.clone(), upload.body().len());
    let reader = frontend.clone();
    let (tokens, bytes) = blocking::parse(sent_bytes, move || read_tokens(&reader, &upload)).await?;
    let memory = PLANNED.for_request(sent_bytes);
    memory.grow_to(bytes * MEMORY_PER_BYTE).await;
    let print = move || {
        let mut body = Vec::new();
        respond::write_json(&mut body, &Detokenized { prompt: frontend.engine().tokenizer().decode(&tokens, false) });
        Ok(respond::json_text(respond::reserved(body, memory)))
    };
    blocking::parse(bytes, print).await
}

/// Also the bytes of their text.
fn read_tokens(frontend: &Frontend, upload: &Upload) -> Result<(Vec<u32>, usize)> {
    read::fields(frontend, upload)?;
    let DetokenizeRequest { tokens } = json::parse(upload.body())?;
    let tokenizer = frontend.engine().tokenizer();
    let bytes: usize = tokens.iter().map(|&id| tokenizer.token_bytes(id).len()).sum();
    let (limit, size) = (limits::BODY_BYTES, tokenizer.vocab_size());
    require!(bytes <= limit, "tokens", "their text has {bytes} bytes; the limit is {limit}, so send fewer");
    match tokens.iter().find(|&&id| id as usize >= size) {
        Some(id) => Err(ApiError::invalid("tokens", format!("token id {id} is outside the vocabulary of {size}"))),
        None => Ok((tokens, bytes)),
    }
}
