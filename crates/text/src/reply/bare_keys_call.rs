//! Reads one call as Gemma 4 writes it, such as `call:f{a:1,b:<|"|>x<|"|>}`, and writes its arguments as JSON. A string
//! may also be in JSON's or Python's quotes.
//!
//! The call is announced only when it is whole and valid, so a slip gives text, and never a key that was not meant.

use std::mem::take;

use serde_json::Value;

use super::events::{Events, Progress};
use super::repair::JsonRepair;
use crate::formats::{CALL_PREFIX, QUOTE};
use crate::python;

const MAX_WORD: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct BareKeysCall {
    name: String,
    /// The arguments so far, translated.
    json: String,
    /// Open brackets, the call's own included. None while the name is read.
    depth: usize,
    /// The name, a key, a number or a constant that is being read.
    word: String,
    string: Option<OpenString>,
}

#[derive(Clone, Debug)]
enum OpenString {
    /// Its text so far.
    Raw(String),
    Quoted(JsonRepair),
}

impl BareKeysCall {
    pub(super) fn read(&mut self, c: char, events: &mut Events) -> Progress {
        match &mut self.string {
            Some(OpenString::Raw(text)) => {
                text.push(c);
                if let Some(text) = text.strip_suffix(QUOTE) {
                    self.json += &Value::from(text).to_string();
                    self.string = None;
                }
            }
            Some(OpenString::Quoted(repair)) => {
                self.json += &repair.push(c, true);
                if !repair.is_in_string() {
                    self.string = None;
                }
            }
            None if self.word.len() > MAX_WORD => return Progress::Stray,
            None if self.depth == 0 => return self.read_name(c),
            None => return self.read_outside_strings(c, events),
        }
        Progress::More
    }

    fn read_name(&mut self, c: char) -> Progress {
        let word = self.word.trim();
        let name = word.strip_prefix(CALL_PREFIX).unwrap_or(word).trim();
        if c == '<' || name.contains(char::is_whitespace) || c == '{' && name.is_empty() {
            return Progress::Stray;
        }
        if c == '{' {
            self.name = name.into();
            self.word.clear();
            self.depth = 1;
            self.json.push(c);
        } else {
            self.word.push(c);
        }
        Progress::More
    }

    fn read_outside_strings(&mut self, c: char, events: &mut Events) -> Progress {
        match c {
            '"' | '\'' if self.word.is_empty() => {
                let mut repair = JsonRepair::default();
                self.json += &repair.push(c, true);
                self.string = Some(OpenString::Quoted(repair));
            }
            ':' => {
                let key = take(&mut self.word);
                if !key.is_empty() {
                    self.json += &Value::from(key.trim_end()).to_string();
                }
                self.json.push(c);
            }
            ',' | '{' | '[' | '}' | ']' => {
                self.json += python::constant_as_json(take(&mut self.word).trim_end());
                if c == '}' || c == ']' {
                    self.json.truncate(self.json.strip_suffix(',').unwrap_or(&self.json).len());
                    self.depth -= 1;
                }
                self.depth += usize::from(c == '{' || c == '[');
                self.json.push(c);
            }
            _ if c.is_whitespace() && self.word.is_empty() => {}
            _ => {
                self.word.push(c);
                if self.word == QUOTE {
                    self.word.clear();
                    self.string = Some(OpenString::Raw(String::new()));
                } else if self.word.contains('<') && !QUOTE.starts_with(&self.word) {
                    return Progress::Stray;
                }
            }
        }
        if self.depth > 0 {
            return Progress::More;
        }
        events.add_whole_call(&self.name, &self.json)
    }
}
