//! What a request can ask for.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use tokmill_program::TokenId;
use tokmill_runtime::{Embedding, Sampling};
use tokmill_scheduler::NamedAdapter;
use tokmill_text::{Grammar, TextOptions};

use crate::settings::{Attend, Info};
use crate::transfer::Prefill;

/// A model's own limits on what it draws, such as Whisper's on timestamps.
pub trait Rule: Debug + Send + Sync {
    /// The tokens that may not follow those of the reply so far.
    fn forbidden(&self, drawn: &[TokenId]) -> Vec<Range<TokenId>>;

    /// See [`tokmill_runtime::Sampling::pooled_from`].
    fn pooled_from(&self) -> Option<TokenId>;
}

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
    /// One of the engine's own [`Adapters`](crate::Adapters). Unset, it is their default, if they have one.
    pub adapter: Option<NamedAdapter>,
    pub attend: Attend,
    /// Fill in [`crate::Record::experts`].
    pub experts: bool,
    /// Fill in [`crate::Record::logits`].
    pub logits: bool,
    /// What [`crate::Engine::abort`] knows it by.
    pub id: String,
    /// It counts only with [`crate::Config::transfer_bytes`].
    pub prefill: Prefill,
    /// From the model's own encoder, within the prompt.
    pub embeddings: Vec<Embedding>,
    pub rule: Option<Arc<dyn Rule>>,
    /// Kept until the engine has finished with the request, however slow its reader is. Others may wait for it, so a
    /// request that has one never waits for [memory](crate::memory).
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
            adapter: None,
            attend: Attend::AsUsual,
            experts: false,
            logits: false,
            id: String::new(),
            prefill: Prefill::Here,
            embeddings: Vec::new(),
            rule: None,
            hold: None,
        }
    }
}

impl Request {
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
            logits: self.logits,
            ..Sampling::default()
        }
    }
}
