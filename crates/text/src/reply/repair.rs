//! Mends the slips in a model's JSON that have one meaning, as the text streams. Valid JSON stays as it is.
//!
//! | Written | Read as |
//! |---|---|
//! | A raw line end in a string, or a backslash that escapes nothing | Itself |
//! | Python's `'a'`, `True`, `False` and `None` | JSON's spelling |
//! | A comma before a closing bracket | Nothing |
//!
//! No string or bracket is ever closed for the model, since half a command would then pass for a whole one.

use std::mem::take;

use crate::python;

const CONSTANTS: [&str; 3] = ["True", "False", "None"];
/// Of `\u0041`.
const UNICODE_ESCAPE_LEN: usize = 6;

#[derive(Clone, Debug, Default)]
pub struct JsonRepair {
    /// What opened the string that is being read.
    quote: Option<char>,
    /// Part of an escape or of a constant, or a comma and the space after it.
    held: String,
    /// A value has just ended, so no other can start here.
    after_value: bool,
}

/// A whole text, mended.
pub fn repaired(text: &str) -> String {
    let mut repair = JsonRepair::default();
    text.chars().map(|c| repair.push(c, true)).collect::<String>() + &repair.finish()
}

impl JsonRepair {
    /// Returns the text that is now certain. Unless `is_nested` in a value, only the insides of strings are mended.
    pub fn push(&mut self, c: char, is_nested: bool) -> String {
        if let Some(quote) = self.quote {
            return self.push_in_string(c, quote);
        }
        if self.held.starts_with(',') {
            if c.is_whitespace() {
                return self.hold(c);
            }
            if c == ']' || c == '}' {
                self.held.remove(0);
            }
        } else if !self.held.is_empty() {
            let word = format!("{}{c}", self.held);
            if CONSTANTS.contains(&word.as_str()) {
                self.held.clear();
                return python::constant_as_json(&word).into();
            }
            if CONSTANTS.iter().any(|constant| constant.starts_with(&word)) {
                return self.hold(c);
            }
        }

        let mut text = take(&mut self.held);
        let starts_value = is_nested && !self.after_value;
        if !c.is_whitespace() {
            self.after_value = !"{[,:".contains(c);
        }
        if c == '"' || (c == '\'' && starts_value) {
            self.quote = Some(c);
            text.push('"');
        } else if (c == ',' && is_nested) || (starts_value && CONSTANTS.iter().any(|word| word.starts_with(c))) {
            self.held.push(c);
        } else {
            text.push(c);
        }
        text
    }

    pub fn is_in_string(&self) -> bool {
        self.quote.is_some()
    }

    /// Releases what is held back, as it was written.
    pub fn finish(&mut self) -> String {
        take(&mut self.held)
    }

    fn hold(&mut self, c: char) -> String {
        self.held.push(c);
        String::new()
    }

    fn push_in_string(&mut self, c: char, quote: char) -> String {
        match (self.held.len(), c) {
            (0, '\\') | (1, 'u') => self.hold(c),
            (0, _) if c == quote => {
                self.quote = None;
                '"'.into()
            }
            (0, '"' | ..' ') => python::json_escaped(&c.to_string()),
            (0, _) => c.into(),
            (1, '\'') if quote == '\'' => {
                self.held.clear();
                c.into()
            }
            (1, '"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't') => format!("{}{c}", take(&mut self.held)),
            (2.., _) if c.is_ascii_hexdigit() => {
                self.held.push(c);
                if self.held.len() == UNICODE_ESCAPE_LEN { take(&mut self.held) } else { String::new() }
            }
            _ => format!("\\{}", take(&mut self.held)) + &self.push_in_string(c, quote),
        }
    }
}
