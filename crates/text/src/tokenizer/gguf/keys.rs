//! What the readers of both kinds of vocabulary share.

use anyhow::{Result, ensure};
use tokenizers::models::bpe::{BpeBuilder, Merges};
use tokmill_gguf::Header;

use crate::config::gguf::TOKENS;
use crate::tokenizer::pipeline::Pipeline;

pub const MERGES: &str = "tokenizer.ggml.merges";

/// What one kind of tokenizer does with its vocabulary.
pub struct Recipe {
    pub pipeline: Pipeline,
    pub model: BpeBuilder,
    /// For a file that lists none.
    pub merges: Merges,
    /// For a file that does not say.
    pub adds_bos: bool,
}

pub fn architecture(header: &Header) -> Result<&str> {
    Ok(header.get("general.architecture")?.unwrap_or_default())
}

/// Phi-3, Phi-4 and Phi-4-mini share one architecture.
pub fn is_phi(header: &Header) -> Result<bool> {
    Ok(architecture(header)? == "phi3")
}

/// A list with a number for each token.
pub fn per_token(header: &Header, key: &str, default: f64) -> Result<Vec<f64>> {
    let numbers = header.numbers(key)?;
    let tokens = header.texts(TOKENS)?.len();
    ensure!([0, tokens].contains(&numbers.len()), "{key} has {} entries for {tokens} tokens", numbers.len());
    Ok(if numbers.is_empty() { vec![default; tokens] } else { numbers.into() })
}
