//! The tokenizer in a folder, built as transformers' `AutoTokenizer` builds it.

mod added;
mod encoders;
mod ranks;
mod sentencepiece;

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};
use tokenizers::ModelWrapper;
use tokenizers::models::bpe::{BPE, Vocab};

use super::pipeline::{self, Pattern, Pipeline};
use crate::config::{self, Class, Config, VocabularyFile, read_text};

pub fn encoder(folder: &Path, file: VocabularyFile, config: &Config) -> Result<tokenizers::Tokenizer> {
    let path = folder.join(file.name());
    let mut listed = added::listed(folder, config)?;
    let mut encoder = match file {
        VocabularyFile::TokenizerJson => with_class(from_tokenizer_json(&path)?, config)?,
        VocabularyFile::Tekken => ranks::from_tekken(&path)?,
        VocabularyFile::TokenizerModel if ranks::is_tiktoken(&path) => ranks::from_tiktoken(&path, &listed)?,
        VocabularyFile::TokenizerModel => {
            let model = config::sentencepiece::Model::read(&path)?;
            with_class(sentencepiece::encoder(&model, config, &mut listed)?, config)?
        }
        VocabularyFile::VocabJson => from_vocab_and_merges(&path, config)?,
        VocabularyFile::VocabTxt => encoders::from_vocab_txt(&path, config)?,
    };
    added::add(&mut encoder, listed, config)?;
    // Those two say for themselves what goes around a text.
    if !matches!(file, VocabularyFile::TokenizerJson | VocabularyFile::VocabTxt) {
        let token = |role: &str| {
            let text = config.token(role).filter(|_| config.flag(&format!("add_{role}")) == Some(true))?;
            Some((encoder.token_to_id(text)?, text))
        };
        let bos = token("bos_token");
        let eos = token("eos_token");
        pipeline::frame(&mut encoder, bos, eos)?;
    }
    Ok(encoder)
}

fn from_tokenizer_json(path: &Path) -> Result<tokenizers::Tokenizer> {
    let mut encoder: tokenizers::Tokenizer = serde_json::from_str(&read_text(path)?)?;
    // Settings left over from training would cut or pad prompts without a word.
    encoder.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
    Ok(encoder)
}

/// These two files do not say how words are split. So the class that the settings name decides, or else GPT-2's way.
fn from_vocab_and_merges(path: &Path, config: &Config) -> Result<tokenizers::Tokenizer> {
    let vocab: Vocab = serde_json::from_str(&read_text(path)?)?;
    let text = read_text(&path.with_file_name("merges.txt"))?;
    let mut merges = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        if !line.trim().is_empty() && !line.starts_with("#version") {
            let pair = line.trim_matches(' ').split_once(' ');
            let (left, right) = pair.with_context(|| format!("line {number} of merges.txt is not two tokens"))?;
            merges.push((left.to_owned(), right.to_owned()));
        }
    }
    let model =
        BPE::builder().vocab_and_merges(vocab, merges).build().map_err(|error| anyhow!("merges.txt: {error}"))?;
    let named = config.get("tokenizer_class").and_then(Value::as_str).map(Class::named);
    let qwen =
        [Some(config.class), named].into_iter().flatten().find(|class| matches!(class, Class::Qwen2 | Class::Qwen35));
    let pipeline = class_pipeline(qwen.unwrap_or(Class::Gpt2), config);
    pipeline.unwrap_or_default().build(model)
}

/// Replaces all but the vocabulary and the merges with what the class prescribes.
fn with_class(mut encoder: tokenizers::Tokenizer, config: &Config) -> Result<tokenizers::Tokenizer> {
    if let Some(pipeline) = encoders::pipeline(&encoder, config) {
        return pipeline.install(&mut encoder).map(|()| encoder);
    }
    let (Some(pipeline), ModelWrapper::BPE(model)) = (class_pipeline(config.class, config), encoder.get_model()) else {
        return Ok(encoder);
    };
    let byte_fallback = matches!(config.class, Class::Llama | Class::Gemma);
    // A copy of the model is costly, and few files need one.
    if model.byte_fallback != byte_fallback || model.ignore_merges || model.dropout.is_some() {
        let mut model = model.clone();
        model.byte_fallback = byte_fallback;
        model.ignore_merges = false;
        model.dropout = None;
        encoder.with_model(model);
    }
    pipeline.install(&mut encoder)?;
    Ok(encoder)
}

fn class_pipeline(class: Class, config: &Config) -> Option<Pipeline> {
    let add_prefix_space = config.flag("add_prefix_space");
    Some(match class {
        Class::Generic | Class::Bert | Class::XlmRoberta => return None,
        Class::Llama if add_prefix_space == Some(false) => Pipeline::sentencepiece("never"),
        Class::Llama if config.flag("legacy") == Some(true) => Pipeline::sentencepiece("always"),
        Class::Llama => Pipeline::sentencepiece("first"),
        Class::Gemma => Pipeline {
            normalizers: vec![pipeline::replace(" ", "▁")],
            pre_tokenizers: Vec::new(),
            decoders: pipeline::sentencepiece_decoders(false),
        },
        Class::Qwen2 | Class::Qwen35 => {
            let pattern = if class == Class::Qwen2 { Pattern::Qwen2 } else { Pattern::Qwen35 };
            let pipeline = Pipeline::byte_level(Some(&pattern.regex()), add_prefix_space == Some(true));
            Pipeline { normalizers: vec![json!({"type": "NFC"})], ..pipeline }
        }
        Class::Gpt2 => Pipeline::byte_level(None, add_prefix_space == Some(true)),
    })
}
