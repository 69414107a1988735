//! Where a text can be cut without changing its ids.
//!
//! The encoder takes up to 300 bytes of memory for each byte of text, so it gets a long text in pieces. It works in three
//! steps: it finds the added tokens, splits what is between them into words, and merges each word's characters. A cut is
//! safe if none of the three looks across it. That is worked out here for the steps that real tokenizers have. One with
//! any other step is cut only before added tokens.

use std::collections::{BTreeSet, HashSet};
use std::ops::Bound::{Included, Unbounded};

use serde_json::{Value, json};
use tokenizers::models::bpe::BPE;
use tokenizers::{ModelWrapper, Tokenizer};

use super::pipeline::{self, Pattern, steps};

/// How SentencePiece writes a space.
const META_SPACE: char = '▁';

pub enum Cut {
    /// An added token starts here, so the rest is encoded as it would be alone.
    BeforeAddedToken,
    /// The start of a text may get a space, so the rest is encoded after the character before it.
    BetweenWords,
}

pub struct Cuts {
    /// The neighbouring characters in added tokens.
    added_pairs: HashSet<[char; 2]>,
    /// The text after an added token starts anew, or loses its spaces.
    added_ends: HashSet<char>,
    /// The added tokens that match wherever they are spelled.
    sure_tokens: BTreeSet<String>,
    /// A normalizer may change other characters to ones that an added token has.
    is_ascii_only: bool,
    words: Words,
}

enum Words {
    /// One of the regular expressions in [`Pattern`], or GPT-2's, splits them.
    Split,
    /// Every space ends one, as in BERT and XLM-RoBERTa.
    Spaced,
    /// BPE runs over whole stretches. No merge joins two characters that are neighbours in no token.
    Merged {
        alphabet: HashSet<char>,
        pairs: HashSet<[char; 2]>,
    },
    Unknown,
}

impl Cuts {
    pub fn new(encoder: &Tokenizer) -> Self {
        let added = encoder.get_added_vocabulary().get_added_tokens_decoder();
        let normalizers = steps(json!(encoder.get_normalizer()), "normalizers");
        let pre_tokenizers = steps(json!(encoder.get_pre_tokenizer()), "pretokenizers");
        let composes = normalizers == [json!({"type": "NFC"})];
        // Such a token depends on the characters around it.
        let has_single_words = added.values().any(|token| token.single_word);
        let has_spaced_tokens = added.values().any(|token| token.content.contains(char::is_whitespace));
        let words = match encoder.get_model() {
            _ if has_single_words => Words::Unknown,
            _ if (composes || normalizers.is_empty()) && splits_words(&pre_tokenizers) => Words::Split,
            _ if !has_spaced_tokens && normalizers.iter().all(keeps_spaces) && splits_at_spaces(&pre_tokenizers) => {
                Words::Spaced
            }
            ModelWrapper::BPE(model) if normalizers.iter().chain(&pre_tokenizers).all(only_marks_spaces) => {
                merged(model)
            }
            _ => Words::Unknown,
        };
        let may_skip = has_single_words || encoder.get_encode_special_tokens();
        let sure = added.values().filter(|token| !may_skip && !token.normalized);
        Self {
            added_pairs: added.values().flat_map(|token| pairs(&token.content)).collect(),
            added_ends: added.values().filter_map(|token| token.content.chars().next_back()).collect(),
            sure_tokens: sure.map(|token| token.content.clone()).collect(),
            is_ascii_only: composes && added.values().any(|token| token.normalized),
            words,
        }
    }

    /// The first cut at or after byte `from`. None is next to `masked`, which stands for other characters.
    pub fn find(&self, text: &str, from: usize, masked: Option<char>) -> Option<(usize, Cut)> {
        let from = text.ceil_char_boundary(from);
        let mut previous = text[..from].chars().next_back()?;
        text[from..].char_indices().find_map(|(offset, after)| {
            let before = std::mem::replace(&mut previous, after);
            let is_masked = masked == Some(before) || masked == Some(after);
            let cut = self.between(before, after, &text[from + offset..]).filter(|_| !is_masked)?;
            Some((from + offset, cut))
        })
    }

