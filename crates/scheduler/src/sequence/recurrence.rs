//! The pages of a running sequence's recurrent state, and which position that state has reached.

use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::PageId;

pub(crate) struct Recurrence {
    /// The row's own. The first of them hold a snapshot.
    pub working: Vec<PageId>,
    /// The snapshot that it resumes from, until its first span takes that.
    pub restore: Vec<PageId>,
    /// The pages at which it found or left a snapshot.
    pub snapshots: Vec<usize>,
    /// Where its latest span ends but for its drafts, if all earlier drafts are accepted.
    sure_end: usize,
    /// How many of those earlier drafts are still in flight.
    earlier_drafts: usize,
}

impl Recurrence {
    pub fn new(working: Vec<PageId>, restore: Vec<PageId>, resume: usize) -> Self {
        Self { working, restore, snapshots: vec![resume], sure_end: 0, earlier_drafts: 0 }
    }

    pub fn span_planned(&mut self, end: usize, drafts_in_flight: usize) {
        self.sure_end = end;
        self.earlier_drafts = drafts_in_flight;
    }

    /// The oldest span in flight has its verdict. If that is not the latest span, the latest moves back.
    pub fn drafts_settled(&mut self, rejected: usize) {
        if std::mem::take(&mut self.earlier_drafts) > 0 {
            self.sure_end -= rejected;
        }
    }

    /// The page at which the working pages hold a snapshot once the steps in flight have run, if there is one and the
    /// host can tell.
    pub fn resting_page(&self) -> Option<usize> {
        Some(self.sure_end / PAGE_TOKENS).filter(|&page| page > 0 && self.earlier_drafts == 0)
    }
}
