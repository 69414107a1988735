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

    /// Free text that does not spell `end`, and then `end`: a rule named `rule`, and its terminal. The text must also
    /// match `pattern`.
    pub fn text_until(&self, rule: &str, pattern: &str, end: &str) -> String {
        let terminal = rule.to_uppercase();
        let text = format!("{pattern} & ~(ANY {} ANY)", literal(end));
        match self.special(end) {
            Some(token) => format!("{rule}: {terminal} {token}\n{terminal}: {text}"),
            None => format!("{rule}: {terminal}\n{terminal}: ({text}) {}", literal(end)),
        }
    }

    pub fn all(&self, entries: &[&str]) -> String {
        entries.iter().filter(|entry| !entry.is_empty()).map(|entry| self.one(entry)).collect::<Vec<_>>().join(" ")
    }
}
