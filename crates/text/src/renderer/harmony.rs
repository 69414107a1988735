//! Our own template for Harmony. gpt-oss was trained on what OpenAI's library renders, and the template that its
//! checkpoints have only comes close.

use anyhow::Result;
use serde_json::json;

use crate::template::{Chat, ChatTemplate};

const SOURCE: &str = include_str!("harmony.jinja");

/// `None` if the model's own template has to stay: a user chose it, or it opens a chat differently, as that of a model
/// that was tuned with another identity does.
pub fn in_place_of(own: &ChatTemplate) -> Result<Option<ChatTemplate>> {
    if own.is_replacement() {
        return Ok(None);
    }
    let ours = ChatTemplate::built_in(SOURCE)?;
    let hello = Chat { messages: vec![json!({"role": "user", "content": "Hello"})], ..Chat::default() };
    let expected = ours.render(&hello)?;
    Ok(own.render(&hello).is_ok_and(|prompt| prompt == expected).then_some(ours))
}
