//! Vocabularies in tiktoken's manner, which are byte strings in the order of their rank: Mistral's `tekken.json`, and
//! Llama 3's `tokenizer.model`.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, Vocab};
use tokmill_program::TokenId;

use super::added::Listed;
use crate::config::read_text;
use crate::tokenizer::merges::{self, Merge};
use crate::tokenizer::pipeline::{Pattern, Pipeline};
use crate::tokenizer::vocabulary::byte_alphabet;

/// Far above any real count. Each special token that a file only counts must be made up.
const MAX_SPECIAL_TOKENS: usize = 65_536;

/// The special tokens of a `tekken.json` that is too old to list them.
const FIRST_TEKKEN_SPECIALS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] \
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] \
    [/SYSTEM_PROMPT] [TOOL_CONTENT]";

#[derive(Deserialize)]
struct Tekken {
    config: TekkenConfig,
    vocab: Vec<TekkenToken>,
    special_tokens: Option<Vec<TekkenSpecial>>,
}

#[derive(Deserialize)]
struct TekkenConfig {
    pattern: String,
    /// With the special tokens. The file lists more tokens than the model has.
    default_vocab_size: Option<usize>,
    default_num_special_tokens: Option<usize>,
}

#[derive(Deserialize)]
struct TekkenToken {
    token_bytes: String,
}

#[derive(Deserialize)]
struct TekkenSpecial {
    rank: usize,
    token_str: String,
}

/// The special tokens take the first ids.
pub fn from_tekken(path: &Path) -> Result<tokenizers::Tokenizer> {
    let Tekken { config, vocab, special_tokens } = serde_json::from_str(&read_text(path)?)?;
    let mut specials: Vec<String> = match special_tokens {
        Some(mut listed) => {
            listed.sort_by_key(|token| token.rank);
            ensure!(listed.iter().map(|token| token.rank).eq(0..listed.len()), "the ranks of special_tokens have gaps");
            listed.into_iter().map(|token| token.token_str).collect()
        }
        None => FIRST_TEKKEN_SPECIALS.split(' ').map(String::from).collect(),
    };
    let count = config.default_num_special_tokens.unwrap_or(specials.len());
    ensure!(
        (specials.len()..=MAX_SPECIAL_TOKENS).contains(&count),
        "default_num_special_tokens is {count}, but must be from {} to {MAX_SPECIAL_TOKENS}",
        specials.len()
    );
    specials.extend((specials.len()..count).map(|id| format!("<SPECIAL_{id}>")));

    let kept = config.default_vocab_size.map_or(vocab.len(), |size| size.saturating_sub(count));
    let ranked = (count as TokenId..).zip(vocab.iter().take(kept).map(|token| token.token_bytes.as_str()));
    build(ranked, (0..).zip(specials).collect(), &config.pattern)
}

/// SentencePiece's file of the same name is not text.
pub fn is_tiktoken(path: &Path) -> bool {
    read_text(path).is_ok_and(|text| text.lines().next().and_then(tiktoken_line).is_some())
}

/// The listed tokens follow the ranks, and keep their ids.
pub fn from_tiktoken(path: &Path, listed: &Listed) -> Result<tokenizers::Tokenizer> {
    let text = read_text(path)?;
    let mut ranked = Vec::new();
    for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        ranked.push(tiktoken_line(line).with_context(|| format!("line {number} is not a token and its rank"))?);
    }
    let end = listed.last_key_value().map_or(0, |(&id, _)| id as usize + 1);
    ensure!(end <= ranked.len() + MAX_SPECIAL_TOKENS, "an added token has the id {}, far past its ranks", end - 1);
    let name = |id| listed.get(&id).map_or_else(|| format!("<|reserved_token_{id}|>"), |token| token.content.clone());
    let specials = (ranked.len() as TokenId..end as TokenId).map(|id| (id, name(id))).collect();
    build(ranked.into_iter(), specials, &Pattern::Llama3.regex())
}

fn tiktoken_line(line: &str) -> Option<(TokenId, &str)> {
    let (token, rank) = line.split_once(' ')?;
    Some((rank.trim().parse().ok()?, token))
}

/// `ranked` has each token's id, and its bytes in base64.
fn build<'a>(
    ranked: impl Iterator<Item = (TokenId, &'a str)>,
    specials: Vec<(TokenId, String)>,
    regex: &str,
) -> Result<tokenizers::Tokenizer> {
    let alphabet: Vec<char> = byte_alphabet().collect();
    let mut vocab = Vocab::default();
    for (id, encoded) in ranked {
        let bytes =
            BASE64_STANDARD.decode(encoded).map_err(|error| anyhow!("the token {id} is not base64: {error}"))?;
        vocab.insert(bytes.into_iter().map(|byte| alphabet[usize::from(byte)]).collect(), id);
    }
    let halves = |merge: &Merge| (vocab[merge.left], vocab[merge.right]);
    let merges = merges::derive(
        vocab.iter().map(|(token, &id)| (id, token.as_str())),
        |half| vocab.contains_key(half),
        |a, b| a.id.cmp(&b.id).then_with(|| halves(a).cmp(&halves(b))),
    );
    vocab.extend(specials.iter().map(|(id, text)| (text.clone(), *id)));

    // In tiktoken, a word that is a token is never merged up from its bytes.
    let model = BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(true).build();
    let mut encoder = Pipeline::byte_level(Some(regex), false).build(model.map_err(|error| anyhow!(error))?)?;
    let specials = specials.into_iter().map(|(_, text)| AddedToken::from(text, true));
    encoder.add_tokens(specials).map_err(|error| anyhow!(error))?;
    Ok(encoder)
}
