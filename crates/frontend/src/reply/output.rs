//! What a choice has produced, as parts: reasoning, text and tool calls.

use std::ops::Range;

use tokmill_engine::{Finish, Logprobs, TokenId};

/// What one choice has produced since its last output. A plain reply is the outputs of a stream, appended.
#[derive(Default)]
pub struct Output {
    pub choice: usize,
    pub first: bool,
    pub tokens: Vec<TokenId>,
    /// One for each token, if they were asked for.
    pub logprobs: Vec<Logprobs>,
    pub parts: Vec<Part>,
    /// 16-bit samples. The text so far may be ahead of them.
    pub speech: Vec<u8>,
    pub finish: Option<Finish>,
}

#[derive(Clone)]
pub struct Part {
    pub kind: Kind,
    /// Otherwise it continues the part before it.
    pub opens: bool,
    /// Of a call, its arguments.
    pub text: String,
    /// The tokens that wrote it, counted from the choice's first.
    pub tokens: Range<usize>,
}

#[derive(Clone, PartialEq)]
pub enum Kind {
    Reasoning,
    Text,
    Call { index: usize, id: String, name: String },
}

impl Part {
    pub fn add_to(self, parts: &mut Vec<Part>) {
        match parts.last_mut() {
            Some(last) if !self.opens => {
                last.text += &self.text;
                last.tokens.end = self.tokens.end;
            }
            _ => parts.push(self),
        }
    }
}

impl Output {
    pub fn append(&mut self, mut next: Output) {
        self.tokens.append(&mut next.tokens);
        self.logprobs.append(&mut next.logprobs);
        self.speech.append(&mut next.speech);
        self.finish = next.finish;
        next.parts.into_iter().for_each(|part| part.add_to(&mut self.parts));
    }

    pub fn text_of(&self, kind: &Kind) -> String {
        self.parts.iter().filter(|part| part.kind == *kind).map(|part| part.text.as_str()).collect()
    }
}
