//! Reads one call in GLM's tags, up to and with its `</tool_call>`, and writes its arguments as JSON.

use std::mem::take;

use serde_json::Value;

use super::events::{Events, Progress, ReplyEvent};
use super::scanner::Scanner;
use super::typing::typed;
use crate::formats::{KEY_TAGS, Tool, VALUE_TAGS, is_free_text};
use crate::python;

/// For a name, a key, or the space between two tags.
const MAX_WORD: usize = 256;
const CALL_END: &str = "</tool_call>";
/// What may follow the name or a value.
const FOLLOWERS: [&str; 2] = [KEY_TAGS[0], CALL_END];

#[derive(Clone, Debug, Default)]
pub struct KeyedCall {
    stage: Stage,
    /// What has been read in this stage, but for a value's text.
    text: String,
    name: String,
    is_named: bool,
    key: String,
    /// The value so far. Absent for a plain string, which streams.
    held: Option<String>,
}

#[derive(Clone, Debug, Default)]
enum Stage {
    #[default]
    Name,
    Key,
    BeforeValue,
    Value(Scanner),
    /// A value may quote its closing tag, so that counts only if one of [`FOLLOWERS`] comes next.
    PossibleEnd,
}

impl KeyedCall {
    pub fn is_named(&self) -> bool {
        self.is_named
    }

    pub(super) fn read(&mut self, c: char, tools: &[Tool], events: &mut Events) -> Progress {
        if let Stage::Value(scanner) = &mut self.stage {
            let (text, end) = scanner.push(c);
            self.add_to_value(&text, events);
            if end.is_some() {
                self.stage = Stage::PossibleEnd;
            }
            return Progress::More;
        }
        self.text.push(c);
        let is_short = self.text.len() <= MAX_WORD;
        let is_start_of =
            |tags: &[&str], text: &str| is_short && tags.iter().any(|tag| tag.starts_with(text.trim_start()));
        match self.stage {
            Stage::Name => {
                let text = self.text.trim_start();
                let (name, tag) =
                    text.split_at(text.find(|c: char| c == '<' || c.is_whitespace()).unwrap_or(text.len()));
                if !is_start_of(&FOLLOWERS, tag) || name.contains(['{', '(', '"']) || name.is_empty() && !tag.is_empty()
                {
                    return Progress::Stray;
                }
                if FOLLOWERS.contains(&tag.trim_start()) {
                    self.name = name.into();
                    self.is_named = true;
                    events.add(ReplyEvent::Call(self.name.clone()));
                    events.add(ReplyEvent::Arguments("{".into()));
                    return self.after_follower("", events);
                }
            }
            Stage::Key if self.text.ends_with(KEY_TAGS[1]) => {
                self.key = take(&mut self.text).trim_end_matches(KEY_TAGS[1]).trim().into();
                self.stage = Stage::BeforeValue;
            }
            Stage::Key if is_short => {}
            Stage::BeforeValue if self.text.trim_start() == VALUE_TAGS[0] => {
                let streams = is_free_text(&self.schema(tools)["properties"][&self.key]);
                let quote = if streams { "\"" } else { "" };
                events.add(ReplyEvent::Arguments(format!("{}: {quote}", Value::from(self.key.as_str()))));
                self.held = (!streams).then(String::new);
                self.resume_value();
            }
            Stage::BeforeValue if is_start_of(&VALUE_TAGS[..1], &self.text) => {}
            Stage::PossibleEnd if FOLLOWERS.contains(&self.text.trim_start()) => {
                self.end_value(tools, events);
                return self.after_follower(", ", events);
            }
            Stage::PossibleEnd if is_start_of(&FOLLOWERS, &self.text) => {}
            Stage::PossibleEnd => {
                let after = self.resume_value();
                self.add_to_value(VALUE_TAGS[1], events);
                return after.chars().fold(Progress::More, |_, c| self.read(c, tools, events));
            }
            // The arguments stay open, so that what was read of them cannot pass for all.
            Stage::Key | Stage::BeforeValue | Stage::Value(_) => return Progress::Stray,
        }
        Progress::More
    }

    /// A reply that ends just after a value's closing tag has ended the value.
    pub(super) fn finish(&mut self, tools: &[Tool], events: &mut Events) {
        if matches!(self.stage, Stage::PossibleEnd) {
            self.end_value(tools, events);
        }
    }

    fn after_follower(&mut self, comma: &str, events: &mut Events) -> Progress {
        let is_last = take(&mut self.text).ends_with(CALL_END);
        events.add(ReplyEvent::Arguments(if is_last { "}" } else { comma }.into()));
        self.stage = Stage::Key;
        if is_last { Progress::Done } else { Progress::More }
    }

    /// Returns the text of the stage that it leaves.
    fn resume_value(&mut self) -> String {
        self.stage = Stage::Value(Scanner::new(&VALUE_TAGS[1..], ""));
        take(&mut self.text)
    }

    fn add_to_value(&mut self, text: &str, events: &mut Events) {
        match &mut self.held {
            Some(held) => held.push_str(text),
            None => events.add(ReplyEvent::Arguments(python::json_escaped(text))),
        }
    }

    fn end_value(&mut self, tools: &[Tool], events: &mut Events) {
        let rest = self.held.take().map_or("\"".into(), |text| typed(text, &self.key, self.schema(tools)).to_string());
        events.add(ReplyEvent::Arguments(rest));
    }

    fn schema<'a>(&self, tools: &'a [Tool]) -> &'a Value {
        tools.iter().find(|tool| tool.name == self.name).map_or(&Value::Null, |tool| &tool.parameters)
    }
}
