//! Byte-level BPE. A file only names its pre-tokenizer, so what each name stands for is written out here.

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use tokenizers::models::bpe::BPE;
use tokmill_gguf::{Header, quote};

use super::keys::{MERGES, Recipe, architecture};
use crate::tokenizer::pipeline::{Pattern, Pipeline, split};

pub const PRE: &str = "tokenizer.ggml.pre";

struct PreTokenizer {
    names: &'static [&'static str],
    /// Without one, words are split as GPT-2 splits them.
    pattern: Option<Pattern>,
    /// Each digit is split off first.
    single_digits: bool,
    /// Expressions in place of those two. Each splits the words that the one before it made.
    passes: &'static [&'static str],
    /// As in tiktoken, a word that is a token is never merged up from its bytes.
    ignore_merges: bool,
    adds_bos: bool,
}

const GPT2: PreTokenizer = PreTokenizer {
    names: &["gpt-2"],
    pattern: None,
    single_digits: false,
    passes: &[],
    ignore_merges: false,
    adds_bos: false,
};
const LLAMA3: PreTokenizer = PreTokenizer {
    names: &["llama-bpe", "llama3", "llama-v3", "lfm2"],
    pattern: Some(Pattern::Llama3),
    ignore_merges: true,
    adds_bos: true,
    ..GPT2
};

/// Digits by threes, then runs of Chinese and Japanese, then words. An ASCII sign may lead an ASCII word.
const DEEPSEEK_V3: [&str; 3] = [
    r"\p{N}{1,3}",
    "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+",
    concat!(
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*",
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
];

const PRE_TOKENIZERS: [PreTokenizer; 10] = [
    GPT2,
    PreTokenizer { names: &["smollm", "starcoder", "refact"], single_digits: true, ..GPT2 },
    LLAMA3,
    PreTokenizer { names: &["smaug-bpe", "glm4"], adds_bos: false, ..LLAMA3 },
    PreTokenizer { names: &["dbrx"], pattern: Some(Pattern::Llama3), ..GPT2 },
    PreTokenizer { names: &["qwen2", "deepseek-r1-qwen"], pattern: Some(Pattern::Qwen2), ..GPT2 },
    PreTokenizer { names: &["qwen35"], pattern: Some(Pattern::Qwen35), ..GPT2 },
    PreTokenizer { names: &["tekken", "pixtral"], pattern: Some(Pattern::Tekken), ..LLAMA3 },
    PreTokenizer { names: &["gpt-4o"], pattern: Some(Pattern::Gpt4o), ..GPT2 },
    PreTokenizer { names: &["deepseek-v3"], passes: &DEEPSEEK_V3, ..GPT2 },
];

pub fn recipe(header: &Header) -> Result<Recipe> {
    let name: &str = (header.get(PRE)?)
        .with_context(|| format!("{PRE} is missing, so how it cuts words is unknown; convert the model again"))?;
    // The converter takes Granite 3's tokenizer for Refact's, from which it differs in spaces before a digit.
    let name = if name == "refact" && architecture(header)?.starts_with("granite") { "gpt-2" } else { name };
    let Some(known) = PRE_TOKENIZERS.iter().find(|known| known.names.contains(&name)) else {
        let names = PRE_TOKENIZERS.map(|known| known.names.join(", ")).join(", ");
        bail!("{PRE} is {}, but the supported pre-tokenizers are {names}", quote(name));
    };
    ensure!(header.lists.contains_key(MERGES), "{MERGES} is missing");
    let key = "tokenizer.ggml.normalizer.lowercase";
    ensure!(header.get(key)? != Some(true), "{key} is on, which is not supported");

    let pattern = known.pattern.map(Pattern::regex);
    let mut passes = known.passes.to_vec();
    let mut pipeline = Pipeline::byte_level(passes.pop().or(pattern.as_deref()), false);
    pipeline.pre_tokenizers.splice(..0, passes.into_iter().map(split));
    if known.single_digits {
        pipeline.pre_tokenizers.insert(0, json!({"type": "Digits", "individual_digits": true}));
    }
    if header
        .get("tokenizer.ggml.normalizer.nfc")?
        .unwrap_or(matches!(known.pattern, Some(Pattern::Qwen2 | Pattern::Qwen35)))
    {
        pipeline.normalizers.push(json!({"type": "NFC"}));
    }
    let model = BPE::builder().ignore_merges(known.ignore_merges);
    Ok(Recipe { pipeline, model, merges: Vec::new(), adds_bos: known.adds_bos })
}
