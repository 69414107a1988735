//! Follows one reply through its grammar, a token at a time.

use anyhow::Result;
use llguidance::toktrie::SimpleVob;
use tokmill_program::TokenId;

use super::errors::stuck;
use super::thinking::{Step, Thinking};

pub struct Matcher {
    /// Absent if only the length of the reasoning is limited.
    rules: Option<llguidance::Matcher>,
    /// Absent once the answer has begun.
    thinking: Option<Thinking>,
    vocab_size: usize,
}

/// Clones share no lock and no work limit, so one choice cannot slow or fail another.
impl Clone for Matcher {
    fn clone(&self) -> Self {
        Self::new(self.rules.as_ref().map(llguidance::Matcher::deep_clone), self.thinking.clone(), self.vocab_size)
    }
}

impl Matcher {
    pub(super) fn new(rules: Option<llguidance::Matcher>, thinking: Option<Thinking>, vocab_size: usize) -> Self {
        Self { rules, thinking, vocab_size }
    }

    /// The tokens that may come next, laid out as in a step's `Mask`. It fails if the step is past the work
    /// limit or the grammar has no way forward, and the reply must then fail too.
    pub fn mask(&mut self) -> Result<Vec<u32>> {
        let answer = self.rules.as_mut().map(|rules| || rules.compute_mask_or_eos().map_err(stuck));
        let mask = match (&self.thinking, answer) {
            (Some(thinking), answer) => thinking.mask(answer)?,
            (None, Some(mut answer)) => answer()?,
            (None, None) => SimpleVob::alloc_ones(self.vocab_size),
        };
        Ok(mask.as_slice()[..self.vocab_size.div_ceil(32)].to_vec())
    }

    /// Fails if the mask did not allow `token`.
    pub fn advance(&mut self, token: TokenId) -> Result<()> {
        let step = self.thinking.as_mut().map_or(Step::Answer, |thinking| thinking.advance(token));
        if step != Step::Thought {
            self.thinking = None;
        }
        match &mut self.rules {
            Some(rules) if step == Step::Answer && !is_done(rules) => rules.consume_token(token).map_err(stuck),
            _ => Ok(()),
        }
    }

    /// Nothing but the end of the sequence can follow.
    pub fn is_complete(&self) -> bool {
        self.thinking.is_none() && self.rules.as_ref().is_some_and(is_done)
    }

    /// Every token is allowed from here on, so no more masks are needed.
    pub fn is_free(&self) -> bool {
        self.thinking.is_none() && self.rules.is_none()
    }
}

fn is_done(rules: &llguidance::Matcher) -> bool {
    rules.is_stopped() && !rules.is_error()
}
