//! Reads one call written as a JSON object. Its arguments stream out as the model wrote them, but for a repair.

use std::mem::take;

use serde_json::Value;

use super::events::{Events, Progress, ReplyEvent};
use super::repair::{JsonRepair, repaired};
use crate::formats::Tool;

/// Starts just inside the object's opening brace.
#[derive(Clone, Debug, Default)]
pub struct JsonCall {
    /// Without a marker before it, an object is a call only if it has arguments and names a known tool.
    marked: bool,
    /// The call has no object around its arguments, so it ends with them.
    bare: bool,
    repair: JsonRepair,
    /// Brackets open inside the current value.
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// The current member's key, once its colon has come.
    key: Option<String>,
    /// The key or the value being read.
    text: String,
    name: Option<String>,
    /// Arguments that could not be streamed, because they came before the name or inside a string.
    arguments: Option<String>,
    /// The keys and values of the members that are neither the name nor the arguments.
    others: Vec<(String, String)>,
    named: bool,
    streamed: bool,
}

impl JsonCall {
    pub fn new(marked: bool) -> Self {
        Self { marked, ..Self::default() }
    }

    /// A call whose name stood apart, just inside the opening brace of its arguments.
    pub(super) fn after_name(name: &str, events: &mut Events) -> Self {
        events.add(ReplyEvent::Call(name.into()));
        events.add(ReplyEvent::Arguments("{".into()));
        Self { bare: true, depth: 1, key: Some("arguments".into()), named: true, streamed: true, ..Self::default() }
    }

    /// Whether the call has been announced, after which it cannot become content.
    pub fn is_named(&self) -> bool {
        self.named
    }

    pub(super) fn read(&mut self, c: char, tools: &[Tool], events: &mut Events) -> Progress {
        let text = self.repair.push(c, self.depth > 0);
        self.read_repaired(&text, tools, events)
    }

    /// What a repair holds back lies inside a value, so only the last character can end the call.
    fn read_repaired(&mut self, text: &str, tools: &[Tool], events: &mut Events) -> Progress {
        text.chars().fold(Progress::More, |_, c| self.read_json(c, tools, events))
    }

    fn read_json(&mut self, c: char, tools: &[Tool], events: &mut Events) -> Progress {
        let outside = !self.in_string && self.depth == 0;
        match c {
            _ if self.in_string => {
                self.in_string = self.escaped || c != '"';
                self.escaped = !self.escaped && c == '\\';
            }
            '"' => self.in_string = true,
            ':' if outside && self.key.is_none() => {
                let Ok(key) = serde_json::from_str(&take(&mut self.text)) else { return Progress::Stray };
                self.key = Some(key);
                self.announce(tools, events);
                return self.prospects(tools);
            }
            ',' if outside => {
                self.end_member(tools, events);
                return self.prospects(tools);
            }
            '}' if outside => return self.end(Progress::Done, tools, events),
            // Models sometimes leave the last brace out, and go on to the end of the list or the closing marker.
            '<' => return self.end(Progress::Stray, tools, events),
            ']' if outside => return self.end(Progress::Stray, tools, events),
            _ if outside && c.is_whitespace() => return Progress::More,
            _ if self.key.is_none() => return Progress::Stray,
            '{' | '[' => self.depth += 1,
            '}' | ']' => self.depth -= 1,
            _ => {}
        }

        let starts_arguments = outside && c == '{' && self.in_arguments() && self.named && !self.streamed;
        if starts_arguments || (self.streamed && self.in_arguments() && self.text.is_empty() && !outside) {
            self.streamed = true;
            events.add(ReplyEvent::Arguments(c.into()));
        } else {
            self.text.push(c);
        }
        if self.bare && self.depth == 0 { Progress::Done } else { Progress::More }
    }

    /// Sends any arguments that are still held, when the reply ends inside the call.
    pub(super) fn finish(&mut self, tools: &[Tool], events: &mut Events) {
        let held = self.repair.finish();
        self.read_repaired(&held, tools, events);
        if !self.streamed {
            events.add(ReplyEvent::Arguments(self.arguments.take().unwrap_or_default()));
        }
    }

    /// Gives up early on an answer that is plain JSON, so that it streams.
    fn prospects(&self, tools: &[Tool]) -> Progress {
        let odd_key = !self.in_arguments() && !matches!(self.key.as_deref(), None | Some("name" | "type"));
        let odd_name = self.name.as_ref().is_some_and(|name| tools.iter().all(|tool| tool.name != *name));
        if !self.marked && !self.named && (odd_key || odd_name) { Progress::Stray } else { Progress::More }
    }

    fn in_arguments(&self) -> bool {
        matches!(self.key.as_deref(), Some("arguments" | "parameters"))
    }

    fn end_member(&mut self, tools: &[Tool], events: &mut Events) {
        let text = take(&mut self.text);
        let string = serde_json::from_str::<String>(&text).ok();
        if self.in_arguments() {
            self.arguments = Some(string.map_or(text, |string| repaired(&string)));
        } else if self.key.as_deref() == Some("name") {
            self.name = string;
        } else if let Some(key) = self.key.take() {
            self.others.push((key, text));
        }
        self.key = None;
        self.announce(tools, events);
    }

    fn announce(&mut self, tools: &[Tool], events: &mut Events) {
        let Some(name) = self.name.as_ref().filter(|name| !self.named && !name.is_empty()) else { return };
        let has_arguments = self.in_arguments() || self.arguments.is_some();
        if self.marked || (has_arguments && tools.iter().any(|tool| tool.name == *name)) {
            self.named = true;
            events.add(ReplyEvent::Call(name.clone()));
        }
    }

    fn end(&mut self, progress: Progress, tools: &[Tool], events: &mut Events) -> Progress {
        self.end_member(tools, events);
        if self.named && !self.streamed {
            let arguments = self.arguments.take().filter(|text| !text.is_empty() && text != "null");
            events.add(ReplyEvent::Arguments(arguments.unwrap_or_else(|| self.misplaced_arguments(tools))));
        }
        progress
    }

    /// Those of a call without `arguments`. Models put them beside the name, or under a key such as `input`.
    fn misplaced_arguments(&self, tools: &[Tool]) -> String {
        let tool = tools.iter().find(|tool| Some(&tool.name) == self.name.as_ref());
        let is_parameter = |key: &str| tool.is_some_and(|tool| tool.parameters["properties"].get(key).is_some());
        let is_argument = |key: &str| is_parameter(key) || !["type", "id"].contains(&key);
        let members: Vec<_> = self.others.iter().filter(|(key, _)| is_argument(key)).collect();
        match members[..] {
            [(key, value)] if value.starts_with('{') && !is_parameter(key) => value.clone(),
            _ => {
                let written = members.iter().map(|(key, value)| format!("{}: {value}", Value::from(key.as_str())));
                format!("{{{}}}", written.collect::<Vec<_>>().join(", "))
            }
        }
    }
}
