//! What the choices of one request have in common.

use std::sync::Arc;

use tokmill_program::{PAGE_TOKENS, Sampling, TokenId};

#[derive(Clone, Debug)]
pub struct Job {
    pub prompt: Prompt,
    pub max_tokens: usize,
    /// Choice `i` adds `i` to the seed.
    pub sampling: Sampling,
    /// Drawing one of these ends a choice. Sorted.
    pub stop_tokens: Vec<TokenId>,
    /// Choice 0 also picks every prompt token after the first, for its logprobs.
    pub score_prompt: bool,
}

impl Job {
    /// The most tokens that one choice holds.
    pub(crate) fn max_len(&self) -> usize {
        self.prompt.tokens.len() + self.max_tokens
    }
}

/// Tokens, and the keys of their whole pages. Hashing happens here, so that it need not delay a step.
#[derive(Clone, Debug)]
pub struct Prompt {
    pub(crate) tokens: Arc<[TokenId]>,
    /// The salt's key, then each page's.
    pub(crate) keys: Vec<PageKey>,
}

impl Prompt {
    /// Only prompts with equal salts share pages.
    pub fn new(tokens: Arc<[TokenId]>, salt: &[u8]) -> Self {
        assert!(!tokens.is_empty(), "a prompt needs a token");
        // A keyed hash for pages and a plain one here: no salt can pose as a page.
        let mut keys = vec![PageKey(blake3::hash(salt).into())];
        for page in tokens.as_chunks().0 {
            keys.push(keys[keys.len() - 1].then(page));
        }
        Self { tokens, keys }
    }
}

/// Names a page's contents: a cryptographic hash of the salt and of all tokens up to the page's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PageKey([u8; 32]);

impl PageKey {
    /// The key of the page that follows this one and holds `tokens`.
    pub fn then(&self, tokens: &[TokenId; PAGE_TOKENS]) -> Self {
        Self(blake3::keyed_hash(&self.0, tokens.map(TokenId::to_le_bytes).as_flattened()).into())
    }
}
