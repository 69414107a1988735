//! The routes that only tokenize: `/tokenize`, `/detokenize`, `count_tokens`, and the render routes for routers.

use std::sync::Arc;

use axum::response::Response;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, json};
use tokmill_engine::Error;
use tokmill_engine::memory::SHARED;
use tokmill_frontend::pooling::PoolingFrontend;
use tokmill_frontend::{Conversation, Fields, Frontend, Input, Prompt, Query};
use tokmill_text::Tokenizer;
use utoipa::ToSchema;

use super::{anthropic, openai, read};
use crate::http::error::{ApiError, Result, require};
use crate::http::upload::Upload;
use crate::http::{blocking, json, respond};
use crate::limits;
use crate::state::{Purpose, Server};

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

/// A token id in JSON, with its comma.
const ID_BYTES: usize = 7;

/// Reads a query and opens its attachments as if to generate, and then gives it to `tokenize`.
async fn tokens_of<T: Send + 'static, R: Send + 'static>(
    server: &Server,
    upload: Upload,
    translate: impl FnOnce(&[u8], Fields) -> Result<(Query, T)> + Send + 'static,
    tokenize: fn(&Frontend, Query) -> std::result::Result<R, Error>,
) -> Result<(R, T)> {
    let frontend = server.text()?.clone();
    let (query, rest, worker) = read::query(&frontend, upload, translate).await?;
    let (query, worker) = frontend.open_attachments(query, worker).await?;
    worker.run(move || Ok((tokenize(&frontend, query)?, rest))).await
}

/// Waits for the memory of a reply that takes at most `bytes` to write, and keeps it until the reply has been sent.
async fn print(sent_bytes: usize, bytes: usize, write: impl FnOnce(&mut Vec<u8>) + Send + 'static) -> Result<Response> {
    /// A worker is chosen by the size of a request, and writing is far quicker than reading one.
    const SPEEDUP: usize = 10;

    let memory = SHARED.for_request(sent_bytes);
    memory.grow_to(bytes).await;
    let print = move || {
        let mut body = Vec::new();
        write(&mut body);
        Ok(respond::json_text(respond::reserved(body, memory)))
    };
    blocking::parse(bytes / SPEEDUP, print).await
}

pub async fn count_tokens(server: Arc<Server>, upload: Upload) -> Result<Response> {
    let translate = |body: &[u8], fields| Ok((anthropic::query(body, fields)?, ()));
    let (tokens, ()) = tokens_of(&server, upload, translate, Frontend::tokenize).await?;
    Ok(respond::json(&json!({"input_tokens": tokens.len()})))
}

pub async fn render_completions(server: Arc<Server>, upload: Upload) -> Result<Response> {
    let sent_bytes = upload.body().len();
    let (prompts, _) = tokens_of(&server, upload, openai::completions::translate, Frontend::prompt_tokens).await?;
    let bytes = prompts.iter().map(Vec::len).sum::<usize>() * ID_BYTES;
    let rendered: Vec<_> = prompts.into_iter().map(|token_ids| Rendered { token_ids, features: () }).collect();
    print(sent_bytes, bytes, move |body| respond::write_json(body, &rendered)).await
}

pub async fn render_chat(server: Arc<Server>, upload: Upload) -> Result<Response> {
    let sent_bytes = upload.body().len();
    let (mut prompts, _) = tokens_of(&server, upload, openai::chat::translate, Frontend::prompt_tokens).await?;
    let rendered = Rendered { token_ids: prompts.remove(0), features: () };
    print(sent_bytes, rendered.token_ids.len() * ID_BYTES, move |body| respond::write_json(body, &rendered)).await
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
    token_strs: Option<Texts<'a>>,
    tokens: &'a [u32],
}

/// The text of each token, made as it is written.
struct Texts<'a>(&'a Tokenizer, &'a [u32]);

impl Serialize for Texts<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let Self(tokenizer, tokens) = self;
        serializer.collect_seq(tokens.iter().map(|&id| String::from_utf8_lossy(tokenizer.token_bytes(id))))
    }
}

