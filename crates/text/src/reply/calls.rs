//! Finds tool calls in the answer. Text that only looked like the start of a call is given back as content.

use std::mem::take;
use std::sync::Arc;

use super::bare_keys_call::BareKeysCall;
use super::events::{Events, Progress, ReplyEvent};
use super::json_call::JsonCall;
use super::keyed_call::KeyedCall;
use super::python_call::PythonCall;
use super::scanner::Scanner;
use super::tagged_call::TaggedCall;
use crate::formats::{Body, MISTRAL_OPENER, Tool, ToolFormat};

const SPACE: &str = " \t\r\n";
/// A name, a call id and their markers together.
const MAX_HEAD: usize = 256;

#[derive(Clone, Debug)]
pub struct CallParser {
    format: &'static ToolFormat,
    tools: Arc<[Tool]>,
    /// Otherwise a call counts only at the start of the answer, which is JSON that may quote a marker.
    calls_in_text: bool,
    state: State,
    /// The text since the last content or call. It is content unless a call comes of it.
    pending: String,
    /// A marker led here. Without one, only a call to a known tool counts.
    marked: bool,
    in_list: bool,
    any_content: bool,
}

#[derive(Clone, Debug)]
enum State {
    Text(Scanner),
    /// Where a call may start: after a marker, or after another call.
    Between,
    /// What stands before the arguments of a [`Body::NameThenJson`].
    Head(String),
    Json(JsonCall),
    Tagged(TaggedCall),
    Python(PythonCall),
    Keyed(KeyedCall),
    BareKeys(BareKeysCall),
    /// The start of one of the format's closers.
    Closer(String),
}

impl State {
    fn text(format: &ToolFormat) -> Self {
        Self::Text(Scanner::new(format.openers, SPACE))
    }
}

impl CallParser {
    pub fn new(format: &'static ToolFormat, tools: Arc<[Tool]>, calls_in_text: bool) -> Self {
        let state = if format.opener_is_optional { State::Between } else { State::text(format) };
        let pending = String::new();
        Self { format, tools, calls_in_text, state, pending, marked: false, in_list: false, any_content: false }
    }

    /// A parser for the middle of a text, where only a marker starts a call.
    pub(super) fn after_text(&self) -> Self {
        Self { state: State::text(self.format), ..Self::new(self.format, self.tools.clone(), true) }
    }

    pub(super) fn read(&mut self, c: char, events: &mut Events) {
        let calls = events.calls;
        let (progress, named) = match &mut self.state {
            State::Text(scanner) => {
                let (text, marker) = scanner.push(c);
                self.pending = if marker.is_some() { scanner.release() } else { String::new() };
                self.content(text, events);
                return marker.into_iter().for_each(|marker| self.open(marker, events));
            }
            State::Json(call) => (call.read(c, &self.tools, events), call.is_named()),
            State::Tagged(call) => (call.read(c, &self.tools, events), call.is_named()),
            State::Python(call) => (call.read(c, &self.tools, events), events.calls > calls),
            State::Keyed(call) => (call.read(c, &self.tools, events), call.is_named()),
            State::BareKeys(call) => (call.read(c, events), events.calls > calls),
            State::Closer(seen) => {
                seen.push(c);
                let closers = self.format.closers;
                if closers.contains(&seen.as_str()) {
                    self.pending.clear();
                    if closers.last() == Some(&seen.as_str()) {
                        return self.resume_text(events);
                    }
                    self.state = State::Between;
                    return;
                }
                (
                    if closers.iter().any(|closer| closer.starts_with(&*seen)) {
                        Progress::More
                    } else {
                        Progress::Stray
                    },
                    false,
                )
            }
            State::Head(_) => (self.head(c, events), events.calls > calls),
            State::Between if c == ']' && self.in_list && calls > 0 => {
                self.in_list = false;
                self.pending.clear();
                return;
            }
            State::Between => (self.between(c, events), false),
        };
        self.pending.push(c);
        if named {
            self.pending.clear();
        }
        match progress {
            Progress::More => {}
            // It has read its closer.
            Progress::Done if matches!(self.state, State::Keyed(_)) => self.resume_text(events),
            Progress::Done if named => {
                if let State::Tagged(mut call) = std::mem::replace(&mut self.state, State::Between) {
                    call.take_unread().chars().for_each(|c| self.read(c, events));
                }
            }
            Progress::Stray if named => {
                self.state = State::Between;
                self.read(c, events);
            }
            Progress::Done | Progress::Stray => self.resume_text(events),
        }
    }

