//! What the choices of one request have in common.

use std::sync::Arc;

use tokmill_program::{PAGE_TOKENS, TokenId};
use tokmill_runtime::{Embedding, Sampling};

use super::adapter::NamedAdapter;
use crate::cache::PageKey;

#[derive(Clone, Debug)]
pub struct Job {
    pub prompt: Prompt,
    /// The reply's first tokens, if they are given. They are scored, and then count as drawn.
    pub forced: Vec<TokenId>,
    pub max_tokens: usize,
    /// Choice `i` adds `i` to the seed.
    pub sampling: Sampling,
    /// Drawing one of these ends a choice. Sorted.
    pub stop_tokens: Vec<TokenId>,
    /// Choice 0 also picks every prompt token after the first, for its logprobs.
    pub score_prompt: bool,
    /// Choice 0 leases its prompt's pages when it draws its first token.
    pub lends: bool,
    /// Another worker has the prompt's pages.
    pub is_remote: bool,
    /// Its digest must be part of the prompt's salt.
    pub adapter: Option<NamedAdapter>,
}

impl Job {
    pub fn new(prompt: Prompt, max_tokens: usize, sampling: Sampling) -> Self {
        Self {
            prompt,
            forced: Vec::new(),
            max_tokens,
            sampling,
            stop_tokens: Vec::new(),
            score_prompt: false,
            lends: false,
            is_remote: false,
            adapter: None,
        }
    }

    pub(crate) fn prompt_len(&self) -> usize {
        self.prompt.tokens.len()
    }

    /// The most tokens that one choice holds.
    pub(crate) fn max_len(&self) -> usize {
        self.prompt_len() + self.max_tokens
    }

    /// The first position that does not read all its pages. It is past the end if there is none.
    pub(crate) fn sparse_from(&self) -> usize {
        let start = self.prompt_len();
        let Some(sparse) = &self.sampling.sparse else { return usize::MAX };
        let later_pages = ((start + 1).next_multiple_of(PAGE_TOKENS)..self.max_len()).step_by(PAGE_TOKENS);
        std::iter::once(start).chain(later_pages).find(|&at| sparse.kept(start, at).is_some()).unwrap_or(usize::MAX)
    }
}

/// Tokens, and the keys of their whole pages. Hashing happens here, so that it need not delay a step.
#[derive(Clone, Debug)]
pub struct Prompt {
    pub(crate) tokens: Arc<[TokenId]>,
    salt: PageKey,
    pub(crate) keys: Vec<PageKey>,
    /// Routers are not told of its pages.
    pub(crate) is_private: bool,
    pub(crate) embeddings: Vec<Embedding>,
}

impl Prompt {
    /// Only prompts with equal salts share pages.
    pub fn new(tokens: Arc<[TokenId]>, salt: &[u8]) -> Self {
        Self::with_embeddings(tokens, salt, Vec::new())
    }

    pub fn with_embeddings(tokens: Arc<[TokenId]>, salt: &[u8], embeddings: Vec<Embedding>) -> Self {
        assert!(!tokens.is_empty(), "a prompt needs a token");
        let mut prompt = Self {
            tokens: tokens.clone(),
            salt: PageKey::of_salt(salt),
            keys: Vec::new(),
            is_private: !salt.is_empty(),
            embeddings,
        };
        for (index, page) in tokens.as_chunks().0.iter().enumerate() {
            prompt.keys.push(prompt.add_embeddings(prompt.last_key(), index).then(page));
        }
        prompt
    }

    /// Routers are told of its pages in spite of its salt.
    pub fn announced(self) -> Self {
        Self { is_private: false, ..self }
    }

    pub fn tokens(&self) -> &[TokenId] {
        &self.tokens
    }

    /// What routers know each of its whole pages by.
    pub fn page_hashes(&self) -> Vec<u64> {
        self.keys.iter().map(PageKey::short).collect()
    }

    /// What the key of the page after its whole ones follows from.
    pub(crate) fn last_key(&self) -> PageKey {
        self.keys.last().copied().unwrap_or(self.salt)
    }

    /// The key before a page, with the embeddings that start in that page.
    pub(crate) fn add_embeddings(&self, key: PageKey, page: usize) -> PageKey {
        let starting = self.embeddings.iter().filter(|embedding| embedding.positions.start / PAGE_TOKENS == page);
        starting.fold(key, |key, embedding| key.then_embedding(embedding))
    }
}
