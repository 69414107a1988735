//! Writes a format's markers as Lark, for a vocabulary in which any of them may be a special token.

use super::lark::literal;
use crate::tokenizer::Tokenizer;

pub struct Spelling<'a>(pub &'a Tokenizer);

impl Spelling<'_> {
    /// No text matches a special token, so it is named by its id.
    pub fn special(&self, entry: &str) -> Option<String> {
        self.0.token_id(entry).filter(|&token| self.0.is_special(token)).map(|token| format!("<[{token}]>"))
    }

    pub fn one(&self, entry: &str) -> String {
        self.special(entry).unwrap_or_else(|| literal(entry) + if entry == " " { "?" } else { "" })
    }

    pub fn all(&self, entries: &[&str]) -> String {
        entries.iter().map(|entry| self.one(entry)).collect::<Vec<_>>().join(" ")
    }
}
