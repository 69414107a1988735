//! The one place where a request is checked.

use std::fmt::Display;

use tokmill_program::TokenId;
use tokmill_runtime::{MAX_BIASES, MAX_TOP_LOGPROBS};

use super::fields::Request;
use crate::error::Error;
use crate::settings::Info;

/// The largest `n`.
pub const MAX_CHOICES: usize = 128;
/// The most stop strings, and the most stop token ids.
pub const MAX_STOPS: usize = 256;
/// The most bytes in all stop strings together, and in all bad words together.
pub const MAX_STOP_BYTES: usize = 16 << 10;
pub const MAX_BAD_WORDS: usize = 1024;
/// The most expert ids that a request's choices report together.
const MAX_EXPERT_IDS: usize = 1 << 28;

impl Request {
    /// All that [`crate::Engine::submit`] checks at once, for whoever has costly work to do first.
    pub fn check(&self, info: &Info) -> Result<(), Error> {
        self.check_all([&self.prompt[..]], info)
    }

    /// The same for [`crate::Engine::submit_all`].
    pub fn check_all<'a>(&self, prompts: impl IntoIterator<Item = &'a [TokenId]>, info: &Info) -> Result<(), Error> {
        for prompt in prompts {
            self.check_lengths(prompt.len(), info.max_model_len)?;
            self.check_experts(prompt.len(), info)?;
            check_ids("prompt", prompt, info.vocab)?;
        }
        self.check_sampling()?;
        self.check_lists()?;
        check_ids("prompt", &self.forced, info.vocab)?;
        check_ids("stop_token_ids", &self.stop_token_ids, info.vocab)?;
        check_ids("logit_bias", self.logit_bias.iter().map(|(id, _)| id), info.vocab)?;
        check_ids("allowed_token_ids", self.allowed_token_ids.iter().flatten(), info.vocab)
    }

    fn check_lengths(&self, length: usize, context: usize) -> Result<(), Error> {
        let min = self.min_tokens;
        if length == 0 {
            return Err(Error::invalid("prompt", "the prompt is empty; it needs at least one token"));
        }
        if length + usize::from(self.max_tokens != Some(0)) > context {
            // Clients match the first sentence, to know when to shorten a conversation.
            let message = format!(
                "This model's maximum context length is {context} tokens. \
                 The prompt has {length} tokens, which leaves no room for a reply; shorten it."
            );
            return Err(Error::invalid("prompt", message));
        }
        let max = self.max_tokens.unwrap_or(context - length);
        require("min_tokens", min, min <= max, format_args!("at most max_tokens, {max}"))?;
        require("n", self.n, (1..=MAX_CHOICES).contains(&self.n), format_args!("from 1 to {MAX_CHOICES}"))
    }

    /// The part of [`Self::check`] that does not depend on the model.
    pub fn check_sampling(&self) -> Result<(), Error> {
        let Self { temperature, top_p, min_p, repetition_penalty: repetition, .. } = *self;
        require(
            "temperature",
            temperature,
            temperature.is_finite() && temperature >= 0.0,
            "a finite number from 0 up",
        )?;
        require("top_p", top_p, top_p > 0.0 && top_p <= 1.0, "above 0 and at most 1")?;
        require("min_p", min_p, (0.0..=1.0).contains(&min_p), "from 0 to 1")?;
        require(
            "repetition_penalty",
            repetition,
            repetition.is_finite() && repetition > 0.0,
            "a finite number above 0",
        )?;
        for (field, penalty) in
            [("presence_penalty", self.presence_penalty), ("frequency_penalty", self.frequency_penalty)]
        {
            require(field, penalty, (-2.0..=2.0).contains(&penalty), "from -2 to 2")?;
        }
        for (field, count) in [("logprobs", self.logprobs), ("prompt_logprobs", self.prompt_logprobs)] {
            let count = count.unwrap_or(0);
            require(field, count, count <= MAX_TOP_LOGPROBS, format_args!("at most {MAX_TOP_LOGPROBS}"))?;
        }
        self.logit_bias.iter().try_for_each(|(_, bias)| require("logit_bias", bias, !bias.is_nan(), "a number"))
    }

    fn check_experts(&self, length: usize, info: &Info) -> Result<(), Error> {
        let refuse = |message: String| Err(Error::invalid("return_routed_experts", message));
        let tokens = length.saturating_add(self.max_tokens.unwrap_or(usize::MAX)).min(info.max_model_len);
        match info.routing.map(|routing| self.n * tokens * routing.width()) {
            _ if !self.experts => Ok(()),
            None => refuse("that needs a model with experts, served with --enable-return-routed-experts".into()),
            Some(count) if count > MAX_EXPERT_IDS => refuse(format!(
                "the reply could hold {count} expert ids, and the limit is {MAX_EXPERT_IDS}; lower n or max_tokens"
            )),
            Some(_) => Ok(()),
        }
    }

    fn check_lists(&self) -> Result<(), Error> {
        let bytes = |strings: &[String]| strings.iter().map(String::len).sum();
        for (field, size, unit, limit) in [
            ("stop", self.text.stop.len(), "strings", MAX_STOPS),
            ("stop", bytes(&self.text.stop), "bytes", MAX_STOP_BYTES),
            ("stop_token_ids", self.stop_token_ids.len(), "ids", MAX_STOPS),
            ("logit_bias", self.logit_bias.len(), "entries", MAX_BIASES),
            ("bad_words", self.bad_words.len(), "words", MAX_BAD_WORDS),
            ("bad_words", bytes(&self.bad_words), "bytes", MAX_STOP_BYTES),
        ] {
            if size > limit {
                return Err(Error::invalid(field, format!("{field} has {size} {unit}; the limit is {limit}")));
            }
        }
        if self.allowed_token_ids.as_ref().is_some_and(Vec::is_empty) {
            return Err(Error::invalid("allowed_token_ids", "allowed_token_ids is empty; list an id, or leave it out"));
        }
        if self.bad_words.iter().any(String::is_empty) {
            return Err(Error::invalid("bad_words", "bad_words holds an empty string; remove it"));
        }
        Ok(())
    }
}

fn require(field: &'static str, value: impl Display, right: bool, rule: impl Display) -> Result<(), Error> {
    if right { Ok(()) } else { Err(Error::invalid(field, format!("{field} is {value}; it must be {rule}"))) }
}

fn check_ids<'a>(field: &'static str, ids: impl IntoIterator<Item = &'a TokenId>, vocab: usize) -> Result<(), Error> {
    let Some(id) = ids.into_iter().find(|&&id| id as usize >= vocab) else { return Ok(()) };
    let message = format!("{field} holds token id {id}, which is out of vocabulary; the largest id is {}", vocab - 1);
    Err(Error::invalid(field, message))
}
