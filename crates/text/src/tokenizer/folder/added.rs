//! Added tokens that a folder declares outside its vocabulary's file. They are matched whole, before words are split.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;
use tokenizers::AddedToken;
use tokmill_program::TokenId;

use crate::config::{Config, read_object, token_text};

pub type Listed = BTreeMap<TokenId, AddedToken>;

/// The tokens that the settings list by id, or in older folders `added_tokens.json`.
pub fn listed(folder: &Path, config: &Config) -> Result<Listed> {
    if let Some(listed) = config.get("added_tokens_decoder") {
        let entry = |(id, token): (&String, &Value)| Some((id.parse().ok()?, parse(token, token["special"] == true)?));
        let tokens = listed.as_object().and_then(|listed| listed.iter().map(entry).collect());
        return tokens.context("added_tokens_decoder in tokenizer_config.json is malformed");
    }
    let special: HashSet<_> = special_tokens(config).filter_map(token_text).collect();
    let mut tokens = Listed::new();
    for (text, id) in read_object(&folder.join("added_tokens.json"))? {
        let id = id.as_u64().and_then(|id| id.try_into().ok());
        let id = id.with_context(|| format!("added_tokens.json has no id for {text:?}"))?;
        let is_special = special.contains(text.as_str());
        tokens.insert(id, AddedToken::from(text, is_special));
    }
    Ok(tokens)
}

/// Adds the listed tokens, and then the special tokens that are still missing. A new token takes the next free id.
pub fn add(encoder: &mut tokenizers::Tokenizer, listed: Listed, config: &Config) -> Result<()> {
    let present = encoder.get_added_vocabulary().get_vocab();
    let named: HashSet<_> = config.named_tokens().filter_map(|(_, token)| token_text(token)).collect();
    // The flags in the settings override those in the vocabulary's file. `added_tokens.json` has none.
    let overrides = config.get("added_tokens_decoder").is_some();
    let mut tokens: Vec<_> =
        listed.into_values().filter(|token| overrides || !present.contains_key(&token.content)).collect();
    for token in &mut tokens {
        token.special |= named.contains(token.content.as_str());
    }
    let mut known: HashSet<_> = tokens.iter().map(|token| token.content.clone()).collect();
    for token in special_tokens(config).filter_map(|token| parse(token, true)) {
        if !present.contains_key(&token.content) && known.insert(token.content.clone()) {
            tokens.push(token);
        }
    }
    if !tokens.is_empty() {
        encoder.add_tokens(tokens).map_err(|error| anyhow!(error))?;
    }
    Ok(())
}

fn special_tokens(config: &Config) -> impl Iterator<Item = &Value> {
    config.named_tokens().map(|(_, token)| token).chain(config.extra_tokens().into_iter().flatten())
}

fn parse(token: &Value, special: bool) -> Option<AddedToken> {
    let added = AddedToken::from(token_text(token)?, special)
        .single_word(token["single_word"] == true)
        .lstrip(token["lstrip"] == true)
        .rstrip(token["rstrip"] == true)
        .normalized(token["normalized"].as_bool().unwrap_or(!special));
    Some(added)
}
