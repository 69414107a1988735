//! Splits a reply into reasoning, content and tool calls.
//!
//! Every parser here takes one character at a time and never looks ahead, so where the text was cut into pieces
//! cannot change the result.

mod calls;
mod formats;
mod json_call;
mod scanner;
mod tagged_call;
mod tools;

pub use formats::{Formats, Plan, ToolChoice, Wanted};
pub use tagged_call::VALUE_ENDS;
pub use tools::{Tool, ToolFormat, is_free_text, other_keyword};

use calls::CallParser;
use scanner::Scanner;

pub const THINK: &str = "<think>";
pub const THINK_END: &str = "</think>";

/// Where the prompt leaves the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reasoning {
    Off,
    /// The reply may open with reasoning.
    Possible,
    /// The prompt has opened it already.
    Open,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplyEvent {
    Reasoning(String),
    Content(String),
    /// Starts the next call, to the tool of this name.
    Call(String),
    /// More of the JSON text of the latest call's arguments.
    Arguments(String),
}

/// The default parser finds nothing but content.
#[derive(Clone, Debug, Default)]
pub struct ReplyParser {
    stage: Stage,
    /// Line ends next to a reasoning marker are layout, not text.
    after_marker: bool,
    calls: Option<CallParser>,
    events: Events,
}

#[derive(Clone, Debug, Default)]
enum Stage {
    /// All that has come so far, which may yet open the reasoning.
    Start(String),
    Reasoning(Scanner),
    #[default]
    Answer,
}

impl ReplyParser {
    fn new(reasoning: Reasoning, calls: Option<CallParser>, parallel_calls: bool) -> Self {
        let stage = match reasoning {
            Reasoning::Off => Stage::Answer,
            Reasoning::Possible => Stage::Start(String::new()),
            Reasoning::Open => Stage::reasoning(),
        };
        let events = Events { first_call_only: !parallel_calls, ..Events::default() };
        Self { stage, after_marker: false, calls, events }
    }

    pub fn push(&mut self, text: &str) -> Vec<ReplyEvent> {
        text.chars().for_each(|c| self.read(c));
        std::mem::take(&mut self.events.list)
    }

    /// Releases whatever is held back, at the end of the reply.
    pub fn finish(&mut self) -> Vec<ReplyEvent> {
        match std::mem::take(&mut self.stage) {
            Stage::Start(held) => held.chars().for_each(|c| self.read(c)),
            Stage::Reasoning(mut scanner) => self.events.add(ReplyEvent::Reasoning(scanner.release())),
            Stage::Answer => {}
        }
        if let Some(calls) = self.calls.take() {
            calls.finish(&mut self.events);
        }
        std::mem::take(&mut self.events.list)
    }

    fn read(&mut self, c: char) {
        self.after_marker &= c == '\n';
        match &mut self.stage {
            _ if self.after_marker => {}
            Stage::Start(held) => {
                held.push(c);
                if held.trim_start() == THINK {
                    (self.stage, self.after_marker) = (Stage::reasoning(), true);
                } else if !THINK.starts_with(held.trim_start()) || held.len() > 4 * THINK.len() {
                    let held = std::mem::take(held);
                    self.stage = Stage::Answer;
                    held.chars().for_each(|c| self.read(c));
                }
            }
            Stage::Reasoning(scanner) => {
                let (text, marker) = scanner.push(c);
                self.events.add(ReplyEvent::Reasoning(text));
                if marker.is_some() {
                    (self.stage, self.after_marker) = (Stage::Answer, true);
                }
            }
            Stage::Answer => match &mut self.calls {
                Some(calls) => calls.read(c, &mut self.events),
                None => self.events.add(ReplyEvent::Content(c.into())),
            },
        }
    }
}

impl Stage {
    fn reasoning() -> Self {
        Self::Reasoning(Scanner::new(&[THINK_END], "\n"))
    }
}

/// The events of one push, with neighbours of one kind joined.
#[derive(Clone, Debug, Default)]
struct Events {
    list: Vec<ReplyEvent>,
    /// In the whole reply.
    calls: usize,
    first_call_only: bool,
}

impl Events {
    fn add(&mut self, event: ReplyEvent) {
        use ReplyEvent::{Arguments, Call, Content, Reasoning};
        self.calls += usize::from(matches!(event, Call(_)));
        match (self.list.last_mut(), &event) {
            (_, Call(_) | Arguments(_)) if self.first_call_only && self.calls > 1 => {}
            (_, Reasoning(text) | Content(text) | Arguments(text)) if text.is_empty() => {}
            (Some(Reasoning(text)), Reasoning(more))
            | (Some(Content(text)), Content(more))
            | (Some(Arguments(text)), Arguments(more)) => text.push_str(more),
            _ => self.list.push(event),
        }
    }
}

/// What a character did to the call that is being read.
enum Progress {
    More,
    /// It was the call's last.
    Done,
    /// It cannot be part of a call.
    Stray,
}
