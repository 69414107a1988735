//! Byte-level BPE. A file only names its pre-tokenizer, so what each name stands for is written out here.

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use tokenizers::models::bpe::BPE;
use tokmill_gguf::{Header, quote};

use super::keys::{MERGES, Recipe, architecture};
use crate::tokenizer::pipeline::{Pattern, Pipeline};

pub const PRE: &str = "tokenizer.ggml.pre";

struct PreTokenizer {
    names: &'static [&'static str],
    /// Without one, words are split as GPT-2 splits them.
    pattern: Option<Pattern>,
    /// Each digit is split off first.
    single_digits: bool,
    /// As in tiktoken, a word that is a token is never merged up from its bytes.
    ignore_merges: bool,
    adds_bos: bool,
}

const GPT2: PreTokenizer =
    PreTokenizer { names: &["gpt-2"], pattern: None, single_digits: false, ignore_merges: false, adds_bos: false };
const LLAMA3: PreTokenizer = PreTokenizer {
    names: &["llama-bpe", "llama3", "llama-v3"],
    pattern: Some(Pattern::Llama3),
    single_digits: false,
    ignore_merges: true,
    adds_bos: true,
};

const PRE_TOKENIZERS: [PreTokenizer; 9] = [
    GPT2,
    PreTokenizer { names: &["smollm", "starcoder", "refact"], single_digits: true, ..GPT2 },
    LLAMA3,
    PreTokenizer { names: &["smaug-bpe"], adds_bos: false, ..LLAMA3 },
    PreTokenizer { names: &["dbrx"], pattern: Some(Pattern::Llama3), ..GPT2 },
    PreTokenizer { names: &["qwen2", "deepseek-r1-qwen"], pattern: Some(Pattern::Qwen2), ..GPT2 },
    PreTokenizer { names: &["qwen35"], pattern: Some(Pattern::Qwen35), ..GPT2 },
    PreTokenizer { names: &["tekken", "pixtral"], pattern: Some(Pattern::Tekken), ..LLAMA3 },
    PreTokenizer { names: &["gpt-4o"], pattern: Some(Pattern::Gpt4o), ..GPT2 },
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

    let mut pipeline = Pipeline::byte_level(known.pattern.map(Pattern::regex).as_deref(), false);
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
