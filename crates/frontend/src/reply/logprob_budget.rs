//! The memory that a reply's logprobs may take, as numbers and as JSON, by an estimate from their count.

use tokmill_engine::{Logprobs, TokenId};

use crate::error::{Result, require};
use crate::limits;
use crate::query::{Input, Query};

/// A token's numbers with the allocator's overhead, and those of each alternative.
const HELD_TOKEN_BYTES: usize = size_of::<Logprobs>() + 16;
const HELD_ALTERNATIVE_BYTES: usize = size_of::<(TokenId, f32)>();
/// A token or an alternative that is printed as an object, as in `prompt_logprobs` and in a chat.
const OBJECT_BYTES: usize = 80;
/// In a completion's `logprobs`, a token with its offset, and each member of its `top_logprobs`.
const ECHOED_TOKEN_BYTES: usize = 64;
const ECHOED_MEMBER_BYTES: usize = 32;

pub struct LogprobBudget {
    limit: usize,
    used: usize,
    /// What each token of a prompt takes. Both are 0 if prompts are not scored.
    held_per_token: usize,
    printed_per_token: usize,
    is_streamed: bool,
    is_conversation: bool,
}

impl LogprobBudget {
    /// For a query that came in `sent_bytes`. `echoed` is the number of alternatives in the logprobs of an echo.
    pub fn new(query: &Query, echoed: Option<usize>, sent_bytes: usize) -> Self {
        // A count that is too large is refused later, by name.
        let [scored, echoed] = [query.fields.prompt_logprobs, echoed].map(|top| top.map(|top| top.min(1 << 16)));
        let objects = scored.map_or(0, |top| (top + 1) * OBJECT_BYTES);
        let members = echoed.map_or(0, |top| ECHOED_TOKEN_BYTES + (top + 1) * ECHOED_MEMBER_BYTES);
        Self {
            limit: limits::logprob_bytes(sent_bytes),
            used: 0,
            held_per_token: scored.max(echoed).map_or(0, held_bytes),
            printed_per_token: objects + members,
            is_streamed: query.fields.stream == Some(true),
            is_conversation: matches!(query.input, Input::Conversation(_)),
        }
    }

    pub fn count_prompts(&mut self, prompts: &[Vec<TokenId>], n: usize) -> Result<()> {
        let lengths = prompts.iter().map(Vec::len);
        let tokens: usize = lengths.clone().sum();
        // A stream prints one prompt at a time, and a conversation's is printed once for all its choices.
        let printed_tokens = if self.is_streamed || self.is_conversation {
            lengths.max().unwrap_or(0)
        } else {
            tokens.saturating_mul(n)
        };
        self.used = printed_tokens.saturating_mul(self.printed_per_token).saturating_add(tokens * self.held_per_token);
        require!(
            self.used <= self.limit,
            "prompt",
            "the logprobs of the prompts would take about {} MiB; the limit for this request is {} MiB. Send fewer \
             prompts in each request, or ask for fewer alternatives",
            self.used.div_ceil(1 << 20),
            self.limit >> 20
        );
        Ok(())
    }

    /// Counts the logprobs of generated tokens, in a reply that is held until it is whole.
    pub fn count_generated(&mut self, logprobs: &[Logprobs]) -> Result<()> {
        for top in logprobs.iter().map(|scores| scores.top.len()) {
            self.used += held_bytes(top) + (top + 1) * OBJECT_BYTES;
        }
        require!(
            self.used <= self.limit,
            "stream",
            "the reply's logprobs grew past the limit of {} MiB; stream it, or ask for fewer alternatives",
            self.limit >> 20
        );
        Ok(())
    }
}

fn held_bytes(alternatives: usize) -> usize {
    HELD_TOKEN_BYTES + alternatives * HELD_ALTERNATIVE_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::query::Fields;

    fn budget(fields: Fields, echoed: Option<usize>, sent_bytes: usize) -> LogprobBudget {
        LogprobBudget::new(&Query { input: Input::Prompts(Vec::new()), fields, logprobs: echoed }, echoed, sent_bytes)
    }

    #[test]
    fn an_evaluations_batches_of_long_echoed_prompts_fit() {
        for (count, tokens, top) in [(64, 4096, 10), (8, 32_768, 10), (100, 8192, 1)] {
            let mut budget = budget(Fields::default(), Some(top), 5 * count * tokens);
            assert_eq!(budget.count_prompts(&vec![vec![1; tokens]; count], 1), Ok(()), "{count} of {tokens}");
        }
    }

    #[test]
    fn scores_that_are_too_many_to_hold_fit_in_a_stream_or_a_larger_request() {
        let fits = |stream, sent_bytes| {
            let fields = Fields { prompt_logprobs: Some(20), stream, ..Fields::default() };
            budget(fields, None, sent_bytes).count_prompts(&vec![vec![1; 1000]; 128], 1).is_ok()
        };
        assert_eq!([fits(None, 256_000), fits(Some(true), 256_000), fits(None, 16 << 20)], [false, true, true]);
    }

    #[test]
    fn generated_logprobs_that_outgrow_a_whole_reply_are_refused() {
        let mut budget = budget(Fields::default(), None, 100);
        let thousand = vec![Logprobs { top: vec![(1, 0.0); 20], ..Logprobs::default() }; 1000];
        assert!((0..100).all(|_| budget.count_generated(&thousand).is_ok()));
        let error = (0..20).find_map(|_| budget.count_generated(&thousand).err()).unwrap();
        assert!(error.to_string().contains("stream it"), "{error}");
    }
}
