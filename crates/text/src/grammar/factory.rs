//! Sets llguidance up for a vocabulary.

use std::sync::Arc;

use anyhow::{Result, ensure};
use llguidance::ParserFactory;
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use tokmill_program::TokenId;

use crate::tokenizer::Tokenizer;

/// The bytes of each token, as llguidance wants them.
pub type Words = Vec<Vec<u8>>;

pub fn words(tokenizer: &Tokenizer, eos: &[TokenId]) -> Words {
    let word = |token| match tokenizer.token_bytes(token) {
        // To llguidance this byte, which UTF-8 never uses, starts a token that no text matches.
        [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
        bytes if tokenizer.is_special(token) || eos.contains(&token) => {
            [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat()
        }
        bytes => bytes.to_vec(),
    };
    (0..tokenizer.vocab_size() as TokenId).map(word).collect()
}

/// `slices` are patterns for sets of tokens that many masks allow whole, which makes those masks quicker.
pub fn new(words: &Words, eos: &[TokenId], slices: &[String]) -> Result<ParserFactory> {
    ensure!(!eos.is_empty(), "structured output needs a model with an end-of-sequence token");
    let trie = TokTrie::from(&TokRxInfo::new(words.len() as TokenId, eos[0]), words).with_eos_tokens(eos);
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new(&tokens, InferenceCapabilities::default(), slices)?;
    // Logs and errors must not carry the reply's text.
    factory.quiet().limits_mut().verbose_errors = false;
    // The default is too few for an object with the most properties that we admit, all of them optional.
    factory.limits_mut().max_items_in_row = 10_000;
    Ok(factory)
}
