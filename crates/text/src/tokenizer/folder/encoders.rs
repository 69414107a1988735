//! The tokenizers of BERT and XLM-RoBERTa, whose classes take little more than the vocabulary from their files.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde_json::json;
use tokenizers::ModelWrapper;
use tokenizers::models::bpe::Vocab;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::processors::bert::BertProcessing;

use super::super::pipeline::{Pipeline, steps};
use crate::config::{Class, Config, read_text};

pub fn from_vocab_txt(path: &Path, config: &Config) -> Result<tokenizers::Tokenizer> {
    let vocab: Vocab = read_text(path)?.lines().map(String::from).zip(0..).collect();
    let token = |role: &str, usual: &str| {
        let text = config.token(role).unwrap_or(usual);
        vocab.get(text).map(|&id| (text.to_owned(), id)).with_context(|| format!("it lacks the token {text}"))
    };
    let frame = BertProcessing::new(token("sep_token", "[SEP]")?, token("cls_token", "[CLS]")?);
    let (unknown, _) = token("unk_token", "[UNK]")?;
    let model = WordPiece::builder().vocab(vocab).unk_token(unknown).build().map_err(|error| anyhow!(error))?;
    let mut encoder = bert(config).build(model)?;
    encoder.with_post_processor(Some(frame));
    Ok(encoder)
}

/// `None` unless the class is one of the two, and the vocabulary is of its kind.
pub fn pipeline(encoder: &tokenizers::Tokenizer, config: &Config) -> Option<Pipeline> {
    match (config.class, encoder.get_model()) {
        (Class::Bert, ModelWrapper::WordPiece(_)) => Some(bert(config)),
        (Class::XlmRoberta, ModelWrapper::Unigram(_)) => Some(xlm_roberta(encoder, config)),
        _ => None,
    }
}

fn bert(config: &Config) -> Pipeline {
    let normalizer = json!({
        "type": "BertNormalizer",
        "clean_text": true,
        "handle_chinese_chars": config.flag("tokenize_chinese_chars").unwrap_or(true),
        "strip_accents": config.flag("strip_accents"),
        "lowercase": config.flag("do_lower_case").unwrap_or(true),
    });
    Pipeline {
        normalizers: vec![normalizer],
        pre_tokenizers: vec![json!({"type": "BertPreTokenizer"})],
        decoders: vec![json!({"type": "WordPiece", "prefix": "##", "cleanup": true})],
    }
}

fn xlm_roberta(encoder: &tokenizers::Tokenizer, config: &Config) -> Pipeline {
    let mut normalizers = steps(json!(encoder.get_normalizer()), "normalizers");
    normalizers.retain(|step| step["type"] == "Precompiled");
    let scheme = if config.flag("add_prefix_space") == Some(false) { "never" } else { "always" };
    let metaspace = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": true});
    let pre_tokenizers = vec![json!({"type": "WhitespaceSplit"}), metaspace.clone()];
    Pipeline { normalizers, pre_tokenizers, decoders: vec![metaspace] }
}
