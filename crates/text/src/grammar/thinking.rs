//! Follows the reasoning that comes before a constrained answer. A grammar could describe it, but would walk the
//! whole vocabulary for every token of it, where this copies a mask.

use std::sync::Arc;

use anyhow::{Result, ensure};
use llguidance::toktrie::SimpleVob;
use tokmill_program::TokenId;

use crate::formats::{ReasoningFormat, channels};
use crate::stops::Search;
use crate::tokenizer::Tokenizer;

/// What every reasoning request of one model shares.
pub struct ThinkingTokens {
    tokenizer: Arc<Tokenizer>,
    format: &'static ReasoningFormat,
    /// Empty if the marker does not start with a token of its own.
    open: Vec<TokenId>,
    /// How many of those also stand before an answer without reasoning.
    shared: usize,
    close: Option<TokenId>,
    /// What must follow `close`.
    after_close: Vec<TokenId>,
    /// A model leaves a blank line after its reasoning.
    line_ends: Vec<TokenId>,
    /// What may be thought before a constrained answer, by how many bytes of the end marker stand just before. It
    /// leaves out tokens that end the reply, and those that would run on past the marker, unchecked, into the answer.
    thoughts: Vec<SimpleVob>,
}

impl ThinkingTokens {
    pub fn new(tokenizer: Arc<Tokenizer>, format: &'static ReasoningFormat, eos: &[TokenId]) -> Self {
        let encode = |text: &str| tokenizer.encode(text, false).unwrap_or_default();
        let mut open = tokenizer.token_id(format.opener()).map_or_else(|| encode(format.opener()), |token| vec![token]);
        if open.len() > 1 && !tokenizer.is_markup(open[0]) && !format.in_channels {
            open.clear();
        }
        let (shared, after_close) = match format.in_channels {
            true => (encode(channels::CHANNEL).len(), encode(&channels::NEXT_CHANNEL[1..].concat())),
            false => (0, Vec::new()),
        };
        let close = tokenizer.token_id(format.closer());
        let closer = format.closer().as_bytes();
        let mut thoughts = vec![SimpleVob::alloc_ones(tokenizer.vocab_size()); closer.len()];
        let mut line_ends = Vec::new();
        for token in (0..tokenizer.vocab_size() as TokenId).filter(|&token| Some(token) != close) {
            let bytes = tokenizer.token_bytes(token);
            if matches!(bytes, b"\n" | b"\n\n") && format.padding.contains('\n') {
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
        Self { tokenizer, format, open, shared, close, after_close, line_ends, thoughts }
    }

    pub fn start(self: &Arc<Self>, is_open: bool, budget: Option<usize>, is_answer_free: bool) -> Result<Thinking> {
        ensure!(
            budget.is_none() || !self.open.is_empty() && self.close.is_some(),
            "thinking_token_budget needs a model that has tokens for {} and {}",
            self.format.opener(),
            self.format.closer()
        );
        let phase = if is_open { Phase::Inside } else { Phase::Before(0) };
        Ok(Thinking { tokens: self.clone(), phase, end: Search::new(self.format.closer()), budget, is_answer_free })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// This many tokens of the opening marker have come. After the shared ones, the answer may start instead.
    Before(usize),
    Inside,
    /// This many tokens have followed the closing marker. After those that must, comes a line end or the answer.
    After(usize),
}

#[derive(Clone)]
pub struct Thinking {
    tokens: Arc<ThinkingTokens>,
    phase: Phase,
    /// A model can also spell the end marker in several tokens, and the reply's parser would honour that.
    end: Search,
    budget: Option<usize>,
    is_answer_free: bool,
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
            (Phase::After(at), _) if at < tokens.after_close.len() => {
                (SimpleVob::alloc(size), &tokens.after_close[at..=at])
            }
            (phase, None) => {
                let mut all = SimpleVob::alloc_ones(size);
                // Another message of reasoning would get round the budget.
                if matches!(phase, Phase::After(_)) && tokens.format.in_channels {
                    tokens.open.get(tokens.shared).into_iter().for_each(|&token| all.disallow_token(token));
                }
                return Ok(all);
            }
            (Phase::Inside, Some(_)) => return Ok(tokens.thoughts[self.end.matched()].clone()),
            (Phase::Before(at), Some(answer)) => {
                let mask = if at == tokens.shared { answer()? } else { SimpleVob::alloc(size) };
                (mask, tokens.open.get(at..=at).unwrap_or_default())
            }
            (Phase::After(_), Some(answer)) => (answer()?, tokens.line_ends.as_slice()),
        };
        also.iter().for_each(|&token| mask.allow_token(token));
        Ok(mask)
    }

    pub fn advance(&mut self, token: TokenId) -> Step {
        let ThinkingTokens { open, after_close, line_ends, .. } = &*self.tokens;
        match self.phase {
            Phase::Before(at) if open.get(at) == Some(&token) => {
                self.phase = if at + 1 == open.len() { Phase::Inside } else { Phase::Before(at + 1) };
            }
            // Some models open their reasoning on a new line.
            Phase::Before(0) if self.is_answer_free && line_ends.contains(&token) => {}
            Phase::After(at) if at < after_close.len() => self.phase = Phase::After(at + 1),
            Phase::After(_) if line_ends.contains(&token) => return Step::Gap,
            Phase::Before(_) | Phase::After(_) => return Step::Answer,
            Phase::Inside => {
                self.budget = self.budget.map(|budget| budget.saturating_sub(1));
                if self.tokens.tokenizer.token_bytes(token).iter().any(|&byte| self.end.push(byte)) {
                    self.phase = Phase::After(0);
                }
            }
        }
        Step::Thought
    }
}
