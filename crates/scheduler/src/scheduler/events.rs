//! What the scheduler reports of a sequence.

use tokmill_runtime::Pick;

use crate::cache::PageScores;

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// It has its first span, and need not compute this many prompt tokens.
    Scheduled { cached_tokens: usize },
    /// It gave up its row and pages, and waits to compute them again.
    Preempted,
    /// Its prompt is scored, from the second token on. Scores from the cache may have more alternatives than it asked for.
    Scored(Vec<PageScores>),
    /// Drafts were checked. The tokens of that step follow.
    Verified { drafted: usize, accepted: usize },
    /// The next token was drawn. With an `End`, it is the last.
    Drawn(Pick, Option<End>),
    /// It ended without drawing a last token.
    Ended(End),
}

/// Why a sequence ended, unless it was cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Stopped,
    LengthCapped,
    /// It could outgrow the whole pool.
    Ignored,
    /// Its logits were not finite.
    Corrupted,
}
