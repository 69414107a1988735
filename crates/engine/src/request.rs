//! A request, and the one place where it is checked.

use std::collections::BTreeMap;
use std::fmt::{Debug, Display};
use std::sync::Arc;

use tokmill_program::TokenId;
use tokmill_runtime::{Embedding, MAX_BIASES, MAX_TOP_LOGPROBS, Sampling};
use tokmill_text::{Grammar, TextOptions};

use crate::{Attend, Error, Info, Prefill, Rule};

/// The largest `n`.
pub const MAX_CHOICES: usize = 128;
/// The most stop strings, and the most stop token ids.
pub const MAX_STOPS: usize = 256;
/// The most bytes in all stop strings together, and in all bad words together.
pub const MAX_STOP_BYTES: usize = 16 << 10;
pub const MAX_BAD_WORDS: usize = 1024;
/// The most expert ids that a request's choices report together.
const MAX_EXPERT_IDS: usize = 1 << 28;

/// Whom a request comes from, such as the holder of one API key. No cache is shared between tenants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tenant(pub [u8; 32]);

impl Tenant {
    /// A salt that only this tenant's requests with an equal `cache_salt` have.
    pub fn salt(&self, cache_salt: Option<&str>) -> String {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        if let Some(salt) = cache_salt {
            hasher.update(b"salt ").update(salt.as_bytes());
        }
        hasher.finalize().to_string()
    }
}

/// What sets apart the requests of one [`crate::Engine::submit_all`].
#[derive(Clone, Debug, Default)]
pub struct Prompt {
    pub tokens: Vec<TokenId>,
    pub prefill: Prefill,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub prompt: Vec<TokenId>,
    /// The reply's first tokens, to score in place of drawing them. Unlike a prompt's, their positions may be sparse.
    pub forced: Vec<TokenId>,
    /// How many choices to generate.
    pub n: usize,
    /// Cut to the rest of the context, which is also what `None` means.
    pub max_tokens: Option<usize>,
    /// No stop token is drawn, and no stop string counts, among this many first tokens.
    pub min_tokens: usize,
    /// Choice `i` uses `seed + i`.
    pub seed: Option<u64>,
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 keeps all.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// Each bias is cut to between -100 and 100. A token's last entry counts.
    pub logit_bias: Vec<(TokenId, f32)>,
    /// Report each generated token's logprob, with this many alternatives.
    pub logprobs: Option<usize>,
    /// The same for the prompt's tokens.
    pub prompt_logprobs: Option<usize>,
    /// A grammar that has nothing left to add still ends the choice.
    pub ignore_eos: bool,
    pub stop_token_ids: Vec<TokenId>,
    pub text: TextOptions,
    pub grammar: Option<Grammar>,
    pub allowed_token_ids: Option<Vec<TokenId>>,
    /// The token that would complete one of these, with or without a space before it, is never drawn.
    pub bad_words: Vec<String>,
    /// Lower runs first, under [`crate::Policy::Priority`].
    pub priority: i64,
    /// Only requests with equal salts share cached pages.
    pub cache_salt: Option<String>,
    /// It divides the cache as a salt does, but its pages are still announced to routers.
    pub tenant: Tenant,
    pub attend: Attend,
    /// Fill in [`crate::Record::experts`].
    pub experts: bool,
    /// What [`crate::Engine::abort`] knows it by.
    pub id: String,
    /// It counts only with [`crate::Config::transfer_bytes`].
    pub prefill: Prefill,
    /// From the model's own encoder, within the prompt.
    pub embeddings: Vec<Embedding>,
    pub rule: Option<Arc<dyn Rule>>,
    /// Kept until the engine has finished with the request, however slow its reader is.
    pub hold: Option<Arc<dyn Debug + Send + Sync>>,
}

impl Default for Request {
    fn default() -> Self {
        Self {
            prompt: Vec::new(),
            forced: Vec::new(),
            n: 1,
            max_tokens: None,
            min_tokens: 0,
            seed: None,
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            logprobs: None,
            prompt_logprobs: None,
            ignore_eos: false,
            stop_token_ids: Vec::new(),
            text: TextOptions::default(),
            grammar: None,
            allowed_token_ids: None,
            bad_words: Vec::new(),
            priority: 0,
            cache_salt: None,
            tenant: Tenant::default(),
            attend: Attend::AsUsual,
            experts: false,
            id: String::new(),
            prefill: Prefill::Here,
            embeddings: Vec::new(),
            rule: None,
            hold: None,
        }
    }
}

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

    fn check_sampling(&self) -> Result<(), Error> {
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

    /// Whether its draws need a mask from the host.
    pub(crate) fn is_guided(&self) -> bool {
        self.grammar.is_some() || self.allowed_token_ids.is_some() || !self.bad_words.is_empty() || self.rule.is_some()
    }

    /// `stop_token_ids` and `eos` together, sorted.
    pub(crate) fn stops_and(&self, eos: &[TokenId]) -> Vec<TokenId> {
        let mut tokens = [&self.stop_token_ids, eos].concat();
        tokens.sort_unstable();
        tokens.dedup();
        tokens
    }

    pub(crate) fn sampling(&self, info: &Info, fresh_seed: u64, processed_logprobs: bool) -> Sampling {
        let bias: BTreeMap<_, _> = self.logit_bias.iter().map(|&(id, bias)| (id, bias.clamp(-100.0, 100.0))).collect();
        // A guide holds stop tokens back itself, and lets them through when nothing else is allowed.
        let suppresses = self.min_tokens > 0 && !self.is_guided();
        Sampling {
            seed: self.seed.unwrap_or(fresh_seed),
            temperature: self.temperature,
            top_k: if self.top_k < info.vocab { self.top_k } else { 0 },
            top_p: self.top_p,
            min_p: self.min_p,
            // Further out, a penalised logit could overflow and pass for the model's fault.
            repetition_penalty: self.repetition_penalty.clamp(1e-9, 1e9),
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            bias: bias.into_iter().collect(),
            suppress: if suppresses { self.stops_and(&info.eos) } else { Vec::new() },
            min_tokens: self.min_tokens.min(info.max_model_len),
            pooled_from: self.rule.as_ref().and_then(|rule| rule.pooled_from()),
            logprobs: self.logprobs.max(self.prompt_logprobs),
            processed_logprobs,
            experts: self.experts,
            ..Sampling::default()
        }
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
