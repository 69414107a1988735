//! How a Whisper checkpoint asks to be decoded. Each key of `generation_config.json` that changes a transcript in
//! transformers is either read here or refused.
//!
//! `do_sample` and `temperature` are not among those: transformers' Whisper takes a temperature from its caller alone.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tokmill_program::TokenId;

use super::generation::{Generation, neutral_settings};
use crate::files::Json;

/// The settings that Whisper obeys, of those that a text model cannot.
const OBEYED: [&str; 5] =
    ["bad_words_ids", "begin_suppress_tokens", "min_new_tokens", "no_repeat_ngram_size", "suppress_tokens"];

/// Each of Whisper's language codes, and then the names that transformers takes for it.
const LANGUAGES: &str = "\
    af afrikaans, am amharic, ar arabic, as assamese, az azerbaijani, ba bashkir, be belarusian, bg bulgarian, \
    bn bengali, bo tibetan, br breton, bs bosnian, ca catalan/valencian, cs czech, cy welsh, da danish, de german, \
    el greek, en english, es spanish/castilian, et estonian, eu basque, fa persian, fi finnish, fo faroese, \
    fr french, gl galician, gu gujarati, ha hausa, haw hawaiian, he hebrew, hi hindi, hr croatian, \
    ht haitian creole/haitian, hu hungarian, hy armenian, id indonesian, is icelandic, it italian, ja japanese, \
    jw javanese, ka georgian, kk kazakh, km khmer, kn kannada, ko korean, la latin, lb luxembourgish/letzeburgesch, \
    ln lingala, lo lao, lt lithuanian, lv latvian, mg malagasy, mi maori, mk macedonian, ml malayalam, mn mongolian, \
    mr marathi, ms malay, mt maltese, my myanmar/burmese, ne nepali, nl dutch/flemish, nn nynorsk, no norwegian, \
    oc occitan, pa punjabi/panjabi, pl polish, ps pashto/pushto, pt portuguese, ro romanian/moldavian/moldovan, \
    ru russian, sa sanskrit, sd sindhi, si sinhala/sinhalese, sk slovak, sl slovenian, sn shona, so somali, \
    sq albanian, sr serbian, su sundanese, sv swedish, sw swahili, ta tamil, te telugu, tg tajik, th thai, \
    tk turkmen, tl tagalog, tr turkish, tt tatar, uk ukrainian, ur urdu, uz uzbek, vi vietnamese, yi yiddish, \
    yo yoruba, yue cantonese, zh chinese/mandarin";

#[derive(Debug, Default)]
pub struct WhisperTokens {
    pub start: TokenId,
    pub end: TokenId,
    /// Comes before a prompt.
    pub previous: Option<TokenId>,
    /// The timestamps follow it, one for each row of the source.
    pub no_timestamps: TokenId,
    pub latest_first_timestamp: Option<TokenId>,
    /// By ISO code. Both are empty in a model of English alone.
    pub languages: BTreeMap<String, TokenId>,
    pub tasks: BTreeMap<String, TokenId>,
    pub suppressed: Vec<TokenId>,
    pub suppressed_first: Vec<TokenId>,
}

/// The checkpoint's choices. A request's own come before them.
#[derive(Debug, Default)]
pub struct WhisperGeneration {
    /// An ISO code.
    pub language: Option<String>,
    /// A key of [`WhisperTokens::tasks`].
    pub task: Option<String>,
    /// What follows the start token if nobody names a language or a task. A gap in first place is for the language.
    pub forced: Vec<Option<TokenId>>,
    pub return_timestamps: bool,
    /// Each window sees the text of those before it.
    pub condition_on_prev_tokens: bool,
    pub no_speech_threshold: Option<f32>,
    pub logprob_threshold: Option<f32>,
    /// transformers compresses token ids, where OpenAI compresses text, so this has a scale of its own.
    pub compression_ratio_threshold: Option<f32>,
    pub max_new_tokens: Option<usize>,
    pub min_new_tokens: usize,
    pub repetition_penalty: Option<f32>,
    /// 0 allows every repeat.
    pub no_repeat_ngram_size: usize,
    /// The last token of each is never drawn after its others.
    pub bad_words_ids: Vec<Vec<TokenId>>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
}

