//! The tokenizer in a GGUF file, rebuilt as the one that it was converted from.

mod byte_level;
mod ends;
mod keys;
mod sentencepiece;

use std::collections::hash_map::Entry;

use anyhow::{Context, Result, anyhow, bail};
use tokenizers::AddedToken;
use tokenizers::models::bpe::{Merges, Vocab};
use tokmill_gguf::{Header, quote};
use tokmill_program::TokenId;

use super::pipeline;
use crate::config::gguf::{MODEL, TOKENS, token};
use crate::config::sentencepiece::{CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED};
use keys::{MERGES, Recipe, is_phi, per_token};

/// The encoder, and the tokens that end a sequence.
pub fn encoder(header: &Header) -> Result<(tokenizers::Tokenizer, Vec<TokenId>)> {
    let kinds = per_token(header, "tokenizer.ggml.token_type", NORMAL.into())?;
    let mut kinds: Vec<i32> = kinds.into_iter().map(|kind| kind as i32).collect();
    // Other roles make no token special: files give them to plain ones, such as "!" for padding.
    let ends = ends::find(header, &kinds)?;
    for &id in &ends {
        kinds[id as usize] = CONTROL;
    }

    let mut vocab = Vocab::default();
    let mut added = Vec::new();
    // Unused tokens are padding, up to the width of the logits.
    for ((id, text), &kind) in (0..).zip(header.texts(TOKENS)?).zip(&kinds).filter(|(_, kind)| **kind != UNUSED) {
        match vocab.entry(text.clone()) {
            Entry::Vacant(entry) => entry.insert(id),
            Entry::Occupied(first) => bail!("the tokens {} and {id} are both {}", first.get(), quote(text)),
        };
        if [UNKNOWN, CONTROL, USER_DEFINED].contains(&kind) {
            added.push(AddedToken::from(text, kind != USER_DEFINED).normalized(false));
        }
    }
    if is_phi(header)? {
        strip_spaces_as_phi(&mut added, header)?;
    }

    let listed = listed_merges(header, &vocab)?;
    let Recipe { pipeline, model, merges, adds_bos } =
        match header.get(MODEL)?.with_context(|| format!("{MODEL} is missing"))? {
            "gpt2" => byte_level::recipe(header)?,
            "llama" => sentencepiece::recipe(header, &vocab, &kinds)?,
            "gemma4" => sentencepiece::recipe_of_gemma4(header)?,
            other => bail!("{MODEL} is {}, but the supported ones are gpt2, llama and gemma4", quote(other)),
        };
    let model = model.vocab_and_merges(vocab, if listed.is_empty() { merges } else { listed });
    let mut encoder = pipeline.build(model.build().map_err(|error| anyhow!(error))?)?;
    encoder.add_tokens(added).map_err(|error| anyhow!(error))?;
    pipeline::frame(&mut encoder, framing_token(header, "bos", adds_bos)?, framing_token(header, "eos", false)?)?;
    Ok((encoder, ends))
}

/// The added tokens of Phi's tokenizers take in the spaces beside them, which a GGUF file does not record.
fn strip_spaces_as_phi(added: &mut [AddedToken], header: &Header) -> Result<()> {
    let is_phi4 = header.get(byte_level::PRE)? == Some("dbrx");
    for token in added {
        token.lstrip = is_phi4;
        token.rstrip = is_phi4 || !["<unk>", "<s>", "<|endoftext|>", "<|endofprompt|>"].contains(&&*token.content);
    }
    Ok(())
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

/// The token of this role, if it goes around every text.
fn framing_token<'a>(header: &'a Header, role: &str, default: bool) -> Result<Option<(TokenId, &'a str)>> {
    let key = format!("tokenizer.ggml.add_{role}_token");
    if !header.get(&key)?.unwrap_or(default) {
        return Ok(None);
    }
    token(header, role)?.with_context(|| format!("{key} is on, but no token is {role}")).map(Some)
}
