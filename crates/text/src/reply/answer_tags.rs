//! Takes off the tags that some models put around their whole answer, as in `<response>...</response>`.

use std::mem::take;

#[derive(Clone, Debug)]
pub struct AnswerTags {
    tags: [&'static str; 2],
    stage: Stage,
    /// The start of a tag, or the closing one and the whitespace after it.
    held: String,
}

#[derive(Clone, Copy, Debug)]
enum Stage {
    Start,
    Inside,
    /// The answer did not start with the tag.
    Untagged,
}

impl AnswerTags {
    pub fn new(tags: [&'static str; 2]) -> Self {
        Self { tags, stage: Stage::Start, held: String::new() }
    }

    /// Returns the text that is now known to be the answer's.
    pub fn push(&mut self, c: char) -> String {
        let [open, close] = self.tags;
        self.held.push(c);
        match self.stage {
            Stage::Start if self.held == open => {
                self.stage = Stage::Inside;
                self.held.clear();
                String::new()
            }
            Stage::Start if open.starts_with(&self.held) => String::new(),
            Stage::Start | Stage::Untagged => {
                self.stage = Stage::Untagged;
                take(&mut self.held)
            }
            Stage::Inside if close.starts_with(&self.held) || c.is_whitespace() && self.has_closed() => String::new(),
            Stage::Inside => {
                // Only the last character can start the closing tag anew.
                let kept = if close.starts_with(c) { c.len_utf8() } else { 0 };
                self.held.drain(..self.held.len() - kept).collect()
            }
        }
    }

    pub fn finish(self) -> String {
        if self.has_closed() { String::new() } else { self.held }
    }

    fn has_closed(&self) -> bool {
        self.held.starts_with(self.tags[1])
    }
}
