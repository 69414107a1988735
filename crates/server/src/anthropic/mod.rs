//! Anthropic's `/v1/messages`.

mod reply;
mod request;

use serde_json::{Value, json};

use crate::Server;
use crate::error::{Result, require};
use crate::fields::Fields;
use crate::query::{Input, Query};
use crate::reply::Writer;
pub use request::MessagesRequest;

pub fn translate(body: &[u8], mut fields: Fields) -> Result<(Query, Box<dyn Writer>)> {
    let conversation = MessagesRequest::translate(body, &mut fields)?;
    require!(fields.max_tokens.is_some(), "max_tokens", "max_tokens is required");
    fields.require_one_choice()?;
    let query = Query { input: Input::Conversation(conversation), fields, logprobs: None };
    Ok((query, Box::new(reply::Message::default())))
}

pub fn count_tokens(server: &Server, body: &[u8]) -> Result<Value> {
    let mut fields = server.fields(body)?;
    let conversation = MessagesRequest::translate(body, &mut fields)?;
    Ok(json!({"input_tokens": server.tokenize(conversation, fields)?.len()}))
}
