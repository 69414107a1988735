//! What the parsers find.

use serde_json::{Map, Value};

use crate::python;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplyEvent {
    Reasoning(String),
    Content(String),
    /// Starts the next call, to the tool of this name.
    Call(String),
    /// More of the JSON text of the latest call's arguments.
    Arguments(String),
}

/// The events of one push, with neighbours of one kind joined.
#[derive(Clone, Debug, Default)]
pub struct Events {
    pub list: Vec<ReplyEvent>,
    /// In the whole reply.
    pub calls: usize,
    pub first_call_only: bool,
}

impl Events {
    pub fn add(&mut self, event: ReplyEvent) {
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

    /// Announces a call with all its arguments, unless they are no JSON object.
    pub fn add_whole_call(&mut self, name: &str, json: &str) -> Progress {
        let Ok(arguments) = serde_json::from_str::<Map<String, Value>>(json) else { return Progress::Stray };
        self.add(ReplyEvent::Call(name.into()));
        self.add(ReplyEvent::Arguments(python::json(&arguments.into())));
        Progress::Done
    }
}

/// What a character did to the call that is being read.
pub enum Progress {
    More,
    /// It was the call's last.
    Done,
    /// It cannot be part of a call.
    Stray,
}