/// The code for `French`, `fr`, `fr-CA` or `<|fr|>`. What is not a known name is taken for a code.
pub fn language_code(language: &str) -> String {
    let language = language.trim().trim_matches(['<', '|', '>']).to_lowercase();
    let known = LANGUAGES.split(',').find_map(|entry| {
        let (code, names) = entry.trim().split_once(' ')?;
        names.split('/').any(|name| name == language).then_some(code)
    });
    known.or_else(|| language.split(['-', '_']).next()).unwrap_or_default().into()
}

impl WhisperTokens {
    pub(crate) fn read(json: &Json, vocab: usize) -> Result<Self> {
        let is_multilingual = json.get("is_multilingual")?.unwrap_or(true);
        let by_name =
            |key| if is_multilingual { json.require::<BTreeMap<String, TokenId>>(key) } else { Ok(BTreeMap::new()) };
        let end = json.ids("eos_token_id")?.first().copied();
        let languages = by_name("lang_to_id")?.into_iter();
        let tokens = Self {
            start: json.require("decoder_start_token_id")?,
            end: end.with_context(|| format!("{} is missing", json.name("eos_token_id")))?,
            previous: json.get("prev_sot_token_id")?,
            no_timestamps: json.require("no_timestamps_token_id")?,
            latest_first_timestamp: json.get("max_initial_timestamp_index")?,
            languages: languages.map(|(name, id)| (name.trim_matches(['<', '|', '>']).into(), id)).collect(),
            tasks: by_name("task_to_id")?,
            suppressed: json.ids("suppress_tokens")?,
            suppressed_first: json.ids("begin_suppress_tokens")?,
        };
        ensure!(
            (1..vocab - 1).contains(&(tokens.no_timestamps as usize)),
            "{} leaves no room for timestamps",
            json.name("no_timestamps_token_id")
        );
        Ok(tokens)
    }

    /// Its probability after the start token is that of a window without speech.
    pub fn no_speech(&self) -> TokenId {
        self.no_timestamps - 1
    }

    pub fn has_language(&self, code: &str) -> bool {
        if self.languages.is_empty() { code == "en" } else { self.languages.contains_key(code) }
    }
}

impl WhisperGeneration {
    /// `json` is `generation_config.json`, and `config` is `config.json`.
    pub(crate) fn read(json: &Json, config: &Json, tokens: &WhisperTokens, vocab: usize) -> Result<Self> {
        let mut neutral = neutral_settings();
        neutral.as_object_mut().expect("it is an object").retain(|key, _| !OBEYED.contains(&key.as_str()));
        let unsupported = json.departures(&neutral).join("; ");
        ensure!(unsupported.is_empty(), "{unsupported}: Whisper cannot be decoded that way; remove it from the file");

        let language = match json.get::<Value>("language")? {
            Some(Value::Array(list)) if list.len() == 1 => list[0].as_str().map(language_code),
            _ => json.get::<String>("language")?.as_deref().map(language_code),
        };
        if let Some(code) = language.as_ref().filter(|code| !tokens.has_language(code)) {
            bail!("{} is {code:?}, which is not one of the model's languages", json.name("language"));
        }
        let task: Option<String> = json.get("task")?;
        if let Some(task) = task.as_ref().filter(|&task| task != "transcribe" && !tokens.tasks.contains_key(task)) {
            bail!("{} is {task:?}, which is not one of the model's tasks", json.name("task"));
        }
        let forced = match (&language, &task) {
            (None, None) if json.get::<Value>("forced_decoder_ids")?.is_some() => forced_tokens(json, vocab)?,
            (None, None) => forced_tokens(config, vocab)?,
            _ => Vec::new(),
        };

        let sampling = Generation::new(json)?;
        Ok(Self {
            language,
            task,
            forced,
            return_timestamps: json.flag("return_timestamps")?,
            condition_on_prev_tokens: json.flag("condition_on_prev_tokens")?,
            no_speech_threshold: json.get("no_speech_threshold")?,
            logprob_threshold: json.get("logprob_threshold")?,
            compression_ratio_threshold: json.get("compression_ratio_threshold")?,
            // transformers adds the prompt's length to Whisper's `max_length`, so that too counts new tokens.
            max_new_tokens: json.optional_size("max_new_tokens")?.or(json.optional_size("max_length")?),
            min_new_tokens: json.get("min_new_tokens")?.unwrap_or(0),
            repetition_penalty: sampling.repetition_penalty,
            no_repeat_ngram_size: json.get("no_repeat_ngram_size")?.unwrap_or(0),
            bad_words_ids: json.get("bad_words_ids")?.unwrap_or_default(),
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
        })
    }
}

