//! Byte-level BPE. A file only names the way in which text is cut into words, so each way is written out here.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokenizers::models::bpe::BPE;
use tokmill_gguf::{Header, quote};

use super::{MERGES, Recipe};

const PRE: &str = "tokenizer.ggml.pre";

#[derive(Clone, Copy, PartialEq)]
enum Words {
    Gpt2,
    /// As GPT-2, with each digit by itself.
    StarCoder,
    Llama3,
    Qwen2,
    Tekken,
}

const NAMES: [(Words, &[&str]); 5] = [
    (Words::Gpt2, &["gpt-2"]),
    (Words::StarCoder, &["smollm", "starcoder", "refact"]),
    (Words::Llama3, &["llama-bpe", "llama3", "llama-v3"]),
    (Words::Qwen2, &["qwen2", "deepseek-r1-qwen"]),
    (Words::Tekken, &["tekken", "pixtral"]),
];

const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
/// What may lead a word: mostly a space.
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
const SIGNS: &str = r" ?[^\s\p{L}\p{N}]+";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

pub(super) fn recipe(header: &Header) -> Result<Recipe> {
    let name: &str = (header.get(PRE)?)
        .with_context(|| format!("{PRE} is missing, so how it cuts words is unknown; convert the model again"))?;
    let Some(&(words, _)) = NAMES.iter().find(|(_, names)| names.contains(&name)) else {
        let names = NAMES.map(|(_, names)| names.join(", ")).join(", ");
        bail!("{PRE} is {}, but the supported pre-tokenizers are {names}", quote(name));
    };
    // The converter takes Granite's tokenizer for Refact's, from which it differs in spaces before a digit.
    let is_granite = name == "refact" && header.get("general.architecture")? == Some("granitemoe");
    let words = if is_granite { Words::Gpt2 } else { words };
    ensure!(header.lists.contains_key(MERGES), "{MERGES} is missing");
    let key = "tokenizer.ggml.normalizer.lowercase";
    ensure!(header.get(key)? != Some(true), "{key} is on, which is not supported");

    let bytes = |use_regex: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex});
    let split = |pattern: String| -> Vec<Value> {
        vec![
            json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}),
            bytes(false),
        ]
    };
    let cuts = match words {
        Words::Gpt2 => vec![bytes(true)],
        Words::StarCoder => vec![json!({"type": "Digits", "individual_digits": true}), bytes(true)],
        Words::Llama3 => split(format!(r"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*|{SPACES}")),
        Words::Qwen2 => split(format!(r"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}|{SIGNS}[\r\n]*|{SPACES}")),
        Words::Tekken => {
            split(format!(r"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}|{SIGNS}[\r\n/]*|{SPACES}"))
        }
    };
    let composes = header.get("tokenizer.ggml.normalizer.nfc")?.unwrap_or(words == Words::Qwen2);
    let steps = json!({
        "normalizer": composes.then(|| json!({"type": "NFC"})),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": cuts},
        "decoder": bytes(false),
    });
    // These two come from tiktoken, where a word that is a token is never merged up from its bytes.
    let is_tiktoken = matches!(words, Words::Llama3 | Words::Tekken);
    Ok(Recipe { steps, model: BPE::builder().ignore_merges(is_tiktoken), merges: Vec::new(), adds_bos: is_tiktoken })
}
