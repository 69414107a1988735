//! The driver's part in recurrent states. For any other program, all of this does nothing.

use anyhow::Result;
use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::{PageId, Snapshot};

use crate::driver::{Driver, RequestId, Work};

impl Driver {
    fn is_recurrent(&self) -> bool {
        self.state_pages.working > 0
    }

    /// Gives a request the pages for snapshots at these positions. A step or a move must fill them.
    pub fn new_snapshots(&mut self, id: RequestId, positions: &[usize]) -> Vec<Snapshot> {
        let mut snapshots = Vec::new();
        if self.is_recurrent() {
            for &position in positions {
                let pages: Vec<PageId> = (0..self.state_pages.snapshot).map(|_| self.take_page()).collect();
                self.requests[id.0].snapshots.insert(position, pages.clone());
                snapshots.push(Snapshot { position, pages });
            }
        }
        snapshots
    }

    /// Their pages are handed out next.
    pub fn drop_snapshots(&mut self, id: RequestId) {
        for page in std::mem::take(&mut self.requests[id.0].snapshots).into_values().flatten() {
            self.let_go(page);
        }
    }

    /// Takes a request's row, and sets it back to where its state rests. Its next step restores that state in place.
    pub fn suspend(&mut self, id: RequestId) {
        let request = &mut self.requests[id.0];
        self.free_rows.extend(request.row.take());
        request.computed -= request.computed % PAGE_TOKENS;
        request.sent_entries = 0;
        request.owner = None;
    }

    /// Ends a request, and keeps the first of its working pages as a snapshot for others. Returns its position.
    pub fn adopt_state(&mut self, id: RequestId) -> usize {
        self.suspend(id);
        let request = &mut self.requests[id.0];
        let position = request.computed;
        let spare = request.state.split_off(self.state_pages.snapshot);
        request.snapshots.insert(position, std::mem::take(&mut request.state));
        for page in spare {
            self.let_go(page);
        }
        position
    }

    /// For a request's admission.
    pub(super) fn state_and_restore(&mut self, id: RequestId) -> (Vec<PageId>, Vec<PageId>) {
        while self.request(id).state.len() < self.state_pages.working {
            let page = self.take_page();
            self.requests[id.0].state.push(page);
        }
        let request = self.request(id);
        let restore = match request.owner {
            _ if request.computed == 0 || !self.is_recurrent() => &[],
            Some(owner) => &self.request(owner).snapshots[&request.computed][..],
            None => &request.state[..self.state_pages.snapshot],
        };
        (request.state.clone(), restore.to_vec())
    }

    /// If a request is about to start on an owner's pages, and the owner has no snapshot there, another request computes
    /// the same tokens to take one. So a scenario that shares pages runs on recurrent programs unchanged.
    pub(super) fn provide_snapshot(&mut self, id: RequestId) -> Result<()> {
        let request = self.request(id);
        let position = request.computed;
        let Some(owner) = request.owner.filter(|_| self.is_recurrent() && request.row.is_none()) else { return Ok(()) };
        if self.request(owner).snapshots.contains_key(&position) {
            return Ok(());
        }
        // The snapshot then lies inside a span, and not at its end.
        let tokens = [&request.tokens[..position], &[1; 3]].concat();
        let helper = self.add_text(&tokens);
        while self.unscored(helper) > 0 {
            let start = self.computed(helper);
            let len = self.unscored(helper).min(self.batching.step_tokens);
            let snapshots = Vec::from_iter((start + 1..=start + len).contains(&position).then_some(position));
            self.step(vec![Work { snapshots, ..helper.work(len, 0) }])?;
        }
        let snapshots = std::mem::take(&mut self.requests[helper.0].snapshots);
        self.requests[owner.0].snapshots.extend(snapshots);
        self.release(helper);
        Ok(())
    }
}
