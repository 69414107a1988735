//! A tokenizer from SentencePiece's `tokenizer.model`.

use std::cmp::Reverse;
use std::collections::HashSet;

use anyhow::{Result, anyhow};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::models::unigram::Unigram;
use tokenizers::{AddedToken, ModelWrapper};
use tokmill_program::TokenId;

use super::added::Listed;
use crate::config::sentencepiece::{CONTROL, Model, NORMAL, UNIGRAM, USER_DEFINED};
use crate::config::{Class, Config};
use crate::tokenizer::merges;
use crate::tokenizer::pipeline::{self, Pipeline};

pub fn encoder(model: &Model, config: &Config, listed: &mut Listed) -> Result<tokenizers::Tokenizer> {
    let is_generic = config.class == Class::Generic;
    let mut encoder = if is_generic { follow_file(model, config, listed)? } else { vocabulary_only(model)? };
    // A list in the settings takes the place of the file's special tokens.
    if config.extra_tokens().is_some() {
        return Ok(encoder);
    }
    // The generic class finds user-defined pieces when it splits words.
    let added = model.pieces.iter().filter(|piece| piece.kind == CONTROL || piece.kind == USER_DEFINED && !is_generic);
    let added = added.filter(|piece| encoder.token_to_id(&piece.text).is_some());
    let added: Vec<_> =
        added.map(|piece| AddedToken::from(&piece.text, piece.kind == CONTROL).normalized(false)).collect();
    encoder.add_tokens(added).map_err(|error| anyhow!(error))?;
    Ok(encoder)
}

/// For a class that brings its own pipeline. It ranks merges by the ids of their results.
fn vocabulary_only(model: &Model) -> Result<tokenizers::Tokenizer> {
    let tokens = || (0..).zip(model.pieces.iter().map(|piece| piece.text.as_str()));
    let vocab: Vocab = tokens().map(|(id, text)| (text.to_owned(), id)).collect();
    let merges = merges::derive(tokens(), |half| vocab.contains_key(half), |a, b| a.id.cmp(&b.id));
    let bpe = BPE::builder().vocab_and_merges(vocab, merges).byte_fallback(true).fuse_unk(true);
    let bpe = bpe.unk_token(model.trainer.unk_piece.clone()).build();
    Ok(tokenizers::Tokenizer::new(bpe.map_err(|error| anyhow!(error))?))
}

fn follow_file(model: &Model, config: &Config, listed: &mut Listed) -> Result<tokenizers::Tokenizer> {
    let texts = renamed_pieces(model, listed);
    let of_kind =
        |kind| (0..).zip(texts.iter().copied()).filter(move |&(id, _)| model.pieces[id as usize].kind == kind);
    let user_defined: Vec<_> = of_kind(USER_DEFINED).map(|(_, text): (TokenId, _)| text).collect();
    let byte_fallback = model.trainer.byte_fallback;

    let core: ModelWrapper = if model.trainer.model_type == UNIGRAM {
        let scored = model.pieces.iter().map(|piece| (piece.text.clone(), f64::from(piece.score))).collect();
        let unknown = usize::try_from(model.trainer.unk_id).ok();
        Unigram::from(scored, unknown, byte_fallback).map_err(|error| anyhow!(error))?.into()
    } else {
        let normal: HashSet<_> = of_kind(NORMAL).map(|(_, text)| text).collect();
        let score = |id: TokenId| model.pieces[id as usize].score;
        let merges =
            merges::derive(of_kind(NORMAL), |half| normal.contains(half), |a, b| score(b.id).total_cmp(&score(a.id)));
        let vocab: Vocab = texts.iter().map(|&text| text.to_owned()).zip(0..).collect();
        let bpe = BPE::builder().vocab_and_merges(vocab, merges).byte_fallback(byte_fallback).fuse_unk(true);
        let bpe = bpe.unk_token(model.trainer.unk_piece.clone()).ignore_merges(!user_defined.is_empty());
        bpe.build().map_err(|error| anyhow!(error))?.into()
    };
    let encoder = file_pipeline(model, config.flag("legacy") != Some(false), user_defined).build(core)?;
    if model.normalizer.add_dummy_prefix {
        // A normalized token would only match with the prefix before it.
        listed.values_mut().for_each(|token| token.normalized = false);
    }
    Ok(encoder)
}

/// A fine-tuned model may give a spare piece a new text, by listing an added token with its id.
fn renamed_pieces<'a>(model: &'a Model, listed: &'a Listed) -> Vec<&'a str> {
    let pieces = || (0..).zip(model.pieces.iter().map(|piece| piece.text.as_str()));
    let kept: HashSet<_> = pieces().filter(|(id, _)| !listed.contains_key(id)).map(|(_, text)| text).collect();
    let new_text = |id| listed.get(&id).map(|token| token.content.as_str()).filter(|text| !kept.contains(text));
    pieces().map(|(id, text)| new_text(id).unwrap_or(text)).collect()
}

/// With `legacy`, the text after each special token gets the prefix too.
fn file_pipeline(model: &Model, legacy: bool, mut user_defined: Vec<&str>) -> Pipeline {
    let settings = &model.normalizer;
    let replace = |regex: &str, to: &str| json!({"type": "Replace", "pattern": {"Regex": regex}, "content": to});
    let mut pipeline = Pipeline::default();
    if !settings.precompiled_charsmap.is_empty() {
        let charsmap = BASE64_STANDARD.encode(&settings.precompiled_charsmap);
        pipeline.normalizers.push(json!({"type": "Precompiled", "precompiled_charsmap": charsmap}));
    }
    if settings.remove_extra_whitespaces {
        pipeline.normalizers.extend([replace(r"\A +| +\z", ""), replace(" {2,}", " ")]);
    }
    if settings.escape_whitespaces {
        pipeline.normalizers.push(pipeline::replace(" ", "▁"));
    }
    if settings.add_dummy_prefix {
        // The pre-tokenizer leaves out the prefix of a text that starts with a space.
        pipeline.normalizers.extend(legacy.then(|| replace(r"\A▁", "▁▁")));
        pipeline.pre_tokenizers.push(pipeline::metaspace(if legacy { "always" } else { "first" }));
    }
    if !user_defined.is_empty() {
        user_defined.sort_by_key(|text| Reverse(text.len()));
        let alternatives: Vec<_> = user_defined.into_iter().map(regex::escape).collect();
        pipeline.pre_tokenizers.push(pipeline::split(&alternatives.join("|")));
    }
    pipeline.decoders = pipeline::sentencepiece_decoders(settings.add_dummy_prefix);
    pipeline
}
