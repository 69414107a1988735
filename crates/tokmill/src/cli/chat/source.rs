//! What the loop needs of whatever writes the replies.

use anyhow::Result;
use serde_json::Value;

#[derive(Clone, Copy)]
pub struct Sampling {
    pub temperature: Option<f32>,
    pub max_tokens: Option<usize>,
}

/// What a reply has gained. It may be nothing.
#[derive(Default)]
pub struct Piece {
    pub reasoning: String,
    pub text: String,
    /// The reply reached its limit of tokens.
    pub is_cut_off: bool,
    pub usage: Option<Usage>,
}

/// The counts so far.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub completion_tokens: u64,
}

/// Dropping it cancels the reply.
pub type Pieces = Box<dyn Iterator<Item = Result<Piece>>>;

pub trait Source {
    /// `messages` are as in chat completions.
    fn reply(&self, messages: &[Value]) -> Pieces;
}

/// As it is safe to print: other control characters would be commands to the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "")
}
