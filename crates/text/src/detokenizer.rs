//! Turns generated tokens into text as they arrive. A plain reply is the streamed pieces joined, so the two agree.

use std::sync::Arc;

use tokmill_program::TokenId;

use crate::formats::Reasoning;
use crate::reply::{Part, ReasoningSplitter};
use crate::stops::Stops;
use crate::tokenizer::Tokenizer;

#[derive(Clone, Debug)]
pub struct TextOptions {
    pub skip_special_tokens: bool,
    /// Special tokens that are never skipped, because a parser looks for them.
    pub keep: Vec<String>,
    pub stop: Vec<String>,
    pub include_stop_str: bool,
    /// Stop strings apply only to what follows it, unless one of them spells its end.
    pub reasoning: Option<Reasoning>,
}

impl Default for TextOptions {
    fn default() -> Self {
        Self { skip_special_tokens: true, keep: Vec::new(), stop: Vec::new(), include_stop_str: false, reasoning: None }
    }
}

/// What one token adds to the text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Piece {
    /// Empty while a character or a possible stop string is incomplete.
    pub text: String,
    /// The stop string that ends the text here.
    pub stop: Option<String>,
}

#[derive(Clone)]
pub struct Detokenizer {
    tokenizer: Arc<Tokenizer>,
    skip_special_tokens: bool,
    keep: Vec<TokenId>,
    /// Nothing is shown before the next token, so a leading space is only the tokenizer's own.
    drop_space: bool,
    /// The start of a character whose other bytes are still to come.
    partial: Vec<u8>,
    /// Absent once the answer has begun.
    reasoning: Option<ReasoningSplitter>,
    /// The start of the reply, while it may yet open the reasoning.
    undecided: String,
    stops: Stops,
}

impl Detokenizer {
    /// The text continues `prompt`, which is not itself shown.
    pub fn new(tokenizer: Arc<Tokenizer>, prompt: &[TokenId], options: &TextOptions) -> Self {
        let stops_at = |marker: &str| options.stop.iter().any(|stop| stop.contains(marker));
        let reasoning = options.reasoning.filter(|it| !options.stop.is_empty() && !stops_at(it.format.closer()));
        let detokenizer = Self {
            skip_special_tokens: options.skip_special_tokens,
            keep: options.keep.iter().filter_map(|marker| tokenizer.token_id(marker)).collect(),
            drop_space: tokenizer.drops_leading_space(),
            partial: Vec::new(),
            reasoning: reasoning.map(ReasoningSplitter::new),
            undecided: String::new(),
            stops: Stops::new(&options.stop, options.include_stop_str),
            tokenizer,
        };
        detokenizer.after(prompt)
    }

    /// A copy whose text continues `prompt`. It shares the tables of the stop strings.
    pub fn after(&self, prompt: &[TokenId]) -> Self {
        Self { drop_space: self.drop_space && prompt.iter().all(|&token| self.skips(token)), ..self.clone() }
    }

    /// A stop string that ends in this token counts only if `may_stop`.
    pub fn push(&mut self, token: TokenId, may_stop: bool) -> Piece {
        if self.skips(token) {
            return Piece::default();
        }
        let mut bytes = self.tokenizer.token_bytes(token);
        if !bytes.is_empty() && std::mem::take(&mut self.drop_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.partial.extend_from_slice(bytes);
        let whole = self.partial.len() - unfinished_len(&self.partial);
        let (reasoning, answer) = self.split_at_answer(String::from_utf8_lossy(&self.partial[..whole]).into_owned());
        let (answer, stop) = self.stops.push(&answer, may_stop);
        self.partial.drain(..if stop.is_some() { self.partial.len() } else { whole });
        Piece { text: reasoning + &answer, stop }
    }

    /// Releases whatever is held back. A character that was cut short becomes U+FFFD.
    pub fn finish(&mut self) -> String {
        self.stops.finish()
            + &std::mem::take(&mut self.undecided)
            + &String::from_utf8_lossy(&std::mem::take(&mut self.partial))
    }

    /// Splits new text where the answer begins. The reasoning keeps its markers.
    fn split_at_answer(&mut self, text: String) -> (String, String) {
        let Some(splitter) = &mut self.reasoning else { return (String::new(), text) };
        let mut reasoning = String::new();
        for (offset, c) in text.char_indices() {
            match splitter.push(c) {
                Part::Undecided => self.undecided.push(c),
                Part::Reasoning(_) => reasoning.extend(self.undecided.drain(..).chain([c])),
                Part::Answer(_) => {
                    self.reasoning = None;
                    return (reasoning, std::mem::take(&mut self.undecided) + &text[offset..]);
                }
            }
        }
        (reasoning, String::new())
    }

    fn skips(&self, token: TokenId) -> bool {
        self.skip_special_tokens && self.tokenizer.is_special(token) && !self.keep.contains(&token)
    }
}

/// How many of the last bytes may still become a character.
fn unfinished_len(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    if str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) { tail.len() } else { 0 }
}
