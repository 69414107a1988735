//! What the parsers find.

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
}

/// What a character did to the call that is being read.
pub enum Progress {
    More,
    /// It was the call's last.
    Done,
    /// It cannot be part of a call.
    Stray,
}
