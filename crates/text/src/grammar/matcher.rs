//! Follows one reply through its grammar, a token at a time.

use anyhow::Result;
use llguidance::toktrie::SimpleVob;
use tokmill_program::TokenId;

use super::rules::Rules;
use super::thinking::{Step, Thinking};

/// Its clones are the choices of one request.
#[derive(Clone)]
pub struct Matcher {
    /// Absent if only the length of the reasoning is limited.
    rules: Option<Rules>,
    /// Absent once the answer has begun.
    thinking: Option<Thinking>,
    vocab_size: usize,
}

impl Matcher {
    pub(super) fn new(rules: Option<Rules>, thinking: Option<Thinking>, vocab_size: usize) -> Self {
        Self { rules, thinking, vocab_size }
    }

    /// The tokens that may come next, laid out as in a step's `Mask`. It fails if the step is past the work
    /// limit or the grammar has no way forward, and the reply must then fail too.
    pub fn mask(&mut self) -> Result<Vec<u32>> {
        let answer = self.rules.as_mut().map(|rules| || rules.mask());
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
            Some(rules) if step == Step::Answer => rules.advance(token),
            _ => Ok(()),
        }
    }

    /// About what it takes with a clone for each of so many choices, before their masks. `trial_bytes` is what it
    /// kept in its trial.
    pub fn compiled_bytes(&self, choices: usize, trial_bytes: usize) -> usize {
        self.rules.as_ref().map_or(0, |rules| rules.compiled_bytes(choices, trial_bytes))
    }

    /// About what the masks of all its clones have added to that.
    pub fn grown_bytes(&self) -> usize {
        self.rules.as_ref().map_or(0, Rules::grown_bytes)
    }

    /// Nothing but the end of the sequence can follow.
    pub fn is_complete(&self) -> bool {
        self.thinking.is_none() && self.rules.as_ref().is_some_and(Rules::is_done)
    }

    /// Every token is allowed from here on, so no more masks are needed.
    pub fn is_free(&self) -> bool {
        self.thinking.is_none() && self.rules.is_none()
    }
}
