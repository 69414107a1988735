//! What a model says about its tokenizer: the settings, the class that transformers would use, and the file that
//! holds the vocabulary.

mod class;
mod files;
pub mod gguf;
pub mod sentencepiece;

use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value};
use tokmill_gguf::Header;

pub use class::Class;
pub use files::{VocabularyFile, read_object, read_text};

/// The roles of special tokens, in the order in which transformers adds those that a vocabulary lacks.
const ROLES: [&str; 7] = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// `tokenizer_config.json`, completed as transformers completes it. The file may be absent.
pub struct Config {
    settings: Map<String, Value>,
    pub class: Class,
}

impl Config {
    /// From a folder or a GGUF file.
    pub fn load(model: &Path) -> Result<Self> {
        if model.is_file() {
            return gguf::read(model, Self::of_gguf);
        }
        let mut settings = read_object(&model.join("tokenizer_config.json"))?;
        // Folders that list their added tokens are too recent to need the other file.
        if !settings.contains_key("added_tokens_decoder") {
            settings.extend(read_object(&model.join("special_tokens_map.json"))?);
        }
        let class = Class::of_folder(model, &settings);
        for (role, text) in class.default_tokens(model) {
            settings.entry(role).or_insert(text.into());
        }
        Ok(Self { settings, class })
    }

    pub fn of_gguf(header: &Header) -> Result<Self> {
        Ok(Self { settings: gguf::settings(header)?, class: Class::Generic })
    }

    /// A null counts as absent.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.settings.get(key).filter(|value| !value.is_null())
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        self.get(key)?.as_bool()
    }

    /// The text of a token with a role, such as `eos_token`.
    pub fn token(&self, role: &str) -> Option<&str> {
        token_text(self.get(role)?)
    }

    /// Every token with a role, as (role, token). A token is its text, or an object with its text and flags.
    pub fn named_tokens(&self) -> impl Iterator<Item = (&str, &Value)> {
        let usual = ROLES.into_iter().filter_map(|role| Some((role, self.get(role)?)));
        let others = self.settings.iter().filter(|(key, _)| key.ends_with("_token") && !ROLES.contains(&key.as_str()));
        let extra = self.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
        let unusual = others.chain(extra).map(|(role, token)| (role.as_str(), token));
        usual.chain(unusual).filter(|(_, token)| token_text(token).is_some())
    }

    /// The special tokens that have no role, if there is a list of them.
    pub fn extra_tokens(&self) -> Option<&Vec<Value>> {
        let lists = ["extra_special_tokens", "additional_special_tokens"].map(|key| self.get(key)?.as_array());
        lists.into_iter().flatten().min_by_key(|list| list.is_empty())
    }
}

pub fn token_text(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}
