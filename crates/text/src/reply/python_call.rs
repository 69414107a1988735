//! Reads one call written as in Python, such as `f(a=1, b='x')`, and writes its arguments as JSON.
//!
//! The call is announced only when it is whole, since until then it may be ordinary text.

use std::mem::take;

use serde_json::Value;

use super::events::{Events, Progress};
use crate::formats::Tool;
use crate::python;

#[derive(Clone, Debug, Default)]
pub struct PythonCall {
    name: String,
    /// The arguments so far, translated.
    json: String,
    /// Open brackets, the call's own included. None while the name is read.
    depth: usize,
    /// A keyword, a number or a constant that is being read.
    word: String,
    /// The quote that will end the current string.
    quote: Option<char>,
    /// What has followed a backslash in a string.
    escape: Option<String>,
}

impl PythonCall {
    pub(super) fn read(&mut self, c: char, tools: &[Tool], events: &mut Events) -> Progress {
        if self.depth == 0 {
            return self.read_name(c, tools);
        }
        if let Some(quote) = self.quote {
            self.read_in_string(c, quote);
            return Progress::More;
        }
        if c.is_alphanumeric() || "_.+-".contains(c) {
            self.word.push(c);
            return Progress::More;
        }
        if c.is_whitespace() {
            return Progress::More;
        }
        let word = take(&mut self.word);
        if c == '=' && self.depth == 1 {
            self.json += &format!("{}:", Value::from(word));
            return Progress::More;
        }
        self.json += python::constant_as_json(&word);
        match c {
            '"' | '\'' => {
                self.quote = Some(c);
                self.json.push('"');
            }
            '(' | '[' | '{' => {
                self.depth += 1;
                self.json.push(if c == '{' { '{' } else { '[' });
            }
            ')' | ']' | '}' => {
                self.depth -= 1;
                // Python allows a comma before a closing bracket.
                self.json.truncate(self.json.strip_suffix(',').unwrap_or(&self.json).len());
                self.json.push(if c == '}' || self.depth == 0 { '}' } else { ']' });
            }
            ',' | ':' => self.json.push(c),
            _ => return Progress::Stray,
        }
        if self.depth > 0 {
            return Progress::More;
        }
        events.add_whole_call(&self.name, &self.json)
    }

    /// Only a known tool's name starts a call.
    fn read_name(&mut self, c: char, tools: &[Tool]) -> Progress {
        if c == '(' && tools.iter().any(|tool| tool.name == self.name) {
            self.depth = 1;
            self.json.push('{');
            return Progress::More;
        }
        self.name.push(c);
        if tools.iter().any(|tool| tool.name.starts_with(&self.name)) { Progress::More } else { Progress::Stray }
    }

    fn read_in_string(&mut self, c: char, quote: char) {
        let Some(mut escape) = self.escape.take() else {
            match c {
                '\\' => self.escape = Some(String::new()),
                _ if c == quote => {
                    self.quote = None;
                    self.json.push('"');
                }
                _ => self.push_character(c),
            }
            return;
        };
        escape.push(c);
        match (escape.as_bytes()[0], escape.len()) {
            (b'x', ..3) | (b'U', ..9) => self.escape = Some(escape),
            (b'x' | b'U', _) => match u32::from_str_radix(&escape[1..], 16).ok().and_then(char::from_u32) {
                Some(c) => self.push_character(c),
                // Python would refuse it, and so will the JSON parser.
                None => self.json += "\\x",
            },
            (b'\'', _) => self.json.push('\''),
            (b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't' | b'u', _) => self.json.extend(['\\', c]),
            _ => ['\\', c].into_iter().for_each(|c| self.push_character(c)),
        }
    }

    fn push_character(&mut self, c: char) {
        self.json += &python::json_escaped(c.encode_utf8(&mut [0; 4]));
    }
}
