//! Whisper's timestamps: where they may be drawn, and how they cut a window's tokens into segments.
//!
//! A segment opens and closes with one, so between two segments there are two in a row.

use std::ops::Range;
use std::sync::Arc;

use tokmill_engine::{Rule, TokenId};
use tokmill_models::parts::WhisperTokens;

/// From one timestamp to the next.
const FRAMES: usize = 2;

#[derive(Debug)]
pub struct Rules {
    pub tokens: Arc<WhisperTokens>,
    pub timestamps: bool,
}

impl Rule for Rules {
    fn forbidden(&self, drawn: &[TokenId]) -> Vec<Range<TokenId>> {
        let WhisperTokens { end, no_timestamps, latest_first_timestamp, suppressed, suppressed_first, .. } =
            &*self.tokens;
        let singles = suppressed.iter().chain(suppressed_first.iter().filter(|_| drawn.is_empty()));
        let mut forbidden: Vec<_> = singles.map(|&id| id..id.saturating_add(1)).collect();
        let Some(zero) = self.pooled_from() else { return forbidden };
        let latest = drawn.iter().copied().rfind(|&token| token >= zero).unwrap_or(*no_timestamps);
        forbidden.extend(match *drawn {
            [] => [
                0..zero,
                latest_first_timestamp.map_or(0..0, |most| zero.saturating_add(most).saturating_add(1)..TokenId::MAX),
            ],
            // After a segment closes, the next one opens no earlier, or the window ends.
            [.., text, last] if text < zero && last >= zero => [0..*end, *no_timestamps..latest],
            [.., last] if last >= zero => [*no_timestamps..TokenId::MAX, 0..0],
            _ => [*no_timestamps..latest + 1, 0..0],
        });
        forbidden
    }

    fn pooled_from(&self) -> Option<TokenId> {
        self.timestamps.then_some(self.tokens.no_timestamps + 1)
    }
}

/// Frames from the window's start, and the tokens for them.
type Piece<'a> = (Range<usize>, &'a [TokenId]);

/// The segments of a window of `len` frames, and the frames that they account for: at least one. An open segment after
/// closed ones is left to the next window. `zero` is the first timestamp, if there are any.
pub fn pieces(drawn: &[TokenId], zero: Option<TokenId>, len: usize) -> (Vec<Piece<'_>>, usize) {
    let frame = |token: &TokenId| Some(token.checked_sub(zero?)? as usize * FRAMES);
    let mut runs: Vec<_> = drawn.chunk_by(|a, b| frame(a).and(frame(b)).is_none()).collect();
    if runs.len() <= 1 {
        let end = drawn.iter().rev().find_map(frame).filter(|&end| end > 0);
        return (vec![(0..end.unwrap_or(len), drawn)], len);
    }
    let is_closed = runs.pop_if(|last| last.len() < 2 || frame(&last[last.len() - 1]).is_none()).is_none();
    let pieces: Vec<_> = runs
        .into_iter()
        .map(|run| (frame(&run[0]).unwrap_or(0)..frame(&run[run.len() - 1]).unwrap_or(len), run))
        .collect();
    let covered = if is_closed { len } else { pieces[pieces.len() - 1].0.end.max(1) };
    (pieces, covered)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Text is 0 to 4, the end is 5, and timestamps are 10 to 19.
    fn allowed(drawn: &[TokenId], timestamps: bool) -> Vec<TokenId> {
        let tokens = Arc::new(WhisperTokens {
            start: 6,
            end: 5,
            previous: None,
            no_timestamps: 9,
            latest_first_timestamp: Some(2),
            languages: [].into(),
            tasks: [].into(),
            suppressed: vec![1, 6, 7, 8],
            suppressed_first: vec![2, 5],
        });
        let forbidden = Rules { tokens, timestamps }.forbidden(drawn);
        (0..20).filter(|id| !forbidden.iter().any(|run| run.contains(id))).collect()
    }

    #[test]
    fn timestamps_come_in_pairs_and_never_go_back() {
        assert_eq!(allowed(&[], true), [10, 11, 12]);
        assert_eq!(allowed(&[11], true), [0, 2, 3, 4, 5]);
        assert_eq!(allowed(&[16, 3], true), [0, 2, 3, 4, 5, 17, 18, 19]);
        assert_eq!(allowed(&[11, 3, 17], true), [5, 17, 18, 19]);
        assert_eq!(allowed(&[11, 3, 17, 18], true), [0, 2, 3, 4, 5]);
        assert_eq!([allowed(&[], false)[..3].to_vec(), allowed(&[3], false)[..3].to_vec()], [[0, 3, 4], [0, 2, 3]]);
    }

    #[test]
    fn a_window_ends_with_its_last_closed_segment_unless_the_speech_does() {
        let frames = |drawn| {
            let (pieces, covered) = pieces(drawn, Some(10), 30);
            (pieces.into_iter().map(|(frames, _)| [frames.start, frames.end]).collect::<Vec<_>>(), covered)
        };
        assert_eq!(frames(&[10, 3, 13, 14, 3, 17]), (vec![[0, 6], [8, 14]], 30));
        assert_eq!(frames(&[10, 3, 13, 14, 3, 17, 17]), (vec![[0, 6], [8, 14]], 14));
        assert_eq!(frames(&[10, 3, 13, 14, 3, 4]), (vec![[0, 6]], 6));
        assert_eq!(frames(&[10, 3, 13]), (vec![[0, 6]], 30));
        assert_eq!(frames(&[10, 3, 4]), (vec![[0, 30]], 30));
        assert_eq!(pieces(&[3, 13, 14, 4], None, 30), (vec![(0..30, &[3, 13, 14, 4][..])], 30));
    }
}
