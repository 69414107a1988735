//! Reads a reply in channels. Models get headers wrong in many ways, so no header is an error: it is searched for a
//! channel and a recipient, and a message with neither is content.

use std::mem::{replace, take};
use std::sync::Arc;

use super::events::{Events, Progress, ReplyEvent};
use super::json_call::JsonCall;
use super::scanner::Scanner;
use crate::formats::channels::{
    ANSWER, CALL, CHANNEL, COMMENTARY, END, MARKERS, MESSAGE, NAMESPACE, REASONING, RETURN, ROLE,
};
use crate::formats::{Reasoning, Tool};

/// A longer one is the text of a message whose header was never closed.
const MAX_HEADER: usize = 512;
const ENDS: [&str; 3] = [END, CALL, RETURN];
/// What a header may call its message.
const CONTENT_TYPES: [&str; 2] = ["json", "code"];
/// Where the next message starts. A model may quote a marker, so none counts alone.
const BOUNDARIES: &[&str] = &[
    "<|end|><|start|>",
    "<|end|><|channel|>",
    "<|end|>assistant",
    "<|call|><|start|>",
    "<|call|><|channel|>",
    "<|call|>assistant",
    "<|return|><|start|>",
    "<|start|>assistant<|channel|>",
    "<|start|>assistant to=",
    "<|channel|>final<|message|>",
];

#[derive(Clone, Debug)]
pub struct ChannelParser {
    tools: Arc<[Tool]>,
    /// Otherwise the answer follows a constraint, and all of it is text, whatever it spells.
    answer_may_end: bool,
    state: State,
    /// By [`Kind`].
    has_text: [bool; 2],
    /// The current message has given no text yet.
    is_new_message: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Reasoning,
    Content,
}

#[derive(Clone, Debug)]
enum State {
    Header(String),
    Text(Kind, Scanner),
    /// It is a call if an object follows, and otherwise text.
    Addressed {
        name: String,
        kind: Kind,
        held: String,
    },
    Arguments(Box<JsonCall>),
    AfterCall(Scanner),
}

impl ChannelParser {
    /// Without `reasoning`, the prompt ends inside the answer.
    pub fn new(reasoning: Option<Reasoning>, tools: Arc<[Tool]>, answer_may_end: bool) -> Self {
        let state = State::Header(String::new());
        let mut parser = Self { tools, answer_may_end, state, has_text: [false; 2], is_new_message: true };
        match reasoning {
            Some(Reasoning { is_open: false, .. }) => {}
            Some(_) => parser.start_text(Kind::Reasoning),
            None => parser.start_text(Kind::Content),
        }
        parser
    }

    pub(super) fn read(&mut self, c: char, events: &mut Events) {
        match &mut self.state {
            State::Header(header) => {
                header.push(c);
                let header = take(header);
                self.read_header(header, events);
            }
            State::Text(kind, scanner) => {
                let kind = *kind;
                let (text, boundary) = scanner.push(c);
                self.add_text(kind, text, events);
                boundary.into_iter().for_each(|boundary| self.next_message(boundary, events));
            }
            State::Addressed { name, held, .. } if c == '{' && held.trim().is_empty() => {
                self.state = State::Arguments(JsonCall::after_name(name, events).into());
            }
            State::Addressed { name, kind, held } => {
                held.push(c);
                if ENDS.contains(&held.trim_start()) {
                    events.add(ReplyEvent::Call(take(name)));
                    events.add(ReplyEvent::Arguments("{}".into()));
                    self.state = State::Header(String::new());
                } else if held.len() > MAX_HEADER || !ENDS.iter().any(|end| end.starts_with(held.trim_start())) {
                    let (kind, held) = (*kind, take(held));
                    self.start_text(kind);
                    self.read_all(&held, events);
                }
            }
            State::Arguments(call) => {
                let progress = call.read(c, &self.tools, events);
                if !matches!(progress, Progress::More) {
                    self.state = State::AfterCall(Scanner::new(BOUNDARIES, ""));
                }
                if matches!(progress, Progress::Stray) {
                    self.read(c, events);
                }
            }
            State::AfterCall(scanner) => {
                scanner.push(c).1.into_iter().for_each(|boundary| self.next_message(boundary, events));
            }
        }
    }

    pub(super) fn finish(mut self, events: &mut Events) {
        match replace(&mut self.state, State::Header(String::new())) {
            State::Header(header) if is_cut_short(&header) => {}
            State::Header(header) => self.add_text(kind_of(&header), text_in(&header).into(), events),
            State::Text(kind, mut scanner) => {
                let held = scanner.release();
                if !ENDS.iter().any(|end| held.starts_with(end)) && !MARKERS.iter().any(|it| held.starts_with(it)) {
                    self.add_text(kind, held, events);
                }
            }
            State::Addressed { name, .. } => events.add(ReplyEvent::Call(name)),
            State::Arguments(mut call) => call.finish(&self.tools, events),
            State::AfterCall(_) => {}
        }
    }

