//! What the prefix cache finds a page by.

use tokmill_program::{PAGE_TOKENS, TokenId};
use tokmill_runtime::Embedding;
use tokmill_runtime::sparse::{Budget, Sparse};

/// Names a page's contents: a cryptographic hash of the salt and of all tokens and embeddings up to the page's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PageKey([u8; 32]);

impl PageKey {
    /// What comes before the first page. The hash is plain and those of pages are keyed, so no salt can pose as a page.
    pub fn of_salt(salt: &[u8]) -> Self {
        Self(blake3::hash(salt).into())
    }

    /// The key of the page that follows this one and holds `tokens`.
    pub fn then(&self, tokens: &[TokenId; PAGE_TOKENS]) -> Self {
        Self(blake3::keyed_hash(&self.0, tokens.map(TokenId::to_le_bytes).as_flattened()).into())
    }

    /// Makes the pages that follow depend on an embedding and its positions.
    pub fn then_embedding(&self, embedding: &Embedding) -> Self {
        let positions = [embedding.positions.start, embedding.positions.end].map(|at| (at as u64).to_le_bytes());
        let material = [&self.0, &embedding.digest, positions.as_flattened()].concat();
        Self(blake3::derive_key("tokmill embeddings", &material))
    }

    /// Sets the pages that follow apart from dense ones, and from those that were made sparse in any other way.
    pub fn then_sparse(&self, sparse: &Sparse, prompt_len: usize) -> Self {
        let formula = if let Budget::Formula { top_k, ratio } = sparse.budget { Some((top_k, ratio)) } else { None };
        let settings = format!("{:?}", (sparse.policy, sparse.first, sparse.last, formula, prompt_len));
        Self(blake3::derive_key("tokmill sparse pages", &[&self.0, settings.as_bytes()].concat()))
    }

    /// The key of the same tokens' page in a cache group. No hashing is needed: to find a key that differs from another
    /// in just these bits is as hard as to find an equal one.
    pub fn in_group(mut self, group: usize) -> Self {
        let last = &mut self.0.as_chunks_mut().0[3];
        *last = (u64::from_le_bytes(*last) ^ group as u64).to_le_bytes();
        self
    }

    /// What routers know the page by.
    pub fn short(&self) -> u64 {
        u64::from_le_bytes(self.0.as_chunks().0[0])
    }
}
