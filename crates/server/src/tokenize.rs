//! `/tokenize` and `/detokenize`.

use std::sync::Arc;

use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::query::{Conversation, Input, Prompt, Query};
use crate::upload::Upload;
use crate::{Server, json};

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

pub async fn tokenize(server: Arc<Server>, upload: Upload) -> Result<Response> {
    let answer = server.query(upload, read, |model, query, with_texts| {
        let tokens = model.tokenize(query)?;
        let text = |&id| String::from_utf8_lossy(model.engine.tokenizer().token_bytes(id));
        Ok(json::respond(&json!({
            "count": tokens.len(),
            "max_model_len": model.engine.info().max_model_len,
            "token_strs": with_texts.then(|| tokens.iter().map(text).collect::<Value>()),
            "tokens": tokens,
        })))
    });
    answer.await
}

/// Also whether each token's text is wanted.
fn read(body: &[u8], fields: Fields) -> Result<(Query, bool)> {
    let request: TokenizeRequest = json::parse(body)?;
    let input = match (request.prompt, request.messages) {
        (Some(prompt), None) => Input::Prompts(vec![Prompt::Text(prompt)]),
        (None, Some(messages)) => {
            let (tools, documents) = (request.tools.unwrap_or_default(), request.documents.unwrap_or_default());
            Input::Conversation(Conversation { messages, tools, documents, ..Conversation::default() })
        }
        _ => return Err(ApiError::invalid("prompt", "give either prompt or messages")),
    };
    Ok((Query { input, fields, logprobs: None }, request.return_token_strs == Some(true)))
}

pub async fn detokenize(server: Arc<Server>, upload: Upload) -> Result<Response> {
    let model = server.text()?.clone();
    let answer = server.workers.run(upload.body().len(), move || {
        model.fields(&upload)?;
        let DetokenizeRequest { tokens } = json::parse(upload.body())?;
        let (tokenizer, size) = (model.engine.tokenizer(), model.engine.tokenizer().vocab_size());
        match tokens.iter().find(|&&id| id as usize >= size) {
            Some(id) => Err(ApiError::invalid("tokens", format!("token id {id} is outside the vocabulary of {size}"))),
            None => Ok(json::respond(&json!({"prompt": tokenizer.decode(&tokens, false)}))),
        }
    });
    answer.await
}
