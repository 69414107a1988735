//! Applies a client's stop strings to a reply's content, and not to its reasoning, its calls or their markers.

use std::mem::take;

use super::{ReplyEvent, ReplyParser};
use crate::stops::Stops;

/// Passes the reply on as it was written, up to the first stop string.
#[derive(Clone, Debug)]
pub struct ContentStops {
    stops: Stops,
    /// It only tells which text is content. Without one, all of it is.
    parser: Option<ReplyParser>,
    /// The text since the parser's last event.
    undecided: String,
    /// As it was for the latest text.
    may_stop: bool,
}

impl ContentStops {
    pub fn new(stops: &[String], include_stop: bool, parser: Option<&ReplyParser>) -> Self {
        let parser = parser.filter(|_| !stops.is_empty()).cloned();
        Self { stops: Stops::new(stops, include_stop), parser, undecided: String::new(), may_stop: true }
    }

    /// As [`Stops::push`].
    pub fn push(&mut self, text: &str, may_stop: bool) -> (String, Option<String>) {
        if !text.is_empty() {
            self.may_stop = may_stop;
        }
        let mut certain = String::new();
        for c in text.chars() {
            let Some(parser) = &mut self.parser else { return self.stops.push(text, may_stop) };
            self.undecided.push(c);
            let events = parser.push(c.encode_utf8(&mut [0; 4]));
            if events.is_empty() {
                continue;
            }
            if let Some(stop) = self.decide(&events, &mut certain) {
                return (certain, Some(stop));
            }
        }
        (certain, None)
    }

    /// Releases what is held back.
    pub fn finish(&mut self) -> String {
        let events = self.parser.take().map(|mut parser| parser.finish()).unwrap_or_default();
        let mut certain = String::new();
        self.decide(&events, &mut certain);
        certain + &self.stops.finish()
    }

    /// Adds the undecided text to `certain`. It is searched from where the content in `events` starts.
    fn decide(&mut self, events: &[ReplyEvent], certain: &mut String) -> Option<String> {
        let text = take(&mut self.undecided);
        let start = match events.last() {
            Some(ReplyEvent::Content(content)) if text.ends_with(content) => text.len() - content.len(),
            // The parser still holds the end, or has put a line end between two messages.
            Some(ReplyEvent::Content(content)) => {
                text.find(content).or_else(|| text.rfind(content.strip_prefix('\n')?)).unwrap_or(0)
            }
            _ => text.len(),
        };
        let (other, content) = text.split_at(start);
        if !other.is_empty() {
            *certain += &self.stops.finish();
            *certain += other;
        }
        let (content, stop) = self.stops.push(content, self.may_stop);
        *certain += &content;
        if stop.is_some() {
            self.parser = None;
        }
        stop
    }
}
