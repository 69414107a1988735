//! What a request has produced since its last update. Python gets each struct as a dict, which `_native.pyi` describes.

use pyo3::IntoPyObject;
use tokmill_engine::{Logprobs, TokenId};

#[derive(Default, IntoPyObject)]
pub struct Update {
    /// In the first update.
    pub prompt: Option<Prompt>,
    /// Those that have changed.
    pub choices: Vec<Choice>,
    /// What a pooling model yields: one vector, or one for each token.
    pub vectors: Vec<Vec<f32>>,
    pub cached_tokens: usize,
    pub finished: bool,
}

#[derive(Default, IntoPyObject)]
pub struct Prompt {
    pub token_ids: Vec<TokenId>,
    /// Of a conversation.
    pub text: Option<String>,
    /// For each token after the first, if they were asked for.
    pub logprobs: Vec<Candidates>,
}

#[derive(Default, IntoPyObject)]
pub struct Choice {
    pub index: usize,
    pub text: String,
    pub token_ids: Vec<TokenId>,
    pub logprobs: Vec<Candidates>,
    pub end: Option<End>,
}

#[derive(IntoPyObject)]
pub struct End {
    pub finish_reason: &'static str,
    pub stop_reason: Option<StopReason>,
    /// Each version with its first token, and the one after its last.
    pub weight_versions: Option<Vec<(String, usize, usize)>>,
    pub routed_experts: Option<Experts>,
}

#[derive(IntoPyObject)]
pub enum StopReason {
    Token(TokenId),
    Text(String),
}

#[derive(IntoPyObject)]
pub struct Experts {
    /// `[token][layer][rank]`, in 16 bits of this machine's order.
    pub ids: Vec<u8>,
    pub layers: usize,
    pub top_k: usize,
    pub experts: usize,
}

/// The id, logprob and rank of a token, and then of its alternatives.
pub type Candidates = Vec<(TokenId, f32, u32)>;

pub fn candidates(token: TokenId, scores: &Logprobs) -> Candidates {
    let others = scores.top.iter().zip(1..).filter(|((id, _), _)| *id != token);
    let others = others.map(|(&(id, logprob), rank)| (id, logprob, rank));
    [(token, scores.logprob, scores.rank)].into_iter().chain(others).collect()
}
