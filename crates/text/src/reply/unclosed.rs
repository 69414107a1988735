//! Finds the calls of a model that goes from its reasoning to a call without closing the reasoning.
//!
//! A model may also draft a call while it reasons. So calls there are held back, and count only if the reply ends with
//! them. If anything else follows, they were reasoning.

use std::mem::take;

use super::calls::CallParser;
use super::events::{Events, ReplyEvent};

#[derive(Clone, Debug)]
pub struct UnclosedCalls {
    fresh: CallParser,
    parser: CallParser,
    /// What the parser has found in `held`.
    found: Events,
    held: String,
}

impl UnclosedCalls {
    pub fn new(parser: &CallParser) -> Self {
        let fresh = parser.after_text();
        Self { parser: fresh.clone(), fresh, found: Events::default(), held: String::new() }
    }

    /// Takes more of the reasoning, and returns what is now known to be no call.
    pub fn push(&mut self, text: &str) -> String {
        let mut reasoning = String::new();
        for c in text.chars() {
            self.held.push(c);
            self.parser.read(c, &mut self.found);
            match self.found.list.last() {
                Some(ReplyEvent::Content(_)) if self.found.calls > 0 => reasoning += &self.release(),
                // With no call before it, content is the start of what is held.
                Some(ReplyEvent::Content(content)) => {
                    reasoning.extend(self.held.drain(..content.len()));
                    self.found.list.clear();
                }
                _ => {}
            }
        }
        reasoning
    }

    /// Gives up what is held, as reasoning.
    pub fn release(&mut self) -> String {
        self.parser = self.fresh.clone();
        self.found = Events::default();
        take(&mut self.held)
    }

    /// The reply has ended inside its reasoning.
    pub fn finish(mut self, events: &mut Events) {
        self.parser.finish(&mut self.found);
        if self.found.calls == 0 {
            return events.add(ReplyEvent::Reasoning(self.held));
        }
        self.found.list.into_iter().for_each(|event| events.add(event));
    }
}
