//! SentencePiece's BPE, which joins the two neighbours that make the piece with the best score.

use std::cmp::Reverse;

use anyhow::{Result, ensure};
use serde_json::json;
use tokenizers::models::bpe::{BPE, BpeBuilder, Merges, Vocab};
use tokmill_gguf::Header;

use super::keys::{MERGES, Recipe, is_phi, per_token};
use crate::config::gguf::{TOKENS, token};
use crate::config::sentencepiece::NORMAL;
use crate::tokenizer::merges::{self, Merge};
use crate::tokenizer::pipeline::{self, Pipeline};

pub fn recipe(header: &Header, vocab: &Vocab, kinds: &[i32]) -> Result<Recipe> {
    let pipeline = match header.get("tokenizer.ggml.metaspace.prepend_scheme")? {
        _ if header.get("tokenizer.ggml.add_space_prefix")? == Some(false) => Pipeline::sentencepiece("never"),
        Some(scheme) => Pipeline::sentencepiece(scheme),
        // Phi-3 puts a space before each stretch of text, even one that starts with a space.
        None if is_phi(header)? => Pipeline {
            normalizers: vec![json!({"type": "Prepend", "prepend": "▁"}), pipeline::replace(" ", "▁")],
            pre_tokenizers: Vec::new(),
            decoders: pipeline::sentencepiece_decoders(true),
        },
        None => Pipeline::sentencepiece("first"),
    };
    Ok(Recipe { pipeline, model: model(header)?, merges: merges(header, vocab, kinds)?, adds_bos: true })
}

/// Gemma 4's files list their merges, and their scores mean nothing.
pub fn recipe_of_gemma4(header: &Header) -> Result<Recipe> {
    ensure!(header.lists.contains_key(MERGES), "{MERGES} is missing");
    let key = "tokenizer.ggml.add_space_prefix";
    ensure!(header.get(key)? != Some(true), "{key} is on, which is not supported for gemma4");
    Ok(Recipe { pipeline: Pipeline::sentencepiece("never"), model: model(header)?, merges: Vec::new(), adds_bos: true })
}

fn model(header: &Header) -> Result<BpeBuilder> {
    let mut model = BPE::builder().byte_fallback(true).fuse_unk(true);
    if let Some((_, text)) = token(header, "unknown")? {
        model = model.unk_token(text.into());
    }
    Ok(model)
}

/// Every way to make a piece from two others, best first.
fn merges(header: &Header, vocab: &Vocab, kinds: &[i32]) -> Result<Merges> {
    let tokens = header.texts(TOKENS)?;
    let scores = per_token(header, "tokenizer.ggml.scores", 0.0)?;
    let pieces = (0..).zip(tokens.iter().map(String::as_str)).filter(|&(id, _)| kinds[id as usize] == NORMAL);
    // Runs of spaces share one score. They join last, and from the left, so the longest grows first.
    let run = |merge: &Merge| tokens[merge.id as usize].chars().all(|c| c == '▁').then_some(Reverse(merge.left.len()));
    let order = |a: &Merge, b: &Merge| {
        let by_score = scores[b.id as usize].total_cmp(&scores[a.id as usize]);
        by_score.then_with(|| run(a).cmp(&run(b)))
    };
    Ok(merges::derive(pieces, |half| vocab.contains_key(half), order))
}
