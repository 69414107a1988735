//! The tokenizer in a GGUF file, rebuilt as the `tokenizer.json` that it was converted from.

mod byte_level;
mod sentencepiece;

use std::collections::hash_map::Entry;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value, json};
use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, BpeBuilder, Merges, Vocab};
use tokmill_gguf::{Header, quote};
use tokmill_program::TokenId;

const MODEL: &str = "tokenizer.ggml.model";
const TOKENS: &str = "tokenizer.ggml.tokens";
const KINDS: &str = "tokenizer.ggml.token_type";
const MERGES: &str = "tokenizer.ggml.merges";

const NORMAL: f64 = 1.0;
const UNKNOWN: f64 = 2.0;
const CONTROL: f64 = 3.0;
const USER_DEFINED: f64 = 4.0;
/// Padding, up to the width of the logits.
const UNUSED: f64 = 5.0;

/// What one kind of tokenizer does with its vocabulary.
struct Recipe {
    /// The normalizer, pre-tokenizer and decoder, as `tokenizer.json` has them.
    steps: Value,
    model: BpeBuilder,
    /// For a file that lists none.
    merges: Merges,
    /// For a file that does not say.
    adds_bos: bool,
}

/// What `take` makes of the keys of the model in `path`.
pub fn read<T>(path: &Path, take: impl FnOnce(&Header) -> Result<T>) -> Result<T> {
    let taken = tokmill_gguf::open(path).and_then(|parts| take(&parts[0].header));
    taken.with_context(|| format!("cannot use {}", path.display()))
}

/// What `tokenizer_config.json` would hold: the tokens with a role, and the chat templates.
pub fn settings(header: &Header) -> Result<Map<String, Value>> {
    let mut settings = Map::new();
    for (role, key) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
        if let Some((_, text)) = token(header, key)? {
            settings.insert(format!("{role}_token"), text.into());
        }
    }
    let mut templates = Vec::new();
    for (name, key) in [("default", "tokenizer.chat_template"), ("tool_use", "tokenizer.chat_template.tool_use")] {
        templates.extend(header.get::<&str>(key)?.map(|template| json!({"name": name, "template": template})));
    }
    settings.insert("chat_template".into(), templates.into());
    Ok(settings)
}

/// The token with a role. Writers put ids that no token has for a role that is not needed.
fn token<'a>(header: &'a Header, role: &str) -> Result<Option<(TokenId, &'a str)>> {
    let (key, tokens) = (format!("tokenizer.ggml.{role}_token_id"), header.texts(TOKENS)?);
    let is_sentencepiece = header.get(MODEL)? == Some("llama");
    let usual = ["unknown", "bos", "eos"].iter().position(|usual| is_sentencepiece && *usual == role);
    let Some(id) = header.get::<i64>(&key)?.or(usual.map(|id| id as i64)) else { return Ok(None) };
    let text = usize::try_from(id).ok().and_then(|id| tokens.get(id));
    ensure!(text.is_some() || role != "eos", "{key} is {id}, but there are {} tokens", tokens.len());
    Ok(text.map(|text| (id as TokenId, text.as_str())))
}

pub fn encoder(header: &Header) -> Result<tokenizers::Tokenizer> {
    let (tokens, mut kinds) = (header.texts(TOKENS)?, per_token(header, KINDS, NORMAL)?);
    // Other roles make no token special: files give them to plain ones, such as "!" for padding.
    if let Some((eos, _)) = token(header, "eos")? {
        kinds[eos as usize] = CONTROL;
    }
    let (mut vocab, mut added) = (Vocab::default(), Vec::new());
    for ((id, text), &kind) in (0..).zip(tokens).zip(&kinds).filter(|(_, kind)| **kind != UNUSED) {
        match vocab.entry(text.clone()) {
            Entry::Vacant(entry) => entry.insert(id),
            Entry::Occupied(first) => bail!("the tokens {} and {id} are both {}", first.get(), quote(text)),
        };
        if [UNKNOWN, CONTROL, USER_DEFINED].contains(&kind) {
            added.push(AddedToken::from(text, kind != USER_DEFINED).normalized(false));
        }
    }
    let listed = listed_merges(header, &vocab)?;
    let Recipe { mut steps, model, merges, adds_bos } =
        match header.get(MODEL)?.context(format!("{MODEL} is missing"))? {
            "gpt2" => byte_level::recipe(header)?,
            "llama" => sentencepiece::recipe(header, &vocab, &kinds)?,
            other => bail!("{MODEL} is {}, but the supported ones are gpt2 and llama", quote(other)),
        };
    steps["post_processor"] = frame(header, adds_bos)?;
    steps["model"] = serde_json::to_value(BPE::default())?;
    let model = model.vocab_and_merges(vocab, if listed.is_empty() { merges } else { listed });

    let mut encoder: tokenizers::Tokenizer = serde_json::from_str(&steps.to_string())?;
    encoder.with_model(model.build().map_err(|error| anyhow!(error))?);
    encoder.add_tokens(added).map_err(|error| anyhow!(error))?;
    Ok(encoder)
}

/// A list with a number for each token.
fn per_token(header: &Header, key: &str, default: f64) -> Result<Vec<f64>> {
    let (numbers, tokens) = (header.numbers(key)?, header.texts(TOKENS)?.len());
    ensure!([0, tokens].contains(&numbers.len()), "{key} has {} entries for {tokens} tokens", numbers.len());
    Ok(if numbers.is_empty() { vec![default; tokens] } else { numbers.into() })
}

fn listed_merges(header: &Header, vocab: &Vocab) -> Result<Merges> {
    let pair = |merge: &String| {
        let pair = merge.split_once(' ').map(|(left, right)| (left.to_owned(), right.to_owned()));
        let is_known = |(left, right): &(String, String)| {
            [left, right, &format!("{left}{right}")].iter().all(|&token| vocab.contains_key(token))
        };
        pair.filter(is_known).with_context(|| format!("{MERGES} has {}, which is not of its tokens", quote(merge)))
    };
    header.texts(MERGES)?.iter().map(pair).collect()
}

/// The post-processor, which puts tokens around a text.
fn frame(header: &Header, adds_bos: bool) -> Result<Value> {
    let (mut pieces, mut tokens) = (vec![json!({"Sequence": {"id": "A", "type_id": 0}})], Map::new());
    for (role, usually) in [("bos", adds_bos), ("eos", false)] {
        let key = format!("tokenizer.ggml.add_{role}_token");
        if header.get(&key)?.unwrap_or(usually) {
            let (id, text) = token(header, role)?.with_context(|| format!("{key} is on, but no token is {role}"))?;
            let place = if role == "bos" { 0 } else { pieces.len() };
            pieces.insert(place, json!({"SpecialToken": {"id": role, "type_id": 0}}));
            tokens.insert(role.into(), json!({"id": role, "ids": [id], "tokens": [text]}));
        }
    }
    Ok(json!({"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": tokens}))
}
