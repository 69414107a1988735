//! The settings that transformers keeps beside `tokenizer.json`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value};
use tokmill_gguf::Header;

use crate::gguf;

/// `tokenizer_config.json`, with its gaps filled from `special_tokens_map.json`. Either may be absent.
pub struct Config(Map<String, Value>);

impl Config {
    /// From a folder or a GGUF file.
    pub fn load(model: &Path) -> Result<Self> {
        if model.is_file() {
            return gguf::read(model, Self::of_gguf);
        }
        let mut settings = read_object(&model.join("special_tokens_map.json"))?;
        let overrides = read_object(&model.join("tokenizer_config.json"))?;
        settings.extend(overrides.into_iter().filter(|(_, value)| !value.is_null()));
        Ok(Self(settings))
    }

    pub fn of_gguf(header: &Header) -> Result<Self> {
        gguf::settings(header).map(Self)
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    /// The text of a token with a role, such as `eos_token`. It is written as a string or as an object.
    pub fn token(&self, role: &str) -> Option<&str> {
        let token = self.get(role)?;
        token.get("content").unwrap_or(token).as_str()
    }

    /// Every token with a role, as (role, text).
    pub fn tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        let roles = self.0.keys().filter(|key| key.ends_with("_token"));
        roles.filter_map(|role| Some((role.as_str(), self.token(role)?)))
    }
}

/// A file's text, without a byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// A file's JSON object, or an empty one if there is no such file.
pub fn read_object(path: &Path) -> Result<Map<String, Value>> {
    if !path.exists() {
        return Ok(Map::new());
    }
    serde_json::from_str(&read_text(path)?).with_context(|| format!("{} is not a JSON object", path.display()))
}