/// `forced_decoder_ids` pairs positions with tokens. transformers ignores a list that does not start at position 1.
fn forced_tokens(json: &Json, vocab: usize) -> Result<Vec<Option<TokenId>>> {
    let key = "forced_decoder_ids";
    let pairs: Vec<(usize, Option<TokenId>)> = json.get(key)?.unwrap_or_default();
    if pairs.first().is_none_or(|&(position, _)| position != 1) {
        return Ok(Vec::new());
    }
    for (expected, &(position, token)) in (1..).zip(&pairs) {
        ensure!(position == expected, "{} has no token for position {expected}", json.name(key));
        ensure!(token.is_none_or(|id| (id as usize) < vocab), "{} has an id past the vocabulary", json.name(key));
    }
    Ok(pairs.into_iter().map(|(_, token)| token).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(generation: Value, config: Value) -> Result<WhisperGeneration> {
        let [generation, config] = [generation, config].map(|it| Json::new(it.as_object().unwrap().clone()));
        let tokens = WhisperTokens {
            languages: [("fr".into(), 5), ("ht".into(), 6)].into(),
            tasks: [("translate".into(), 7), ("transcribe".into(), 8)].into(),
            ..WhisperTokens::default()
        };
        WhisperGeneration::read(&generation, &config, &tokens, 20)
    }

    #[test]
    fn a_language_may_be_a_name_a_code_or_a_token() {
        for language in [json!("French"), json!("fr"), json!("<|fr|>"), json!(["french"])] {
            assert_eq!(read(json!({"language": language}), json!({})).unwrap().language.unwrap(), "fr");
        }
        assert_eq!(["Haitian Creole", "haitian", "en-US", "cantonese"].map(language_code), ["ht", "ht", "en", "yue"]);
    }

    #[test]
    fn forced_ids_count_only_without_a_language_or_a_task_and_may_come_from_the_config() {
        let forced = |generation| read(generation, json!({"forced_decoder_ids": [[1, 6]]})).unwrap().forced;
        assert_eq!(forced(json!({"forced_decoder_ids": [[1, null], [2, 7]]})), [None, Some(7)]);
        assert_eq!(forced(json!({"forced_decoder_ids": null})), [Some(6)]);
        assert_eq!(forced(json!({"task": "transcribe"})), []);
    }

    #[test]
    fn what_cannot_be_obeyed_is_refused_by_name() {
        read(
            json!({"num_beams": 1, "typical_p": 1.0, "sequence_bias": [], "top_h": null, "min_new_tokens": 2}),
            json!({}),
        )
        .unwrap();
        let refused = json!({
            "num_beams": 5,
            "forced_eos_token_id": 0,
            "language": "german",
            "task": "summarise",
            "forced_decoder_ids": [[1, 5], [3, 7]],
        });
        for (key, value) in refused.as_object().unwrap() {
            assert!(read(json!({key: value}), json!({})).unwrap_err().to_string().starts_with(key), "{key}");
        }
    }
}