/// The pooling model that a request names. Without a text model, one that names none gets the first.
async fn pooling_model(server: &Arc<Server>, upload: Upload) -> Result<(Option<Arc<PoolingFrontend>>, Upload)> {
    #[derive(Deserialize)]
    struct Named {
        model: Option<String>,
    }

    if server.pooling.is_empty() {
        return Ok((None, upload));
    }
    let server = server.clone();
    blocking::parse(upload.body().len(), move || {
        let Named { model } = json::parse(upload.body())?;
        let found = match server.text {
            Some(_) => model.and_then(|name| server.pooling_named(&name)),
            None => Some(server.pooling_model(Purpose::Any, model.as_deref())?),
        };
        Ok((found.cloned(), upload))
    })
    .await
}

pub async fn tokenize(server: Arc<Server>, upload: Upload) -> Result<Response> {
    let sent_bytes = upload.body().len();
    let (tokenizer, max_model_len, (tokens, with_texts)) = match pooling_model(&server, upload).await? {
        (Some(model), upload) => {
            let (tokenizer, limit) = (model.pooler().tokenizer.clone(), model.pooler().max_tokens);
            (tokenizer, limit, blocking::parse(sent_bytes, move || pooled_tokens(&model, upload.body())).await?)
        }
        (None, upload) => {
            let engine = server.text()?.engine();
            let tokens = tokens_of(&server, upload, translate, Frontend::tokenize).await?;
            (engine.tokenizer().clone(), engine.info().max_model_len, tokens)
        }
    };
    // A text has quotes and a comma, and each of its bytes may be an escape.
    let text_bytes = |&id| 3 + 6 * tokenizer.token_bytes(id).len();
    let bytes = tokens.len() * ID_BYTES + if with_texts { tokens.iter().map(text_bytes).sum() } else { 0 };
    let write = move |body: &mut Vec<u8>| {
        let token_strs = with_texts.then_some(Texts(&tokenizer, &tokens));
        respond::write_json(body, &Tokenized { count: tokens.len(), max_model_len, token_strs, tokens: &tokens });
    };
    print(sent_bytes, bytes, write).await
}

fn pooled_tokens(model: &PoolingFrontend, body: &[u8]) -> Result<(Vec<u32>, bool)> {
    let TokenizeRequest { prompt, messages, return_token_strs, .. } = json::parse(body)?;
    let lacking = || ApiError::invalid("prompt", "give prompt, and no messages, for a pooling model");
    let text = prompt.filter(|_| messages.is_none()).ok_or_else(lacking)?;
    Ok((model.tokenize(text, &json::parse(body)?)?, return_token_strs == Some(true)))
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

    let sent_bytes = upload.body().len();
    let (pooling, upload) = pooling_model(&server, upload).await?;
    let read = move || {
        let tokenizer = match pooling {
            Some(model) => model.pooler().tokenizer.clone(),
            None => {
                let frontend = server.text()?;
                read::fields(frontend, &upload)?;
                frontend.engine().tokenizer().clone()
            }
        };
        Ok((read_tokens(&tokenizer, &upload)?, tokenizer))
    };
    let ((tokens, bytes), tokenizer) = blocking::parse(sent_bytes, read).await?;
    let write = move |body: &mut Vec<u8>| {
        respond::write_json(body, &Detokenized { prompt: tokenizer.decode(&tokens, false) });
    };
    print(sent_bytes, bytes * MEMORY_PER_BYTE, write).await
}

/// Also the bytes of their text.
fn read_tokens(tokenizer: &Tokenizer, upload: &Upload) -> Result<(Vec<u32>, usize)> {
    let DetokenizeRequest { tokens } = json::parse(upload.body())?;
    let bytes: usize = tokens.iter().map(|&id| tokenizer.token_bytes(id).len()).sum();
    let (limit, size) = (limits::BODY_BYTES, tokenizer.vocab_size());
    require!(bytes <= limit, "tokens", "their text has {bytes} bytes; the limit is {limit}, so send fewer");
    match tokens.iter().find(|&&id| id as usize >= size) {
        Some(id) => Err(ApiError::invalid("tokens", format!("token id {id} is outside the vocabulary of {size}"))),
        None => Ok((tokens, bytes)),
    }
}
