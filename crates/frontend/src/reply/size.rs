//! The memory that a reply's logprobs and printed prompts take, as numbers and as JSON, by an estimate from their count.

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
/// An echoed prompt is held as text, and again as JSON with its escapes.
const ECHO_BYTES_PER_BYTE: usize = 3;
const PRINTED_ID_BYTES: usize = 7;

pub struct ReplySize {
    limit: usize,
    used: usize,
    echoes_prompts: bool,
    prints_ids: bool,
    /// What each token of a prompt takes. Both are 0 if prompts are not scored.
    held_per_token: usize,
    printed_per_token: usize,
    is_streamed: bool,
    is_conversation: bool,
}

impl ReplySize {
    /// For a query that came in `sent_bytes`. `echoed` is the number of alternatives in the logprobs of an echo.
    pub fn new(query: &Query, echoed: Option<usize>, sent_bytes: usize) -> Self {
        // A count that is too large is refused later, by name.
        let [scored, echoed] = [query.fields.prompt_logprobs, echoed].map(|top| top.map(|top| top.min(1 << 16)));
        let objects = scored.map_or(0, |top| (top + 1) * OBJECT_BYTES);
        let members = echoed.map_or(0, |top| ECHOED_TOKEN_BYTES + (top + 1) * ECHOED_MEMBER_BYTES);
        Self {
            limit: limits::reply_bytes(sent_bytes),
            used: 0,
            echoes_prompts: query.echoes_prompts(),
            prints_ids: query.fields.return_token_ids == Some(true),
            held_per_token: scored.max(echoed).map_or(0, held_bytes),
            printed_per_token: objects + members,
            is_streamed: query.fields.stream == Some(true),
            is_conversation: matches!(query.input, Input::Conversation(_)),
        }
    }

    /// `text_bytes` gives the length of a token's text.
    pub fn count_prompts(
        &mut self,
        prompts: &[Vec<TokenId>],
        n: usize,
        text_bytes: impl Fn(TokenId) -> usize,
    ) -> Result<()> {
        let per_token = self.printed_per_token + if self.prints_ids { PRINTED_ID_BYTES } else { 0 };
        let printed = prompts.iter().map(|prompt| {
            let text: usize = if self.echoes_prompts { prompt.iter().map(|&id| text_bytes(id)).sum() } else { 0 };
            prompt.len() * per_token + text * ECHO_BYTES_PER_BYTE
        });
        // A stream prints one prompt at a time, and a conversation's is printed once for all its choices.
        let printed = if self.is_streamed || self.is_conversation {
            printed.max().unwrap_or(0)
        } else {
            printed.sum::<usize>().saturating_mul(n)
        };
        let tokens: usize = prompts.iter().map(Vec::len).sum();
        self.used = printed.saturating_add(tokens * self.held_per_token);
        require!(
            self.used <= self.limit,
            "prompt",
            "the prompts in the reply, with any logprobs, would take about {} MiB; the limit for this request is {} MiB. Send fewer \
             prompts in each request, or ask for fewer alternatives",
            self.used.div_ceil(1 << 20),
            self.limit >> 20
        );
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.used
    }

    /// The most that it can come to, if its choices draw this many tokens in all.
    pub fn most_bytes(&self, tokens: usize, alternatives: Option<usize>) -> usize {
        let per_token = alternatives.filter(|_| !self.is_streamed).map_or(0, generated_bytes);
        tokens.saturating_mul(per_token).saturating_add(self.used).min(self.limit)
    }

    /// Counts the logprobs of generated tokens, in a reply that is held until it is whole.
    pub fn count_generated(&mut self, logprobs: &[Logprobs]) -> Result<()> {
        for top in logprobs.iter().map(|scores| scores.top.len()) {
            self.used += generated_bytes(top);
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

fn generated_bytes(alternatives: usize) -> usize {
    held_bytes(alternatives) + (alternatives + 1) * OBJECT_BYTES
}

fn held_bytes(alternatives: usize) -> usize {
    HELD_TOKEN_BYTES + alternatives * HELD_ALTERNATIVE_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::query::Fields;

    fn budget(fields: Fields, echoed: Option<usize>, sent_bytes: usize) -> ReplySize {
        ReplySize::new(&Query { input: Input::Prompts(Vec::new()), fields, logprobs: echoed }, echoed, sent_bytes)
    }

    #[test]
    fn an_evaluations_batches_of_long_echoed_prompts_fit() {
        for (count, tokens, top) in [(64, 4096, 10), (8, 32_768, 10), (100, 8192, 1)] {
            let mut budget = budget(Fields { echo: Some(true), ..Fields::default() }, Some(top), 5 * count * tokens);
            assert_eq!(budget.count_prompts(&vec![vec![1; tokens]; count], 1, |_| 4), Ok(()), "{count} of {tokens}");
        }
    }

    #[test]
    fn scores_that_are_too_many_to_hold_fit_in_a_stream_or_a_larger_request() {
        let fits = |stream, sent_bytes| {
            let fields = Fields { prompt_logprobs: Some(20), stream, ..Fields::default() };
            budget(fields, None, sent_bytes).count_prompts(&vec![vec![1; 1000]; 128], 1, |_| 4).is_ok()
        };
        assert_eq!([fits(None, 256_000), fits(Some(true), 256_000), fits(None, 16 << 20)], [false, true, true]);
    }

    #[test]
    fn a_long_prompt_that_every_choice_echoes_counts_without_logprobs_too() {
        let fits = |n| {
            let mut size = budget(Fields { echo: Some(true), ..Fields::default() }, None, 400_000);
            size.count_prompts(&[vec![1; 60_000]], n, |_| 64).is_ok()
        };
        assert_eq!([fits(16), fits(128)], [true, false]);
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
