//! The tokens that Whisper may not draw next.
//!
//! A segment opens and closes with a timestamp, so between two segments there are two in a row.

use std::ops::Range;
use std::sync::Arc;

use tokmill_engine::{Rule, TokenId};
use tokmill_models::parts::{WhisperGeneration, WhisperTokens};

#[derive(Debug)]
pub struct Rules {
    pub tokens: Arc<WhisperTokens>,
    pub generation: Arc<WhisperGeneration>,
    /// The tokens before the drawn ones.
    pub prompt: Vec<TokenId>,
    pub timestamps: bool,
}

impl Rule for Rules {
    fn forbidden(&self, drawn: &[TokenId]) -> Vec<Range<TokenId>> {
        let mut singles = self.tokens.suppressed.clone();
        if drawn.is_empty() {
            singles.extend(&self.tokens.suppressed_first);
        }
        singles.extend(self.endings_of_banned_sequences(drawn));
        let mut forbidden: Vec<_> = singles.into_iter().map(|id| id..id.saturating_add(1)).collect();
        if self.timestamps {
            self.forbid_misplaced_timestamps(drawn, &mut forbidden);
        }
        forbidden
    }

    fn pooled_from(&self) -> Option<TokenId> {
        self.timestamps.then_some(self.tokens.no_timestamps + 1)
    }
}

impl Rules {
    /// The tokens that would complete one of `bad_words_ids`, or repeat an n-gram.
    fn endings_of_banned_sequences(&self, drawn: &[TokenId]) -> Vec<TokenId> {
        let WhisperGeneration { bad_words_ids, no_repeat_ngram_size, .. } = &*self.generation;
        let sequence = [&self.prompt[..], drawn].concat();
        let mut banned: Vec<&[TokenId]> = bad_words_ids.iter().map(Vec::as_slice).collect();
        if *no_repeat_ngram_size > 0 {
            banned.extend(sequence.windows(*no_repeat_ngram_size));
        }
        let begun = banned.into_iter().filter_map(<[_]>::split_last).filter(|(_, start)| sequence.ends_with(start));
        begun.map(|(&last, _)| last).filter(|&last| last != self.tokens.end).collect()
    }

    fn forbid_misplaced_timestamps(&self, drawn: &[TokenId], forbidden: &mut Vec<Range<TokenId>>) {
        let WhisperTokens { end, no_timestamps, latest_first_timestamp, .. } = *self.tokens;
        let first_timestamp = no_timestamps + 1;
        let is_timestamp = |token: TokenId| token >= first_timestamp;
        let latest = drawn.iter().copied().rfind(|&token| is_timestamp(token)).unwrap_or(no_timestamps);
        match *drawn {
            // The window opens with an early timestamp.
            [] => {
                forbidden.push(0..first_timestamp);
                if let Some(index) = latest_first_timestamp {
                    forbidden.push(first_timestamp.saturating_add(index).saturating_add(1)..TokenId::MAX);
                }
            }
            // After a segment closes, the next one opens no earlier, or the window ends.
            [.., text, last] if !is_timestamp(text) && is_timestamp(last) => {
                forbidden.extend([0..end, no_timestamps..latest]);
            }
            // A segment that has just opened needs text.
            [.., last] if is_timestamp(last) => forbidden.push(no_timestamps..TokenId::MAX),
            // It closes later than it opened.
            _ => forbidden.push(no_timestamps..latest + 1),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Text is 0 to 4, the end is 5, and timestamps are 10 to 19.
    fn allowed_under(generation: WhisperGeneration, drawn: &[TokenId], timestamps: bool) -> Vec<TokenId> {
        let tokens = WhisperTokens {
            start: 6,
            end: 5,
            no_timestamps: 9,
            latest_first_timestamp: Some(2),
            suppressed: vec![1, 6, 7, 8],
            suppressed_first: vec![2, 5],
            ..WhisperTokens::default()
        };
        let rules = Rules { tokens: tokens.into(), generation: generation.into(), prompt: vec![3, 0, 6], timestamps };
        let forbidden = rules.forbidden(drawn);
        (0..20).filter(|id| !forbidden.iter().any(|run| run.contains(id))).collect()
    }

    #[test]
    fn timestamps_come_in_pairs_and_never_go_back() {
        let allowed = |drawn, timestamps| allowed_under(WhisperGeneration::default(), drawn, timestamps);
        assert_eq!(allowed(&[], true), [10, 11, 12]);
        assert_eq!(allowed(&[11], true), [0, 2, 3, 4, 5]);
        assert_eq!(allowed(&[16, 3], true), [0, 2, 3, 4, 5, 17, 18, 19]);
        assert_eq!(allowed(&[11, 3, 17], true), [5, 17, 18, 19]);
        assert_eq!(allowed(&[11, 3, 17, 18], true), [0, 2, 3, 4, 5]);
        assert_eq!(allowed(&[], false)[..3], [0, 3, 4]);
        assert_eq!(allowed(&[3], false)[..3], [0, 2, 3]);
    }

    #[test]
    fn bad_words_and_repeated_ngrams_are_not_completed() {
        let no_repeats = WhisperGeneration { no_repeat_ngram_size: 2, ..Default::default() };
        assert_eq!(allowed_under(no_repeats, &[3, 4, 3], false)[..3], [2, 3, 5]);
        let bad_words =
            WhisperGeneration { bad_words_ids: vec![vec![0], vec![3, 2], vec![4, 3]], ..Default::default() };
        assert_eq!(allowed_under(bad_words, &[3], false)[..3], [3, 4, 5]);
    }
}
