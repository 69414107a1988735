//! The steps around a tokenizer's model, written as `tokenizer.json` writes them, for files that do not spell them out.

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tokenizers::{DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper};
use tokmill_program::TokenId;

/// The regular expressions that split text into words, named for the models that first used them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pattern {
    Llama3,
    Qwen2,
    /// As Qwen2, but combining marks count as letters.
    Qwen35,
    Tekken,
    Gpt4o,
}

impl Pattern {
    /// [`super::cuts`] relies on where each of these ends a word.
    pub const ALL: [Self; 5] = [Self::Llama3, Self::Qwen2, Self::Qwen35, Self::Tekken, Self::Gpt4o];

    pub fn regex(self) -> String {
        const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
        /// What may lead a word: mostly a space.
        const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
        const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
        const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
        const SIGNS: &str = r" ?[^\s\p{L}\p{N}]+";
        const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
        let digits = if matches!(self, Self::Llama3 | Self::Gpt4o) { r"\p{N}{1,3}" } else { r"\p{N}" };
        match self {
            Self::Llama3 | Self::Qwen2 => format!(r"{CONTRACTION}|{LEAD}\p{{L}}+|{digits}|{SIGNS}[\r\n]*|{SPACES}"),
            Self::Qwen35 => {
                format!(r"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+|{digits}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}")
            }
            Self::Tekken | Self::Gpt4o => {
                let end = if self == Self::Gpt4o { format!("{CONTRACTION}?") } else { String::new() };
                format!(r"{LEAD}{UPPER}*{LOWER}+{end}|{LEAD}{UPPER}+{LOWER}*{end}|{digits}|{SIGNS}[\r\n/]*|{SPACES}")
            }
        }
    }
}

#[derive(Default)]
pub struct Pipeline {
    pub normalizers: Vec<Value>,
    pub pre_tokenizers: Vec<Value>,
    pub decoders: Vec<Value>,
}

impl Pipeline {
    /// Byte-level BPE. Without a regex it splits words as GPT-2 does.
    pub fn byte_level(regex: Option<&str>, add_prefix_space: bool) -> Self {
        let bytes = json!({
            "type": "ByteLevel", "add_prefix_space": add_prefix_space,
            "trim_offsets": false, "use_regex": regex.is_none(),
        });
        let pre_tokenizers = regex.map(split).into_iter().chain([bytes.clone()]).collect();
        Self { normalizers: Vec::new(), pre_tokenizers, decoders: vec![bytes] }
    }

    /// SentencePiece, where a space is `▁`. One more is put before the `first` stretch of a text, or before each
    /// stretch between special tokens (`always`), or `never`.
    pub fn sentencepiece(prepend_scheme: &str) -> Self {
        Self {
            normalizers: Vec::new(),
            pre_tokenizers: vec![metaspace(prepend_scheme)],
            decoders: sentencepiece_decoders(prepend_scheme != "never"),
        }
    }

    pub fn build(self, model: impl Into<ModelWrapper>) -> Result<tokenizers::Tokenizer> {
        let mut encoder = tokenizers::Tokenizer::new(model);
        self.install(&mut encoder)?;
        Ok(encoder)
    }

    /// Replaces the encoder's own steps.
    pub fn install(self, encoder: &mut tokenizers::Tokenizer) -> Result<()> {
        let normalizer = sequence::<NormalizerWrapper>("normalizers", self.normalizers)?;
        encoder.with_normalizer(normalizer).map_err(|error| anyhow!(error))?;
        encoder.with_pre_tokenizer(sequence::<PreTokenizerWrapper>("pretokenizers", self.pre_tokenizers)?);
        encoder.with_decoder(sequence::<DecoderWrapper>("decoders", self.decoders)?);
        Ok(())
    }
}

/// Makes each match a word of its own.
pub fn split(regex: &str) -> Value {
    json!({"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": false})
}

pub fn replace(from: &str, to: &str) -> Value {
    json!({"type": "Replace", "pattern": {"String": from}, "content": to})
}

pub fn metaspace(prepend_scheme: &str) -> Value {
    json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": false})
}

pub fn sentencepiece_decoders(drops_leading_space: bool) -> Vec<Value> {
    let strip = json!({"type": "Strip", "content": " ", "start": u8::from(drops_leading_space), "stop": 0});
    vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"}), strip]
}

/// Makes the encoder put these tokens, given by id and text, around a text.
pub fn frame(
    encoder: &mut tokenizers::Tokenizer,
    bos: Option<(TokenId, &str)>,
    eos: Option<(TokenId, &str)>,
) -> Result<()> {
    let mut tokens = Map::new();
    let mut piece = |role: &str, token: Option<(TokenId, &str)>| {
        let (id, text) = token?;
        tokens.insert(role.into(), json!({"id": role, "ids": [id], "tokens": [text]}));
        Some(json!({"SpecialToken": {"id": role, "type_id": 0}}))
    };
    let [bos, eos] = [piece("bos", bos), piece("eos", eos)];
    let framed = |id| {
        Vec::from_iter(
            [bos.clone(), Some(json!({"Sequence": {"id": id, "type_id": 0}})), eos.clone()].into_iter().flatten(),
        )
    };
    let pair = [framed("A"), framed("B")].concat();
    let step = json!({"type": "TemplateProcessing", "single": framed("A"), "pair": pair, "special_tokens": tokens});
    encoder.with_post_processor(Some(parse::<PostProcessorWrapper>(&step)?));
    Ok(())
}

/// The steps of a normalizer or a pre-tokenizer, as `tokenizer.json` writes them.
pub fn steps(mut step: Value, key: &str) -> Vec<Value> {
    match step.get_mut(key).map(Value::take) {
        Some(Value::Array(sequence)) => sequence,
        _ if step.is_null() => Vec::new(),
        _ => vec![step],
    }
}

fn sequence<T: DeserializeOwned>(key: &str, steps: Vec<Value>) -> Result<Option<T>> {
    match steps.as_slice() {
        [] => Ok(None),
        [step] => parse(step).map(Some),
        _ => parse(&json!({"type": "Sequence", key: steps})).map(Some),
    }
}

/// Some steps can only be read from text.
fn parse<T: DeserializeOwned>(step: &Value) -> Result<T> {
    Ok(serde_json::from_str(&step.to_string())?)
}