    /// `rest` starts with `after`.
    fn between(&self, before: char, after: char, rest: &str) -> Option<Cut> {
        // Added tokens can take the spaces around them, and a run of spaces is split by what follows it.
        if before.is_whitespace() || before == META_SPACE || self.added_pairs.contains(&pair(before, after)) {
            return None;
        }
        let is_word_end = match &self.words {
            _ if self.added_ends.contains(&before) => false,
            Words::Split if self.is_ascii_only && !before.is_ascii() => false,
            Words::Split => ends_word(before, after),
            Words::Spaced => after == ' ' && rest[1..].starts_with(char::is_alphanumeric) && before.is_alphanumeric(),
            Words::Merged { alphabet, pairs } => {
                let pair = pair(before, after);
                pair.iter().all(|c| alphabet.contains(c)) && !pairs.contains(&pair)
            }
            Words::Unknown => false,
        };
        if is_word_end {
            return Some(Cut::BetweenWords);
        }
        // This may miss a token that starts a longer one, which only loses a cut.
        let nearest = self.sure_tokens.range::<str, _>((Unbounded, Included(rest))).next_back();
        let is_token = !after.is_whitespace() && nearest.is_some_and(|token| rest.starts_with(token));
        is_token.then_some(Cut::BeforeAddedToken)
    }
}

/// In each known expression, a space can only start a word or follow a space, and a letter or a digit is followed by no
/// sign but an apostrophe. Only a space looks ahead, and nothing looks back.
fn ends_word(before: char, after: char) -> bool {
    // The Unicode tables of Rust and of the expressions may differ, so these are old ranges of letters alone.
    let is_letter = matches!(before, 'а'..='я' | 'ぁ'..='ゖ' | 'ァ'..='ヺ' | '一'..='龥' | '가'..='힣');
    match after {
        ' ' => before.is_alphanumeric() || before.is_ascii_punctuation(),
        // NFC joins the last three with a stroke after them.
        '\'' | '<' | '=' | '>' => false,
        _ if before.is_ascii_alphanumeric() || is_letter => {
            after.is_ascii_punctuation() || matches!(after, '\t' | '\n' | '\r' | '，' | '。' | '、')
        }
        _ => false,
    }
}

/// Whether a known expression splits the text, after at most its digits, and the later steps take each word by itself.
fn splits_words(steps: &[Value]) -> bool {
    let mut steps = steps.iter().skip_while(|step| step["type"] == "Digits");
    let is_known = steps.next().is_some_and(|step| {
        let keeps_matches = matches!(
            (step["behavior"].as_str(), step["invert"].as_bool()),
            (Some("Isolated"), Some(false)) | (Some("Removed"), Some(true))
        );
        let is_pattern = Pattern::ALL.iter().any(|pattern| step["pattern"]["Regex"] == pattern.regex());
        keeps_matches && is_pattern || step["type"] == "ByteLevel" && step["use_regex"] == true
    });
    is_known && steps.all(|step| step["type"] == "ByteLevel")
}

/// Whether a normalizer changes each word by itself.
fn keeps_spaces(step: &Value) -> bool {
    ["BertNormalizer", "Lowercase", "Precompiled"].iter().any(|&kind| step["type"] == kind)
}

fn splits_at_spaces(steps: &[Value]) -> bool {
    match steps {
        [only] => only["type"] == "BertPreTokenizer",
        [first, second] => first["type"] == "WhitespaceSplit" && second["prepend_scheme"] == "always",
        _ => false,
    }
}

fn only_marks_spaces(step: &Value) -> bool {
    let space = META_SPACE.to_string();
    *step == pipeline::replace(" ", &space)
        || step["type"] == "Prepend" && step["prepend"] == space
        || step["type"] == "Metaspace" && step["replacement"] == space
}

fn merged(model: &BPE) -> Words {
    let affixes = [&model.continuing_subword_prefix, &model.end_of_word_suffix];
    if model.ignore_merges || affixes.into_iter().flatten().any(|affix| !affix.is_empty()) {
        return Words::Unknown;
    }
    let mut alphabet = HashSet::new();
    let mut joined = HashSet::new();
    for token in model.get_vocab().into_keys() {
        joined.extend(pairs(&token));
        alphabet.extend(token.parse::<char>());
    }
    Words::Merged { alphabet, pairs: joined }
}

fn pairs(token: &str) -> impl Iterator<Item = [char; 2]> {
    token.chars().zip(token.chars().skip(1)).map(|(before, after)| pair(before, after))
}

fn pair(before: char, after: char) -> [char; 2] {
    [before, after].map(|c| if c == ' ' { META_SPACE } else { c })
}
