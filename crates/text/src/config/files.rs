//! The files of a model's folder.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

/// The file of a folder that holds the vocabulary.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum VocabularyFile {
    TokenizerJson,
    Tekken,
    /// SentencePiece's model, or tiktoken's ranks under the same name.
    TokenizerModel,
    /// With `merges.txt` beside it.
    VocabJson,
    /// BERT's, with a token on each line.
    VocabTxt,
}

impl VocabularyFile {
    /// The first that the folder has.
    pub fn find(folder: &Path) -> Option<Self> {
        let files = [Self::TokenizerJson, Self::Tekken, Self::TokenizerModel, Self::VocabJson, Self::VocabTxt];
        files.into_iter().find(|file| folder.join(file.name()).exists())
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::TokenizerJson => "tokenizer.json",
            Self::Tekken => "tekken.json",
            Self::TokenizerModel => "tokenizer.model",
            Self::VocabJson => "vocab.json",
            Self::VocabTxt => "vocab.txt",
        }
    }
}

/// A file's text, without a byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// A file's JSON object, or an empty one if there is no such file.
pub fn read_object(path: &Path) -> Result<Map<String, Value>> {
    if !path.exists() {
        return Ok(Map::new());
    }
    serde_json::from_str(&read_text(path)?).with_context(|| format!("{} is not a JSON object", path.display()))
}
