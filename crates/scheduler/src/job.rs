//! What the choices of one request have in common.

use std::sync::Arc;

use tokmill_program::{PAGE_TOKENS, TokenId};
use tokmill_runtime::sparse::{Budget, Sparse};
use tokmill_runtime::{Embedding, Sampling};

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
}

impl Job {
    pub fn new(prompt: Prompt, max_tokens: usize, sampling: Sampling) -> Self {
        let (forced, stop_tokens) = (Vec::new(), Vec::new());
        Self { prompt, forced, max_tokens, sampling, stop_tokens, score_prompt: false, lends: false, is_remote: false }
    }

    /// The most tokens that one choice holds.
    pub(crate) fn max_len(&self) -> usize {
        self.prompt.tokens.len() + self.max_tokens
    }

    /// The first position that does not read all its pages. It is past the end if there is none.
    pub(crate) fn sparse_from(&self) -> usize {
        let start = self.prompt.tokens.len();
        let Some(sparse) = &self.sampling.sparse else { return usize::MAX };
        let later_pages = ((start + 1).next_multiple_of(PAGE_TOKENS)..self.max_len()).step_by(PAGE_TOKENS);
        std::iter::once(start).chain(later_pages).find(|&at| sparse.kept(start, at).is_some()).unwrap_or(usize::MAX)
    }
}

/// Tokens, and the keys of their whole pages. Hashing happens here, so that it need not delay a step.
#[derive(Clone, Debug)]
pub struct Prompt {
    pub(crate) tokens: Arc<[TokenId]>,
    /// The salt's key, then each page's.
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
        // A keyed hash for pages and a plain one here: no salt can pose as a page.
        let keys = vec![PageKey(blake3::hash(salt).into())];
        let mut prompt = Self { tokens: tokens.clone(), keys, is_private: !salt.is_empty(), embeddings };
        for (index, page) in tokens.as_chunks().0.iter().enumerate() {
            prompt.keys.push(prompt.embed(prompt.keys[index], index).then(page));
        }
        prompt
    }

    /// Routers are told of its pages in spite of its salt.
    pub fn announced(self) -> Self {
        Self { is_private: false, ..self }
    }

    /// The key before a page, with the embeddings that start in that page.
    pub(crate) fn embed(&self, key: PageKey, page: usize) -> PageKey {
        self.embeddings.iter().filter(|it| it.positions.start / PAGE_TOKENS == page).fold(key, |key, it| {
            let place = [it.positions.start, it.positions.end].map(|at| (at as u64).to_le_bytes());
            PageKey(blake3::derive_key("tokmill embeddings", &[&key.0, &it.digest, place.as_flattened()].concat()))
        })
    }

    pub fn tokens(&self) -> &[TokenId] {
        &self.tokens
    }
}

/// Names a page's contents: a cryptographic hash of the salt and of all tokens and embeddings up to the page's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PageKey([u8; 32]);

impl PageKey {
    /// What routers know the page by.
    pub fn short(&self) -> u64 {
        u64::from_le_bytes(self.0.as_chunks().0[0])
    }

    /// The key of the page that follows this one and holds `tokens`.
    pub fn then(&self, tokens: &[TokenId; PAGE_TOKENS]) -> Self {
        Self(blake3::keyed_hash(&self.0, tokens.map(TokenId::to_le_bytes).as_flattened()).into())
    }

    /// Sets the pages that follow apart from dense ones, and from those that were made sparse in any other way.
    pub fn then_sparse(&self, sparse: &Sparse, prompt_len: usize) -> Self {
        let formula = if let Budget::Formula { top_k, ratio } = sparse.budget { Some((top_k, ratio)) } else { None };
        let settings = format!("{:?}", (sparse.policy, sparse.first, sparse.last, formula, prompt_len));
        Self(blake3::derive_key("tokmill sparse pages", &[&self.0, settings.as_bytes()].concat()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sequence::Sequence;

    #[test]
    fn an_embedding_changes_the_keys_from_its_page_on_even_if_the_reply_fills_that() {
        let keys = |embedding: Option<(usize, u8)>| {
            let embedding = embedding.map(|(at, digest)| Embedding {
                positions: at..at + 2,
                values: Arc::default(),
                digest: [digest; 32],
            });
            let prompt = Prompt::with_embeddings([7; 40].into(), &[], embedding.into_iter().collect());
            let mut sequence = Sequence::new(Job::new(prompt, 99, Sampling::default()).into(), 0, 0.0);
            (0..24).for_each(|_| sequence.push(7));
            (0..4).map(|page| (*sequence.keys(page).next().unwrap(), sequence.news(page).is_some())).collect::<Vec<_>>()
        };
        let shared = |a, b| keys(a).iter().zip(keys(b)).map(|(a, b)| a.0 == b.0).collect::<Vec<_>>();
        assert_eq!(shared(Some((16, 1)), Some((16, 1))), [true; 4]);
        for other in [None, Some((16, 2)), Some((17, 1))] {
            assert_eq!(shared(Some((16, 1)), other), [true, false, false, false]);
        }
        assert_eq!(shared(Some((35, 1)), Some((35, 2))), [true, true, false, false]);
        assert_eq!(keys(Some((35, 1))).iter().map(|page| page.1).collect::<Vec<_>>(), [true, true, false, false]);
    }
}
