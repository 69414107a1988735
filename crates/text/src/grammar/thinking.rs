//! Follows the reasoning that comes before a constrained answer. A grammar could describe it, but would walk the
//! whole vocabulary for every token of it, where this copies a mask.

use std::sync::Arc;

use anyhow::{Result, ensure};
use llguidance::toktrie::SimpleVob;
use tokmill_program::TokenId;

use crate::formats::ReasoningFormat;
use crate::stops::Search;
use crate::tokenizer::Tokenizer;

/// What every reasoning request of one model shares.
pub struct ThinkingTokens {
    tokenizer: Arc<Tokenizer>,
    format: &'static ReasoningFormat,
    open: Option<TokenId>,
    close: Option<TokenId>,
    /// A model leaves a blank line after its reasoning.
    line_ends: Vec<TokenId>,
    /// What may be thought before a constrained answer, by how many bytes of the end marker stand just before. It
    /// leaves out tokens that end the reply, and those that would run on past the marker, unchecked, into the answer.
    thoughts: Vec<SimpleVob>,
}

impl ThinkingTokens {
    pub fn new(tokenizer: Arc<Tokenizer>, format: &'static ReasoningFormat, eos: &[TokenId]) -> Self {
        let open = tokenizer.token_id(format.opener());
        let close = tokenizer.token_id(format.closer());
        let closer = format.closer().as_bytes();
        let mut thoughts = vec![SimpleVob::alloc_ones(tokenizer.vocab_size()); closer.len()];
        let mut line_ends = Vec::new();
        for token in (0..tokenizer.vocab_size() as TokenId).filter(|&token| Some(token) != close) {
            let bytes = tokenizer.token_bytes(token);
            if matches!(bytes, b"\n" | b"\n\n") {
                line_ends.push(token);
            }
            let never = bytes.is_empty() || tokenizer.is_special(token) || eos.contains(&token);
            let overruns = |before: usize| {
                let text = [&closer[..before], &bytes[..bytes.len() - 1]].concat();
                text.windows(closer.len()).any(|window| window == closer)
            };
            if never || closer.last().is_some_and(|last| bytes.contains(last)) {
                let masks = thoughts.iter_mut().enumerate().filter(|(before, _)| never || overruns(*before));
                masks.for_each(|(_, mask)| mask.disallow_token(token));
            }
        }
        Self { tokenizer, format, open, close, line_ends, thoughts }
    }

    pub fn start(self: &Arc<Self>, is_open: bool, budget: Option<usize>) -> Result<Thinking> {
        ensure!(
            budget.is_none() || self.open.and(self.close).is_some(),
            "thinking_token_budget needs a model that has tokens for {} and {}",
            self.format.opener(),
            self.format.closer()
        );
        let phase = if is_open { Phase::Inside } else { Phase::Before };
        Ok(Thinking { tokens: self.clone(), phase, end: Search::new(self.format.closer()), budget })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The first token either opens the reasoning or starts the answer.
    Before,
    Inside,
    /// The next token is either a line end or the start of the answer.
    After,
}

#[derive(Clone)]
pub struct Thinking {
    tokens: Arc<ThinkingTokens>,
    phase: Phase,
    /// A model can also spell the end marker in several tokens, and the reply's parser would honour that.
    end: Search,
    budget: Option<usize>,
}

/// What a token turned out to be.
#[derive(PartialEq, Eq)]
pub enum Step {
    Thought,
    /// The last token before the answer.
    Gap,
    Answer,
}

impl Thinking {
    /// `answer` gives the tokens that may start the answer, and is absent if the answer is free.
    pub fn mask(&self, answer: Option<impl FnOnce() -> Result<SimpleVob>>) -> Result<SimpleVob> {
        let tokens = &self.tokens;
        let size = tokens.tokenizer.vocab_size();
        let (mut mask, also) = match (self.phase, answer) {
            (Phase::Inside, _) if self.budget == Some(0) => (SimpleVob::alloc(size), tokens.close.as_slice()),
            (_, None) => return Ok(SimpleVob::alloc_ones(size)),
            (Phase::Inside, Some(_)) => return Ok(tokens.thoughts[self.end.matched()].clone()),
            (Phase::Before, Some(answer)) => (answer()?, tokens.open.as_slice()),
            (Phase::After, Some(answer)) => (answer()?, tokens.line_ends.as_slice()),
        };
        also.iter().for_each(|&token| mask.allow_token(token));
        Ok(mask)
    }

    pub fn advance(&mut self, token: TokenId) -> Step {
        match self.phase {
            Phase::Before if Some(token) == self.tokens.open => self.phase = Phase::Inside,
            Phase::After if self.tokens.line_ends.contains(&token) => return Step::Gap,
            Phase::Before | Phase::After => return Step::Answer,
            Phase::Inside => {
                self.budget = self.budget.map(|budget| budget.saturating_sub(1));
                if self.tokens.tokenizer.token_bytes(token).iter().any(|&byte| self.end.push(byte)) {
                    self.phase = Phase::After;
                }
            }
        }
        Step::Thought
    }
}
