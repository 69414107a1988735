//! The three layouts of logprobs. They borrow the engine's numbers and are printed without a tree in between.

use std::borrow::Cow;

use serde::{Serialize, Serializer};
use tokmill_engine::{Generation, Logprobs, TokenId};
use tokmill_text::Tokenizer;

/// JSON has no minus infinity.
const IMPOSSIBLE: f64 = -9999.0;

#[derive(Clone, Copy)]
pub struct Printer<'a> {
    pub tokenizer: &'a Tokenizer,
    pub as_ids: bool,
    /// How many alternatives to print.
    pub top: usize,
}

/// A token and its logprobs. A prompt's first token has none.
pub type Scored<'a> = (TokenId, Option<&'a Logprobs>);

pub fn scored_prompt(generation: &Generation) -> impl Iterator<Item = Scored<'_>> + Clone {
    let scores = [None].into_iter().chain(generation.prompt_logprobs().iter().map(Some));
    generation.prompt().iter().copied().zip(scores)
}

/// Serializes an iterator as a list.
struct List<I>(I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for List<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

/// Serializes pairs as an object.
struct Object<K, V>(Vec<(K, V)>);

impl<K: Serialize, V: Serialize> Serialize for Object<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

impl<'a> Printer<'a> {
    /// The `logprobs` of a completion. `offset` is the number of characters before these tokens, and moves past them.
    pub fn completion(self, tokens: Vec<Scored<'a>>, offset: &mut usize) -> CompletionLogprobs<'a> {
        let advance = |&(id, _): &Scored| {
            let characters = self.tokenizer.token_bytes(id).iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
            std::mem::replace(offset, *offset + characters)
        };
        CompletionLogprobs { offsets: tokens.iter().map(advance).collect(), tokens, printer: self }
    }

    /// The `logprobs` of a chat choice.
    pub fn chat(self, tokens: &'a [TokenId], logprobs: &'a [Logprobs]) -> impl Serialize {
        #[derive(Serialize)]
        struct Entry<'a> {
            token: Cow<'a, str>,
            logprob: f64,
            bytes: &'a [u8],
            #[serde(skip_serializing_if = "Option::is_none")]
            top_logprobs: Option<Vec<Entry<'a>>>,
        }
        let entry = move |id, logprob, top_logprobs| Entry {
            token: self.token(id),
            logprob: number(logprob),
            bytes: self.tokenizer.token_bytes(id),
            top_logprobs,
        };
        let content = tokens.iter().zip(logprobs).map(move |(&id, scores)| {
            let top = scores.top.iter().take(self.top).map(|&(id, logprob)| entry(id, logprob, None));
            entry(id, scores.logprob, Some(top.collect()))
        });
        Object(vec![("content", List(content))])
    }

    /// `prompt_logprobs`: null, then for each later token a map from ids to their entries.
    pub fn prompt(self, generation: &'a Generation) -> impl Serialize {
        #[derive(Serialize)]
        struct Entry<'a> {
            logprob: f64,
            rank: u32,
            decoded_token: Cow<'a, str>,
        }
        let entry = move |(id, logprob, rank)| (id, Entry { logprob, rank, decoded_token: self.token(id) });
        let position = move |(id, scores): Scored| Some(Object(self.candidates(id, scores?).map(entry).collect()));
        List(scored_prompt(generation).map(position))
    }

    /// The id, logprob and rank of a token and then of its alternatives.
    fn candidates(self, id: TokenId, scores: &Logprobs) -> impl Iterator<Item = (TokenId, f64, u32)> {
        let top = scores.top.iter().take(self.top).zip(1..).filter(move |(entry, _)| entry.0 != id);
        let top = top.map(|(&(id, logprob), rank)| (id, number(logprob), rank));
        [(id, number(scores.logprob), scores.rank)].into_iter().chain(top)
    }

    /// A token that is part of a character is spelled out, as OpenAI does, so that two such tokens stay distinct.
    pub fn token(self, id: TokenId) -> Cow<'a, str> {
        if self.as_ids {
            return format!("token_id:{id}").into();
        }
        let bytes = self.tokenizer.token_bytes(id);
        let spelled = || bytes.iter().fold(String::from("bytes:"), |text, byte| text + &format!("\\x{byte:02x}"));
        str::from_utf8(bytes).map_or_else(|_| spelled().into(), Cow::Borrowed)
    }

    /// Where two ids have the same text, the likelier one stands for both.
    fn by_text(self, id: TokenId, scores: &Logprobs) -> Object<Cow<'a, str>, f64> {
        let mut entries: Vec<(Cow<str>, f64)> = Vec::new();
        for (id, logprob, _) in self.candidates(id, scores) {
            let token = self.token(id);
            match entries.iter_mut().find(|entry| entry.0 == token) {
                Some(entry) => entry.1 = entry.1.max(logprob),
                None => entries.push((token, logprob)),
            }
        }
        Object(entries)
    }
}

pub struct CompletionLogprobs<'a> {
    printer: Printer<'a>,
    tokens: Vec<Scored<'a>>,
    offsets: Vec<usize>,
}

impl Serialize for CompletionLogprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeMap;
        let (printer, tokens) = (self.printer, self.tokens.iter());
        let logprobs = tokens.clone().map(|&(_, scores)| Some(number(scores?.logprob)));
        let top = tokens.clone().map(|&(id, scores)| Some(printer.by_text(id, scores?)));
        let mut object = serializer.serialize_map(None)?;
        object.serialize_entry("text_offset", &self.offsets)?;
        object.serialize_entry("token_logprobs", &List(logprobs))?;
        object.serialize_entry("tokens", &List(tokens.map(|&(id, _)| printer.token(id))))?;
        object.serialize_entry("top_logprobs", &List(top))?;
        object.end()
    }
}

/// Widened, so that a client that reads doubles gets exactly the engine's value.
fn number(logprob: f32) -> f64 {
    f64::from(logprob).max(IMPOSSIBLE)
}
