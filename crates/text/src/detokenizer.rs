//! Turns generated tokens into text as they arrive. A plain reply is the streamed pieces joined, so the two agree.

use std::sync::Arc;

use tokmill_program::TokenId;

use crate::reply::{ContentStops, ReplyParser};
use crate::stops::Stops;
use crate::tokenizer::Tokenizer;

#[derive(Clone, Debug)]
pub struct TextOptions {
    pub skip_special_tokens: bool,
    /// Special tokens that are never skipped, because a parser looks for them.
    pub keep: Vec<String>,
    pub stop: Vec<String>,
    pub include_stop_str: bool,
    /// A stop string applies only to what this reads as content, unless it spells one of `keep`.
    pub parser: Option<ReplyParser>,
}

impl Default for TextOptions {
    fn default() -> Self {
        Self { skip_special_tokens: true, keep: Vec::new(), stop: Vec::new(), include_stop_str: false, parser: None }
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
    /// Those that spell a marker, and so are meant for the reply as it is written.
    marker_stops: Stops,
    content_stops: ContentStops,
}

impl Detokenizer {
    /// The text continues `prompt`, which is not itself shown.
    pub fn new(tokenizer: Arc<Tokenizer>, prompt: &[TokenId], options: &TextOptions) -> Self {
        let spells_marker = |stop: &String| options.keep.iter().any(|marker| stop.contains(marker));
        let (marker_stops, content_stops): (Vec<_>, Vec<_>) = options.stop.iter().cloned().partition(spells_marker);
        let detokenizer = Self {
            skip_special_tokens: options.skip_special_tokens,
            keep: options.keep.iter().filter_map(|marker| tokenizer.token_id(marker)).collect(),
            drop_space: tokenizer.drops_leading_space(),
            partial: Vec::new(),
            marker_stops: Stops::new(&marker_stops, options.include_stop_str),
            content_stops: ContentStops::new(&content_stops, options.include_stop_str, options.parser.as_ref()),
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
        let (text, marker_stop) = self.marker_stops.push(&String::from_utf8_lossy(&self.partial[..whole]), may_stop);
        let (mut text, stop) = self.content_stops.push(&text, may_stop);
        let stop = stop.or(marker_stop);
        self.partial.drain(..whole);
        if stop.is_some() {
            self.partial.clear();
            self.marker_stops.finish();
            text += &self.content_stops.finish();
        }
        Piece { text, stop }
    }

    /// Releases whatever is held back. A character that was cut short becomes U+FFFD.
    pub fn finish(&mut self) -> String {
        let held = self.marker_stops.finish() + &String::from_utf8_lossy(&std::mem::take(&mut self.partial));
        self.content_stops.push(&held, false).0 + &self.content_stops.finish()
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
