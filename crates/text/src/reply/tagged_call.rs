//! Reads one call in Qwen3-Coder's tags, and writes its arguments as JSON.

use std::mem::take;

use serde_json::Value;

use super::events::{Events, Progress, ReplyEvent};
use super::scanner::Scanner;
use super::typing::typed;
use crate::formats::{Tool, VALUE_ENDS, is_free_text};
use crate::python;

const MAX_TAG: usize = 256;

#[derive(Clone, Debug)]
pub struct TaggedCall {
    /// The tag being read.
    tag: String,
    /// A name that is held until a call's tag follows it. With anything else there, the call would lose its arguments.
    name: Option<String>,
    is_named: bool,
    /// The index of the tool, if the name is a known one.
    tool: Option<usize>,
    parameter: Option<Parameter>,
    any_parameter: bool,
    unread: String,
}

#[derive(Clone, Debug)]
struct Parameter {
    name: String,
    scanner: Scanner,
    /// A value starts on the line after its tag.
    started: bool,
    /// The value so far. Absent for a plain string, which streams.
    held: Option<String>,
    /// One of [`VALUE_ENDS`] and what has followed it, until that shows whether the value has ended.
    possible_end: Option<(&'static str, String)>,
}

impl Parameter {
    fn add(&mut self, mut text: String, events: &mut Events) {
        if !text.is_empty() && !std::mem::replace(&mut self.started, true) && text.starts_with('\n') {
            text.remove(0);
        }
        match &mut self.held {
            Some(held) => held.push_str(&text),
            None => events.add(ReplyEvent::Arguments(python::json_escaped(&text))),
        }
    }
}

/// Whether a marker ends a value, given the text after it, or none if it is too early to tell. A value may quote any of
/// the tags, so one counts only where the call goes on as a call should.
fn is_end(marker: &str, after: &str, tool: Option<&Tool>) -> Option<bool> {
    if after.len() > MAX_TAG {
        return Some(false);
    }
    let followers: &[&str] = match marker.trim_start() {
        "<parameter=" => {
            let (name, _) = after.split_once(['>', '\n'])?;
            return Some(
                after.ends_with('>') && tool.is_some_and(|tool| tool.parameters["properties"].get(name).is_some()),
            );
        }
        "</function>" => &["</tool_call>"],
        _ => &["<parameter=", "</function>", "</tool_call>"],
    };
    let next = after.trim_start();
    match followers.iter().find(|follower| follower.starts_with(next)) {
        Some(follower) => (*follower == next).then_some(true),
        None => Some(false),
    }
}

impl TaggedCall {
    /// `marker` is what started the call, which is its first tag if the model left `<tool_call>` out.
    pub fn new(marker: &str) -> Self {
        let tag = if marker.ends_with('>') { String::new() } else { marker.into() };
        Self {
            tag,
            name: None,
            is_named: false,
            tool: None,
            parameter: None,
            any_parameter: false,
            unread: String::new(),
        }
    }

    pub fn is_named(&self) -> bool {
        self.is_named
    }

    /// Announces the call, if its name is still held.
    pub(super) fn announce(&mut self, events: &mut Events) {
        if let Some(name) = self.name.take() {
            self.is_named = true;
            events.add(ReplyEvent::Call(name));
            events.add(ReplyEvent::Arguments("{".into()));
        }
    }

    pub(super) fn read(&mut self, c: char, tools: &[Tool], events: &mut Events) -> Progress {
        let Some(parameter) = &mut self.parameter else { return self.read_tag(c, tools, events) };
        let Some((marker, after)) = &mut parameter.possible_end else {
            let (text, marker) = parameter.scanner.push(c);
            parameter.add(text, events);
            parameter.possible_end = marker.map(|marker| (marker, String::new()));
            return Progress::More;
        };
        after.push(c);
        match is_end(marker, after, self.tool.map(|index| &tools[index])) {
            None => Progress::More,
            Some(true) => self.end_value(tools, events),
            Some(false) => {
                // The marker was part of the value, but a real one may start just after it.
                let after = take(after);
                let marker = parameter.scanner.release();
                parameter.possible_end = None;
                parameter.add(marker, events);
                after.chars().fold(Progress::More, |_, c| self.read(c, tools, events))
            }
        }
    }

    /// A reply that ends just after a value's closing tag has ended the value.
    pub(super) fn finish(&mut self, tools: &[Tool], events: &mut Events) {
        if self.parameter.as_ref().is_some_and(|parameter| parameter.possible_end.is_some()) {
            self.end_value(tools, events);
        }
    }

    /// Closes the value at its possible end, and reads the tags that were held back.
    fn end_value(&mut self, tools: &[Tool], events: &mut Events) -> Progress {
        let Some(Parameter { name, held, possible_end: Some((marker, after)), .. }) = self.parameter.take() else {
            return Progress::More;
        };
        let rest = held.map_or("\"".into(), |text| typed(text, &name, self.schema(tools)).to_string());
        events.add(ReplyEvent::Arguments(rest));
        let mut tags = marker.chars().chain(after.chars());
        let end = tags.find_map(|c| Some(self.read_tag(c, tools, events)).filter(|it| !matches!(it, Progress::More)));
        self.unread = tags.collect();
        end.unwrap_or(Progress::More)
    }

    /// What followed the call, and had to be read to see that it had ended.
    pub(super) fn take_unread(&mut self) -> String {
        take(&mut self.unread)
    }

    fn schema<'a>(&self, tools: &'a [Tool]) -> &'a Value {
        self.tool.map_or(&Value::Null, |index| &tools[index].parameters)
    }

    fn read_tag(&mut self, c: char, tools: &[Tool], events: &mut Events) -> Progress {
        if self.tag.is_empty() && c.is_whitespace() {
            return Progress::More;
        }
        self.tag.push(c);
        if !self.tag.starts_with('<') || self.tag.len() > MAX_TAG || c == '\n' {
            return self.close(Progress::Stray, events);
        }
        if c != '>' {
            return Progress::More;
        }
        let tag = take(&mut self.tag);
        if tag.starts_with("<parameter=") || ["</function>", "</tool_call>"].contains(&tag.as_str()) {
            self.announce(events);
        }
        match tag[1..tag.len() - 1].split_once('=') {
            Some(("function", name)) if !self.is_named && self.name.is_none() && !name.is_empty() => {
                self.tool = tools.iter().position(|tool| tool.name == name);
                self.name = Some(name.into());
            }
            _ if !self.is_named => return Progress::Stray,
            Some(("parameter", name)) => {
                let streams = is_free_text(&self.schema(tools)["properties"][name]);
                let comma = if std::mem::replace(&mut self.any_parameter, true) { ", " } else { "" };
                let quote = if streams { "\"" } else { "" };
                events.add(ReplyEvent::Arguments(format!("{comma}{}: {quote}", Value::from(name))));
                let scanner = Scanner::new(VALUE_ENDS, "");
                let held = (!streams).then(String::new);
                self.parameter =
                    Some(Parameter { name: name.into(), scanner, started: false, held, possible_end: None });
            }
            _ if tag == "</parameter>" => {}
            _ => return self.close(Progress::Done, events),
        }
        Progress::More
    }

    fn close(&self, progress: Progress, events: &mut Events) -> Progress {
        if self.is_named() {
            events.add(ReplyEvent::Arguments("}".into()));
        }
        progress
    }
}
