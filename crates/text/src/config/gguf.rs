//! The tokenizer's settings in a GGUF file.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use tokmill_gguf::Header;
use tokmill_program::TokenId;

pub const MODEL: &str = "tokenizer.ggml.model";
pub const TOKENS: &str = "tokenizer.ggml.tokens";

/// What `take` makes of the keys of the model in `path`.
pub fn read<T>(path: &Path, take: impl FnOnce(&Header) -> Result<T>) -> Result<T> {
    let taken = tokmill_gguf::open(path).and_then(|parts| take(&parts[0].header));
    taken.with_context(|| format!("cannot use {}", path.display()))
}

/// What `tokenizer_config.json` would hold: the tokens with a role, and the chat templates.
pub fn settings(header: &Header) -> Result<Map<String, Value>> {
    let mut settings = Map::new();
    for (role, key) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
        if let Some((_, text)) = token(header, key)? {
            settings.insert(format!("{role}_token"), text.into());
        }
    }
    let mut templates = Vec::new();
    for (name, key) in [("default", "tokenizer.chat_template"), ("tool_use", "tokenizer.chat_template.tool_use")] {
        templates.extend(header.get::<&str>(key)?.map(|template| json!({"name": name, "template": template})));
    }
    settings.insert("chat_template".into(), templates.into());
    Ok(settings)
}

/// The token with a role. Writers put ids that no token has for a role that is not needed.
pub fn token<'a>(header: &'a Header, role: &str) -> Result<Option<(TokenId, &'a str)>> {
    let key = format!("tokenizer.ggml.{role}_token_id");
    let tokens = header.texts(TOKENS)?;
    let is_sentencepiece = header.get(MODEL)? == Some("llama");
    let usual = ["unknown", "bos", "eos"].iter().position(|usual| is_sentencepiece && *usual == role);
    let Some(id) = header.get::<i64>(&key)?.or(usual.map(|id| id as i64)) else { return Ok(None) };
    let text = usize::try_from(id).ok().and_then(|id| tokens.get(id));
    ensure!(text.is_some() || role != "eos", "{key} is {id}, but there are {} tokens", tokens.len());
    Ok(text.map(|text| (id as TokenId, text.as_str())))
}
