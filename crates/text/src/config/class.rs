//! The tokenizer class that transformers' `AutoTokenizer` picks for a folder.
//!
//! A class other than the generic one takes only the vocabulary and the merges from `tokenizer.json`, and splits text
//! in its own way. So the class decides the ids: Llama 2's file puts a `▁` after each special token, and its class
//! does not.

use std::path::Path;

use serde_json::{Map, Value};

use super::files::{VocabularyFile, read_object, read_text};
use super::sentencepiece;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// It follows the file. Every class that is not listed here is taken for this one.
    Generic,
    Llama,
    Gemma,
    Qwen2,
    Qwen35,
    Gpt2,
    Bert,
    XlmRoberta,
}

/// Model types that get this class whatever their settings name.
const FORCED: [(&str, Class); 13] = [
    ("granite", Class::Generic),
    ("granitemoe", Class::Generic),
    ("granitemoehybrid", Class::Generic),
    ("granitemoeshared", Class::Generic),
    ("ministral", Class::Generic),
    ("mistral", Class::Generic),
    ("mixtral", Class::Generic),
    ("phi3", Class::Generic),
    ("qwen2", Class::Qwen2),
    ("qwen3_5", Class::Qwen35),
    ("qwen3_5_moe", Class::Qwen35),
    ("qwen3_5_moe_text", Class::Qwen35),
    ("smolvlm", Class::Generic),
];

/// Model types that get this class if their settings name none.
const USUAL: [(&str, Class); 8] = [
    ("bert", Class::Bert),
    ("gemma3", Class::Gemma),
    ("gemma3_text", Class::Gemma),
    ("qwen3", Class::Qwen2),
    ("qwen3_moe", Class::Qwen2),
    ("qwen3_next", Class::Qwen2),
    ("qwen3_5_text", Class::Qwen35),
    ("xlm-roberta", Class::XlmRoberta),
];

impl Class {
    pub(super) fn of_folder(folder: &Path, settings: &Map<String, Value>) -> Self {
        // Whoever loads the weights reports a bad `config.json`.
        let model = read_object(&folder.join("config.json")).unwrap_or_default();
        let model_type = model.get("model_type").and_then(Value::as_str);
        let look_up = |table: &[(&str, Self)]| table.iter().find(|row| Some(row.0) == model_type).map(|row| row.1);
        let name = [settings, &model].into_iter().find_map(|file| file.get("tokenizer_class")?.as_str());
        let class = look_up(&FORCED).or(name.map(Self::named)).or(look_up(&USUAL)).unwrap_or(Self::Generic);
        // Many models with Llama 3's vocabulary still name Llama 2's class.
        if class == Self::Llama && is_byte_level(folder) { Self::Generic } else { class }
    }

    pub fn named(name: &str) -> Self {
        match name.strip_suffix("Fast").unwrap_or(name) {
            "LlamaTokenizer" => Self::Llama,
            "GemmaTokenizer" => Self::Gemma,
            "Qwen2Tokenizer" => Self::Qwen2,
            "Qwen3_5Tokenizer" => Self::Qwen35,
            "GPT2Tokenizer" => Self::Gpt2,
            "BertTokenizer" => Self::Bert,
            "XLMRobertaTokenizer" => Self::XlmRoberta,
            _ => Self::Generic,
        }
    }

    /// The special tokens, as (role, text), for roles that the settings do not mention.
    pub(super) fn default_tokens(self, folder: &Path) -> Vec<(&'static str, String)> {
        const END: &str = "<|endoftext|>";
        let tokens: &[(&str, &str)] = match self {
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Gemma => &[
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("unk_token", "<unk>"),
                ("pad_token", "<pad>"),
                ("mask_token", "<mask>"),
            ],
            Self::Qwen2 | Self::Qwen35 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
            // A vocabulary of another kind has other tokens, whatever class is named for it.
            Self::Bert if VocabularyFile::find(folder) == Some(VocabularyFile::VocabTxt) => &[
                ("unk_token", "[UNK]"),
                ("sep_token", "[SEP]"),
                ("pad_token", "[PAD]"),
                ("cls_token", "[CLS]"),
                ("mask_token", "[MASK]"),
            ],
            Self::Generic if VocabularyFile::find(folder) == Some(VocabularyFile::TokenizerModel) => {
                // Whoever loads the vocabulary reports a bad file.
                let model = sentencepiece::Model::read(&folder.join(VocabularyFile::TokenizerModel.name()));
                return model.map(|model| model.named_tokens()).unwrap_or_default();
            }
            Self::Generic | Self::Bert | Self::XlmRoberta => &[],
        };
        tokens.iter().map(|&(role, text)| (role, text.to_owned())).collect()
    }
}

fn is_byte_level(folder: &Path) -> bool {
    read_text(&folder.join(VocabularyFile::TokenizerJson.name())).is_ok_and(|json| json.contains("\"ByteLevel\""))
}
