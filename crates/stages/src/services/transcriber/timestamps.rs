//! Cuts a window's tokens into segments, at the places where two timestamps stand in a row.

use std::ops::Range;

use tokmill_engine::TokenId;

/// From one timestamp to the next, and from one row of the encoder's output to the next.
pub const FRAMES_PER_TIMESTAMP: usize = 2;

/// The tokens of one segment, with its timestamps.
#[derive(Debug, PartialEq)]
pub struct Piece<'a> {
    /// From the window's start.
    pub frames: Range<usize>,
    pub tokens: &'a [TokenId],
}

/// The segments of a window of `len` frames, and the frames that they account for: at least one. An open segment after
/// closed ones is left to the next window. `first_timestamp` is `None` if the window was decoded without them.
pub fn split(drawn: &[TokenId], first_timestamp: Option<TokenId>, len: usize) -> (Vec<Piece<'_>>, usize) {
    let frame = |token: &TokenId| Some(token.checked_sub(first_timestamp?)? as usize * FRAMES_PER_TIMESTAMP);
    let mut runs: Vec<_> = drawn.chunk_by(|a, b| frame(a).is_none() || frame(b).is_none()).collect();
    if runs.len() <= 1 {
        let end = drawn.iter().rev().find_map(frame).filter(|&end| end > 0);
        return (vec![Piece { frames: 0..end.unwrap_or(len), tokens: drawn }], len);
    }
    let open_segment = runs.pop_if(|last| last.len() < 2 || last.last().and_then(frame).is_none());
    let mut pieces = Vec::new();
    for tokens in runs {
        let start = tokens.first().and_then(frame).unwrap_or(0);
        let end = tokens.last().and_then(frame).unwrap_or(len);
        pieces.push(Piece { frames: start..end, tokens });
    }
    let covered = match (open_segment, pieces.last()) {
        (Some(_), Some(last_closed)) => last_closed.frames.end.max(1),
        _ => len,
    };
    (pieces, covered)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_ends_with_its_last_closed_segment_unless_the_speech_does() {
        let frames = |drawn| {
            let (pieces, covered) = split(drawn, Some(10), 30);
            (pieces.into_iter().map(|piece| [piece.frames.start, piece.frames.end]).collect::<Vec<_>>(), covered)
        };
        assert_eq!(frames(&[10, 3, 13, 14, 3, 17]), (vec![[0, 6], [8, 14]], 30));
        assert_eq!(frames(&[10, 3, 13, 14, 3, 17, 17]), (vec![[0, 6], [8, 14]], 14));
        assert_eq!(frames(&[10, 3, 13, 14, 3, 4]), (vec![[0, 6]], 6));
        assert_eq!(frames(&[10, 3, 13]), (vec![[0, 6]], 30));
        assert_eq!(frames(&[10, 3, 4]), (vec![[0, 30]], 30));
        assert_eq!(split(&[3, 13, 14, 4], None, 30), (vec![Piece { frames: 0..30, tokens: &[3, 13, 14, 4] }], 30));
    }
}