    fn read_all(&mut self, text: &str, events: &mut Events) {
        text.chars().for_each(|c| self.read(c, events));
    }

    /// `header` is all of it so far.
    fn read_header(&mut self, header: String, events: &mut Events) {
        let kind = kind_of(&header);
        if let Some(header) = header.strip_suffix(MESSAGE) {
            match self.recipient(header) {
                Some(name) => self.state = State::Addressed { name, kind, held: String::new() },
                None => self.start_text(kind),
            }
        } else if let Some(name) = header.strip_suffix('{').and_then(|header| self.recipient(header)) {
            self.state = State::Arguments(JsonCall::after_name(&name, events).into());
        } else if let Some(header) = ENDS.iter().find_map(|end| header.strip_suffix(end)) {
            // Free text in place of a channel is the model thinking aloud.
            let is_free_text = header.contains(CHANNEL) && channel_of(header).is_none();
            self.is_new_message = true;
            self.add_text(if is_free_text { Kind::Reasoning } else { kind }, text_in(header).into(), events);
        } else if header.len() > MAX_HEADER {
            self.start_text(kind);
            self.read_all(text_in(&header), events);
        } else {
            self.state = State::Header(header);
        }
    }

    /// The tool that a header names, on whichever channel, and before or after that.
    fn recipient(&self, header: &str) -> Option<String> {
        let words = || header.split(|c: char| c.is_whitespace() || "<>".contains(c));
        let address = words().find_map(|word| word.strip_prefix("to="));
        let address = address.or_else(|| words().find(|word| word.starts_with(NAMESPACE)))?;
        let name = address.strip_prefix(NAMESPACE).unwrap_or(address);
        // The rest of a header may stick to the name.
        let spellings = ["", COMMENTARY, REASONING, "json"].into_iter().filter_map(|rest| name.strip_suffix(rest));
        let mut declared = spellings.filter(|name| self.tools.iter().any(|tool| tool.name == *name));
        let is_tool = !self.tools.is_empty() && !["", ROLE, "user", "all"].contains(&name);
        declared.next().or(is_tool.then_some(name)).map(String::from)
    }

    fn next_message(&mut self, boundary: &str, events: &mut Events) {
        self.state = State::Header(String::new());
        self.read_all(ENDS.iter().find_map(|end| boundary.strip_prefix(end)).unwrap_or(boundary), events);
    }

    fn start_text(&mut self, kind: Kind) {
        let may_end = self.answer_may_end || kind == Kind::Reasoning;
        self.state = State::Text(kind, Scanner::new(if may_end { BOUNDARIES } else { &[] }, ""));
        self.is_new_message = true;
    }

    /// A line end parts two messages of one kind.
    fn add_text(&mut self, kind: Kind, mut text: String, events: &mut Events) {
        if text.is_empty() {
            return;
        }
        let follows_another = replace(&mut self.has_text[kind as usize], true);
        if take(&mut self.is_new_message) && follows_another {
            text.insert(0, '\n');
        }
        events.add(if kind == Kind::Reasoning { ReplyEvent::Reasoning(text) } else { ReplyEvent::Content(text) });
    }
}

fn channel_of(header: &str) -> Option<&'static str> {
    let (_, name) = header.split_once(CHANNEL)?;
    [REASONING, COMMENTARY, ANSWER].into_iter().find(|known| name.trim_start().starts_with(known))
}

fn kind_of(header: &str) -> Kind {
    if channel_of(header) == Some(REASONING) { Kind::Reasoning } else { Kind::Content }
}

/// What follows the last marker and its word, in a header that was never closed.
fn text_in(header: &str) -> &str {
    let Some(start) = MARKERS.iter().filter_map(|marker| Some(header.rfind(marker)? + marker.len())).max() else {
        return header;
    };
    let rest = header[start..].trim_start();
    let words = [ROLE, REASONING, COMMENTARY, ANSWER, "json"];
    words.iter().find_map(|word| rest.strip_prefix(word)).unwrap_or(rest).trim_start()
}

/// Whether this is only the start of a header that is in order.
fn is_cut_short(header: &str) -> bool {
    let rest = text_in(header).trim();
    let begins = |part: &str, words: &[&str]| words.iter().any(|word| word.starts_with(part));
    if let Some(address) = rest.strip_prefix("to=") {
        return address.split_once(char::is_whitespace).is_none_or(|(_, kind)| begins(kind, &CONTENT_TYPES));
    }
    let is_in_word = begins(rest, &[ROLE, REASONING, COMMENTARY, ANSWER, "to="]) || begins(rest, &CONTENT_TYPES);
    begins(header, &[" to="]) || header.contains("<|") && is_in_word
}