    /// What is left of a call that was cut short before its name is content, unless other calls came first.
    pub(super) fn finish(mut self, events: &mut Events) {
        if let State::Tagged(call) = &mut self.state {
            call.announce(events);
        }
        let rest = match &mut self.state {
            State::Text(scanner) => scanner.release(),
            State::Json(call) if call.is_named() => return call.finish(&self.tools, events),
            State::Tagged(call) if call.is_named() => return call.finish(&self.tools, events),
            State::Keyed(call) if call.is_named() => return call.finish(&self.tools, events),
            // It was never announced, and may be no call at all.
            State::Python(_) | State::BareKeys(_) => take(&mut self.pending),
            _ if events.calls > 0 => return,
            _ => take(&mut self.pending),
        };
        if events.calls == 0 || !rest.trim().is_empty() {
            self.content(rest, events);
        }
    }

    fn open(&mut self, marker: &str, events: &mut Events) {
        if self.any_content && !self.calls_in_text {
            let quoted = take(&mut self.pending);
            return self.content(quoted, events);
        }
        self.marked = true;
        self.state = match self.format.body {
            Body::Tagged => State::Tagged(TaggedCall::new(marker)),
            Body::Keyed { .. } => State::Keyed(KeyedCall::default()),
            Body::BareKeys => State::BareKeys(BareKeysCall::default()),
            Body::Json { .. } | Body::NameThenJson { .. } | Body::Python => State::Between,
        };
    }

    fn between(&mut self, c: char, events: &mut Events) -> Progress {
        let after_call = events.calls > 0;
        let is_python = self.format.body == Body::Python;
        // Mistral's models write both of their formats, whichever their template shows.
        let has_heads =
            matches!(self.format.body, Body::NameThenJson { .. }) || self.format.openers == [MISTRAL_OPENER];
        let follows_opener = self.format.openers.iter().any(|opener| self.pending.ends_with(opener));
        match c {
            '{' if !is_python => self.state = State::Json(JsonCall::new(self.marked)),
            _ if has_heads && follows_opener && !"[,;".contains(c) && !c.is_whitespace() => {
                self.state = State::Head(c.into())
            }
            _ if after_call && self.format.closers.iter().any(|closer| closer.starts_with(c)) => {
                self.state = State::Closer(c.into());
            }
            '[' if !self.in_list => self.in_list = true,
            ',' | ';' if after_call => {}
            _ if c.is_whitespace() => {}
            _ if is_python && self.in_list => {
                let mut call = PythonCall::default();
                let progress = call.read(c, &self.tools, events);
                self.state = State::Python(call);
                return progress;
            }
            _ => return Progress::Stray,
        }
        Progress::More
    }

    fn head(&mut self, c: char, events: &mut Events) -> Progress {
        let State::Head(head) = &mut self.state else { return Progress::Stray };
        let (before, between) = match self.format.body {
            Body::NameThenJson { before, between } => (before, between),
            _ => (&[][..], &[][..]),
        };
        let entries = self.format.start.iter().chain(before);
        let rest = entries.fold(head.as_str(), |rest, entry| rest.trim_start().strip_prefix(entry).unwrap_or(rest));
        let rest = rest.trim_start();
        let (name, tail) =
            rest.split_at(rest.find(|c: char| "[<".contains(c) || c.is_whitespace()).unwrap_or(rest.len()));
        let may_be_space = head.ends_with([']', '>']) || between.concat().starts_with(&format!("{tail}{c}"));
        if c == '{' && !name.is_empty() {
            self.state = State::Json(JsonCall::after_name(name, events));
        } else if c != '{' && head.len() < MAX_HEAD && (!c.is_whitespace() || may_be_space) {
            head.push(c);
        } else {
            return Progress::Stray;
        }
        Progress::More
    }

    /// Reads the pending text again as plain text, but for the marker that led nowhere.
    fn resume_text(&mut self, events: &mut Events) {
        let mut pending = take(&mut self.pending);
        let opener = self.format.openers.iter().find(|opener| pending.trim_start().starts_with(**opener));
        if let Some(opener) = opener {
            let rest = pending.split_off(pending.len() - pending.trim_start().len() + opener.len());
            self.content(std::mem::replace(&mut pending, rest), events);
        }
        self.state = State::text(self.format);
        self.marked = false;
        self.in_list = false;
        pending.chars().for_each(|c| self.read(c, events));
    }

    fn content(&mut self, text: String, events: &mut Events) {
        self.any_content |= !text.is_empty();
        events.add(ReplyEvent::Content(text));
    }
}
