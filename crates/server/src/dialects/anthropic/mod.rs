//! Anthropic's `/v1/messages`.

mod blocks;
mod request;
mod writer;

use tokmill_frontend::{Fields, Input, Query};

pub use self::request::MessagesRequest;
use crate::dialects::read::require_one_choice;
use crate::dialects::writer::Writer;
use crate::http::error::{Result, require};

pub fn translate(body: &[u8], fields: Fields) -> Result<(Query, Box<dyn Writer>)> {
    let query = query(body, fields)?;
    require!(query.fields.max_tokens.is_some(), "max_tokens", "max_tokens is required");
    require_one_choice(&query.fields)?;
    Ok((query, Box::new(writer::Message::default())))
}

/// Without the checks that only a request to generate needs.
pub fn query(body: &[u8], mut fields: Fields) -> Result<Query> {
    let input = Input::Conversation(MessagesRequest::translate(body, &mut fields)?);
    Ok(Query { input, fields, logprobs: None })
}
