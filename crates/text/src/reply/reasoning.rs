//! Splits the reasoning at the start of a reply from the answer.

use super::scanner::Scanner;
use crate::formats::{Reasoning, ReasoningFormat};

/// How much whitespace may stand before the marker that opens the reasoning.
const MAX_LEADING_SPACE: usize = 24;

/// What a character turned out to be, together with those that were held back before it.
pub enum Part {
    /// Perhaps empty. Markers and their padding are left out.
    Reasoning(String),
    Answer(String),
    /// The reply may yet open with reasoning.
    Undecided,
}

#[derive(Clone, Debug)]
pub struct ReasoningSplitter {
    format: &'static ReasoningFormat,
    stage: Stage,
    /// The padding that follows a marker is dropped.
    after_marker: bool,
    has_closed: bool,
}

#[derive(Clone, Debug)]
enum Stage {
    /// All that has come so far.
    Start(String),
    Reasoning(Scanner),
    Answer,
}

impl ReasoningSplitter {
    pub fn new(Reasoning { format, is_open }: Reasoning) -> Self {
        let stage = if is_open { Stage::inside(format) } else { Stage::Start(String::new()) };
        Self { format, stage, after_marker: false, has_closed: false }
    }

    pub fn push(&mut self, c: char) -> Part {
        self.after_marker &= self.format.padding.contains(c);
        match &mut self.stage {
            _ if self.after_marker => Part::Reasoning(String::new()),
            Stage::Start(held) => {
                held.push(c);
                let start = held.trim_start();
                if self.format.openers.contains(&start) {
                    self.stage = Stage::inside(self.format);
                    self.after_marker = true;
                    return Part::Reasoning(String::new());
                }
                let may_open = self.format.openers.iter().any(|opener| opener.starts_with(start));
                if may_open && held.len() - start.len() <= MAX_LEADING_SPACE {
                    return Part::Undecided;
                }
                self.finish()
            }
            Stage::Reasoning(scanner) => {
                let (text, marker) = scanner.push(c);
                if marker.is_some() {
                    self.stage = Stage::Answer;
                    self.after_marker = true;
                    self.has_closed = true;
                }
                Part::Reasoning(text)
            }
            Stage::Answer => Part::Answer(c.into()),
        }
    }

    /// Releases what is held back. Anything further is the answer.
    pub fn finish(&mut self) -> Part {
        match std::mem::replace(&mut self.stage, Stage::Answer) {
            Stage::Start(held) => Part::Answer(held),
            Stage::Reasoning(mut scanner) => Part::Reasoning(scanner.release()),
            Stage::Answer => Part::Answer(String::new()),
        }
    }

    /// Whether there was reasoning, and it has ended with its marker.
    pub fn has_closed(&self) -> bool {
        self.has_closed
    }
}

impl Stage {
    fn inside(format: &ReasoningFormat) -> Self {
        Self::Reasoning(Scanner::new(format.closers, format.padding))
    }
}
