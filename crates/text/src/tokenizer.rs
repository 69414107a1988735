//! Text to token ids, and back.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use tokenizers::AddedToken;
use tokmill_program::TokenId;

use crate::config::{Config, read_text};
use crate::gguf;
use crate::vocabulary::Vocabulary;

pub struct Tokenizer {
    encoder: tokenizers::Tokenizer,
    vocabulary: Vocabulary,
    bos: Option<TokenId>,
    eos: Option<TokenId>,
}

impl Tokenizer {
    /// Reads `tokenizer.json` and the settings beside it in a folder, or what a GGUF file has of them.
    pub fn load(model: &Path) -> Result<Self> {
        if model.is_file() {
            return gguf::read(model, |header| Self::new(gguf::encoder(header)?, &Config::of_gguf(header)?));
        }
        let config = Config::load(model)?;
        let path = model.join("tokenizer.json");
        Self::parse(&read_text(&path)?, &config).with_context(|| format!("cannot use {}", path.display()))
    }

    fn parse(json: &str, config: &Config) -> Result<Self> {
        let mut encoder: tokenizers::Tokenizer = serde_json::from_str(json)?;
        // Settings left over from training would cut or pad prompts without a word.
        encoder.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        add_configured_tokens(&mut encoder, config)?;
        Self::new(encoder, config)
    }

    fn new(encoder: tokenizers::Tokenizer, config: &Config) -> Result<Self> {
        let id = |role| encoder.token_to_id(config.token(role)?);
        Ok(Self { vocabulary: Vocabulary::new(&encoder)?, bos: id("bos_token"), eos: id("eos_token"), encoder })
    }

    /// `add_special_tokens` adds what the tokenizer puts around a text, but no BOS to one that starts with its own.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<TokenId>> {
        let encoding = self.encoder.encode_fast(text, add_special_tokens);
        let encoding = encoding.map_err(|error| anyhow!("cannot tokenize the text: {error}"))?;
        let ids = encoding.get_ids();
        let first_was_added = encoding.get_special_tokens_mask().first() == Some(&1);
        let doubled = first_was_added && self.bos.is_some_and(|bos| ids.starts_with(&[bos, bos]));
        Ok(ids[usize::from(doubled)..].to_vec())
    }

    /// Bytes that are not UTF-8 become U+FFFD.
    pub fn decode(&self, tokens: &[TokenId], skip_special_tokens: bool) -> String {
        let shown = tokens.iter().filter(|&&token| !(skip_special_tokens && self.is_special(token)));
        let bytes: Vec<u8> = shown.flat_map(|&token| self.token_bytes(token)).copied().collect();
        let start = usize::from(self.drops_leading_space() && bytes.starts_with(b" "));
        String::from_utf8_lossy(&bytes[start..]).into_owned()
    }

    /// What a token adds to a text, which may be part of a character. Empty if no token has this id.
    pub fn token_bytes(&self, token: TokenId) -> &[u8] {
        self.vocabulary.tokens.get(token as usize).map_or(&[], |token| &token.bytes)
    }

    pub fn is_special(&self, token: TokenId) -> bool {
        self.vocabulary.tokens.get(token as usize).is_some_and(|token| token.special)
    }

    /// The id of a token as the vocabulary spells it, such as `<|im_end|>`.
    pub fn token_id(&self, token: &str) -> Option<TokenId> {
        self.encoder.token_to_id(token)
    }

    /// One more than the largest id. A model may pad its own vocabulary past this.
    pub fn vocab_size(&self) -> usize {
        self.vocabulary.tokens.len()
    }

    pub fn eos(&self) -> Option<TokenId> {
        self.eos
    }

    pub(crate) fn drops_leading_space(&self) -> bool {
        self.vocabulary.drops_leading_space
    }
}

/// Adds the tokens that only the settings declare, as transformers does.
fn add_configured_tokens(encoder: &mut tokenizers::Tokenizer, config: &Config) -> Result<()> {
    let mut tokens = Vec::new();
    if let Some(listed) = config.get("added_tokens_decoder") {
        let by_id = BTreeMap::<TokenId, AddedToken>::deserialize(listed);
        tokens.extend(by_id.context("added_tokens_decoder in tokenizer_config.json is malformed")?.into_values());
    }
    let in_vocabulary = config.tokens().filter(|(_, text)| encoder.token_to_id(text).is_some());
    tokens.extend(in_vocabulary.map(|(_, text)| AddedToken::from(text, true)));
    tokens.retain(|token| !encoder.get_added_vocabulary().get_vocab().contains_key(&token.content));
    if !tokens.is_empty() {
        encoder.add_tokens(tokens).map_err(|error| anyhow!(error))?;
    }
    Ok(())
}
