//! Where a row's recurrent state lies, and what a span does with it.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tokmill_program::PAGE_TOKENS;

use crate::{Admission, MAX_SNAPSHOTS, PageId, Span};

/// How many pages of the pool a recurrent state takes. Both are 0 for a program without one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StatePages {
    pub snapshot: usize,
    /// For a running row: a snapshot, and after it whatever the platform needs to replay the tokens since.
    pub working: usize,
}

impl StatePages {
    /// Refuses an admission, or a span after it, that would reach outside a pool of `pages`.
    pub fn check(&self, admission: Option<&Admission>, span: &Span, pages: usize) -> Result<()> {
        let has = |list: &[PageId], count: usize| list.len() == count && list.iter().all(|it| (it.0 as usize) < pages);
        if let Some(Admission { state, restore, .. }) = admission {
            let restored = if span.start > 0 { self.snapshot } else { 0 };
            let starts_at_snapshot = restored == 0 || span.start.is_multiple_of(PAGE_TOKENS);
            ensure!(
                has(state, self.working) && has(restore, restored) && starts_at_snapshot,
                "{span:?} lacks its state"
            );
        }
        for snapshot in &span.snapshots {
            let is_within = (span.start + 1..=span.end()).contains(&snapshot.position) && span.draft.is_none();
            let is_legal =
                is_within && snapshot.position.is_multiple_of(PAGE_TOKENS) && span.snapshots.len() <= MAX_SNAPSHOTS;
            ensure!(is_legal && has(&snapshot.pages, self.snapshot), "{span:?} has a snapshot that cannot be taken");
        }
        Ok(())
    }
}

/// A row's recurrent state, for platforms that compute on the host.
#[derive(Clone, Debug, Default)]
pub struct RowRecurrence {
    pub pages: Vec<PageId>,
    restore: Vec<PageId>,
    /// That of the snapshot in `pages`, once the row has had a span.
    position: Option<usize>,
}

/// What each recurrent op does in a span: it loads a state, replays the inputs that it kept from `first` to the span's
/// start, and goes on through the span. On the way it saves the state. It then keeps the inputs from
/// [`Span::state_position`] on.
#[derive(Debug)]
pub struct Replay<'a> {
    pub first: usize,
    /// The snapshot at `first`. At position 0 there is none, and the state is zero.
    pub from: Option<&'a [PageId]>,
    /// Each is to get the state at its position, which may be `first` or the span's end.
    pub saves: Vec<(usize, &'a [PageId])>,
}

impl RowRecurrence {
    pub(crate) fn new(pages: Vec<PageId>, restore: Vec<PageId>) -> Self {
        Self { pages, restore, position: None }
    }

    /// The span is at its true start.
    pub fn replay<'a>(&'a self, span: &'a Span) -> Replay<'a> {
        let first = self.position.unwrap_or(span.start);
        let from = if self.position.is_some() { &self.pages } else { &self.restore };
        let mut saves: Vec<_> =
            span.snapshots.iter().map(|snapshot| (snapshot.position, &snapshot.pages[..])).collect();
        if span.state_position() > self.position.unwrap_or(0) {
            saves.push((span.state_position(), &self.pages));
        }
        Replay { first, from: (first > 0).then_some(from), saves }
    }

    pub(crate) fn finish(&mut self, span: &Span) {
        self.position = Some(span.state_position());
    }
}
