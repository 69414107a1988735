//! Splits a reply into reasoning, content and tool calls.
//!
//! Every parser here takes one character at a time and never looks ahead, so where the text was cut into pieces
//! cannot change the result.

mod answer_tags;
mod bare_keys_call;
mod calls;
mod channels;
mod events;
mod json_call;
mod keyed_call;
mod python_call;
mod reasoning;
mod repair;
mod scanner;
mod stopping;
mod tagged_call;
mod typing;
mod unclosed;

use std::mem::take;

use crate::formats::Reasoning;
use answer_tags::AnswerTags;
pub use calls::CallParser;
pub use channels::ChannelParser;
use events::Events;
pub use events::ReplyEvent;
use reasoning::{Part, ReasoningSplitter};
pub use stopping::ContentStops;
use unclosed::UnclosedCalls;

/// The default parser finds nothing but content.
#[derive(Clone, Debug, Default)]
pub struct ReplyParser {
    reasoning: Option<ReasoningSplitter>,
    /// Absent once the reasoning has closed.
    unclosed_calls: Option<UnclosedCalls>,
    answer_tags: Option<AnswerTags>,
    calls: Option<CallParser>,
    /// It stands in for all the others.
    channels: Option<ChannelParser>,
    events: Events,
}

impl ReplyParser {
    pub(crate) fn new(reasoning: Option<Reasoning>, calls: Option<CallParser>, parallel_calls: bool) -> Self {
        Self {
            reasoning: reasoning.map(ReasoningSplitter::new),
            unclosed_calls: reasoning.and(calls.as_ref()).map(UnclosedCalls::new),
            answer_tags: reasoning.and_then(|reasoning| reasoning.format.answer_tags).map(AnswerTags::new),
            calls,
            channels: None,
            events: Events { first_call_only: !parallel_calls, ..Events::default() },
        }
    }

    pub(crate) fn of_channels(channels: ChannelParser, parallel_calls: bool) -> Self {
        Self { channels: Some(channels), ..Self::new(None, None, parallel_calls) }
    }

    pub fn push(&mut self, text: &str) -> Vec<ReplyEvent> {
        for c in text.chars() {
            if let Some(channels) = &mut self.channels {
                channels.read(c, &mut self.events);
                continue;
            }
            let part = self.reasoning.as_mut().map_or_else(|| Part::Answer(c.into()), |splitter| splitter.push(c));
            self.read(part);
        }
        take(&mut self.events.list)
    }

    /// Releases whatever is held back, at the end of the reply.
    pub fn finish(&mut self) -> Vec<ReplyEvent> {
        if let Some(part) = self.reasoning.as_mut().map(ReasoningSplitter::finish) {
            self.read(part);
        }
        if let Some(calls) = self.unclosed_calls.take() {
            calls.finish(&mut self.events);
        }
        if let Some(tags) = self.answer_tags.take() {
            self.read_answer(tags.finish());
        }
        if let Some(channels) = self.channels.take() {
            channels.finish(&mut self.events);
        }
        if let Some(calls) = self.calls.take() {
            calls.finish(&mut self.events);
        }
        take(&mut self.events.list)
    }

    fn read(&mut self, part: Part) {
        let has_closed = self.reasoning.as_ref().is_some_and(ReasoningSplitter::has_closed);
        match part {
            Part::Undecided => {}
            Part::Reasoning(mut text) => {
                if let Some(calls) = &mut self.unclosed_calls {
                    text = calls.push(&text);
                }
                if let Some(mut calls) = self.unclosed_calls.take_if(|_| has_closed) {
                    text += &calls.release();
                }
                self.events.add(ReplyEvent::Reasoning(text));
            }
            Part::Answer(mut text) => {
                if let Some(tags) = self.answer_tags.as_mut().filter(|_| has_closed) {
                    text = text.chars().map(|c| tags.push(c)).collect();
                }
                self.read_answer(text);
            }
        }
    }

    fn read_answer(&mut self, text: String) {
        match &mut self.calls {
            Some(calls) => text.chars().for_each(|c| calls.read(c, &mut self.events)),
            None => self.events.add(ReplyEvent::Content(text)),
        }
    }
}
