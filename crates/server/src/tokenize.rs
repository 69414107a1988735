//! `/tokenize` and `/detokenize`.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::error::{ApiError, Result};
use crate::query::Conversation;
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

pub fn tokenize(server: &Server, body: &[u8]) -> Result<Value> {
    let fields = server.fields(body)?;
    let request: TokenizeRequest = json::parse(body)?;
    let tokens = match (request.prompt, request.messages) {
        (Some(prompt), None) => server.encode(&prompt, fields.add_special_tokens.unwrap_or(true))?,
        (None, Some(messages)) => {
            let (tools, documents) = (request.tools.unwrap_or_default(), request.documents.unwrap_or_default());
            server.tokenize(Conversation { messages, tools, documents, ..Conversation::default() }, fields)?
        }
        _ => return Err(ApiError::invalid("prompt", "give either prompt or messages")),
    };
    let text = |&id| String::from_utf8_lossy(server.engine.tokenizer().token_bytes(id));
    Ok(json!({
        "count": tokens.len(),
        "max_model_len": server.engine.info().max_model_len,
        "token_strs": (request.return_token_strs == Some(true)).then(|| tokens.iter().map(text).collect::<Value>()),
        "tokens": tokens,
    }))
}

pub fn detokenize(server: &Server, body: &[u8]) -> Result<Value> {
    server.fields(body)?;
    let DetokenizeRequest { tokens } = json::parse(body)?;
    let (tokenizer, size) = (server.engine.tokenizer(), server.engine.tokenizer().vocab_size());
    match tokens.iter().find(|&&id| id as usize >= size) {
        Some(id) => Err(ApiError::invalid("tokens", format!("token id {id} is outside the vocabulary of {size}"))),
        None => Ok(json!({"prompt": tokenizer.decode(&tokens, false)})),
    }
}
