//! Anthropic's `/v1/messages`.

mod reply;
mod request;

use std::sync::Arc;

use axum::response::Response;
use serde_json::json;

use crate::error::{Result, require};
use crate::fields::Fields;
use crate::query::{Input, Query};
use crate::reply::Writer;
use crate::upload::Upload;
use crate::{Server, json};
pub use request::MessagesRequest;

pub fn translate(body: &[u8], mut fields: Fields) -> Result<(Query, Box<dyn Writer>)> {
    let conversation = MessagesRequest::translate(body, &mut fields)?;
    require!(fields.max_tokens.is_some(), "max_tokens", "max_tokens is required");
    fields.require_one_choice()?;
    let query = Query { input: Input::Conversation(conversation), fields, logprobs: None };
    Ok((query, Box::new(reply::Message::default())))
}

pub async fn count_tokens(server: Arc<Server>, upload: Upload) -> Result<Response> {
    let read = |body: &[u8], mut fields| {
        let input = Input::Conversation(MessagesRequest::translate(body, &mut fields)?);
        Ok((Query { input, fields, logprobs: None }, ()))
    };
    server
        .query(upload, read, |model, query, ()| {
            Ok(json::respond(&json!({"input_tokens": model.tokenize(query)?.len()})))
        })
        .await
}
