//! One choice of a request: the tokens that are known, and how many of them are computed.

use std::sync::Arc;

use tokmill_program::{Admission, PAGE_TOKENS, PageId, Row, Sampling, Span, TokenId};

use crate::Job;
use crate::job::PageKey;
use crate::pool::Pool;

/// Names a sequence and ranks it: the lowest is admitted first and preempted last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SequenceId {
    /// The same for all under first come, first served.
    pub priority: i64,
    /// Counts up in order of arrival.
    pub request: u64,
    pub choice: usize,
}

/// What survives a preemption.
pub(crate) struct Sequence {
    pub job: Arc<Job>,
    pub generated: Vec<TokenId>,
    /// The keys of the whole pages that follow the prompt's.
    keys: Vec<PageKey>,
    /// The position of the next token to score or draw.
    pub next_pick: usize,
    sparse_from: usize,
    pub was_admitted: bool,
    /// Cleared after a NaN, so that a second one is surely the sequence's own.
    pub may_borrow: bool,
    /// Its latest admission took pages from the cache.
    pub borrowed: bool,
}

impl Sequence {
    pub fn new(job: Arc<Job>, choice: usize) -> Self {
        let next_pick = if job.score_prompt && choice == 0 { 1 } else { job.prompt.tokens.len() };
        let (generated, keys, sparse_from) = (Vec::new(), Vec::new(), job.sparse_from());
        let forced = job.forced.clone();
        let mut sequence = Self {
            job,
            generated,
            keys,
            next_pick,
            sparse_from,
            was_admitted: false,
            may_borrow: true,
            borrowed: false,
        };
        forced.into_iter().for_each(|token| sequence.push(token));
        sequence
    }

    /// How many tokens the host knows. The device may be one ahead.
    pub fn known(&self) -> usize {
        self.job.prompt.tokens.len() + self.generated.len()
    }

    /// How many positions it computes at most: the last token needs no KV.
    pub fn max_computed(&self) -> usize {
        self.job.max_len() - 1
    }

    pub fn may_outgrow(&self, pages: usize) -> bool {
        pages * PAGE_TOKENS < self.max_computed()
    }

    /// The keys of its whole pages, from page `first` on.
    pub fn keys(&self, first: usize) -> impl Iterator<Item = &PageKey> {
        self.job.prompt.keys.iter().chain(&self.keys).skip(1 + first)
    }

    /// The cached pages that it can start from. They stop short of the position whose logits it needs next, and of
    /// any that changed a policy's state.
    pub fn cached(&self, pool: &Pool) -> Vec<PageId> {
        let stateful = self.job.sampling.sparse.as_ref().is_some_and(|sparse| sparse.stateful);
        let end = (self.next_pick - 1).min(if stateful { self.sparse_from } else { usize::MAX });
        let most = if self.may_borrow { end / PAGE_TOKENS } else { 0 };
        self.keys(0).take(most).map_while(|key| pool.find(key)).collect()
    }

    pub fn push(&mut self, token: TokenId) {
        self.generated.push(token);
        if self.known().is_multiple_of(PAGE_TOKENS) {
            let prompt = &self.job.prompt;
            let mut page = [0; PAGE_TOKENS];
            let latest = prompt.tokens.iter().chain(&self.generated).rev();
            page.iter_mut().rev().zip(latest).for_each(|(slot, token)| *slot = *token);
            let mut parent = *self.keys.last().unwrap_or(&prompt.keys[prompt.keys.len() - 1]);
            if let Some(sparse) = self.job.sampling.sparse.as_ref().filter(|_| self.sparse_from < self.known()) {
                parent = parent.then_sparse(sparse, prompt.tokens.len());
            }
            self.keys.push(parent.then(&page));
        }
    }

    pub fn admission(&self, row: Row, choice: usize) -> Admission {
        let Job { prompt, sampling, .. } = &*self.job;
        Admission {
            row,
            tokens: [&prompt.tokens[..], &self.generated].concat(),
            prompt_len: prompt.tokens.len(),
            sampling: Sampling { seed: sampling.seed.wrapping_add(choice as u64), ..sampling.clone() },
        }
    }
}

/// What a step still has room for.
pub(crate) struct Budget {
    pub tokens: usize,
    /// Positions that pick, or that select their pages. Each needs a row's worth of scratch.
    pub picks: usize,
}

impl Budget {
    pub fn is_spent(&self) -> bool {
        self.tokens == 0 || self.picks == 0
    }
}

/// A sequence that holds a row and pages.
pub(crate) struct Running {
    pub sequence: Sequence,
    pub row: Row,
    pub pages: Vec<PageId>,
    /// Positions whose KV is there for any step planned from now on.
    computed: usize,
    /// Pages that the row's page table has.
    mapped: usize,
    /// Pages that came from the cache or were offered to it.
    published: usize,
}

impl Running {
    /// The first `cached` of `pages` already hold its KV.
    pub fn new(sequence: Sequence, row: Row, pages: Vec<PageId>, cached: usize) -> Self {
        Self { sequence, row, pages, computed: cached * PAGE_TOKENS, mapped: 0, published: cached }
    }

    /// How many positions it could compute now. Once all known ones are, the next token is being drawn on the device.
    pub fn pending(&self) -> usize {
        self.sequence.known().max(self.computed + 1).min(self.sequence.max_computed()) - self.computed
    }

    /// Whether its next position lies past its pages.
    pub fn needs_page(&self) -> bool {
        self.computed == self.pages.len() * PAGE_TOKENS
    }

    /// Spends as much of the budget as it can use. Its pages must cover what is pending.
    pub fn advance(&mut self, budget: &mut Budget, pool: &mut Pool) -> Span {
        let start = self.computed;
        let picks_from = start.max(self.sequence.next_pick - 1);
        let costly_from = picks_from.min(start.max(self.sequence.sparse_from));
        let end = (start + self.pending().min(budget.tokens)).min(costly_from + budget.picks);
        let (len, picks) = (end - start, end.saturating_sub(picks_from));
        budget.tokens -= len;
        budget.picks -= end.saturating_sub(costly_from);
        let new_pages = self.pages[self.mapped..end.div_ceil(PAGE_TOKENS)].to_vec();
        self.mapped += new_pages.len();
        self.computed = end;
        self.publish(pool);
        Span { row: self.row, start, len, new_pages, picks }
    }

    /// Offers the cache each page that is wholly computed and whose tokens are all known.
    pub fn publish(&mut self, pool: &mut Pool) {
        let computed = &self.pages[self.published..self.computed / PAGE_TOKENS];
        for (&page, &key) in computed.iter().zip(self.sequence.keys(self.published)) {
            pool.publish(page, key);
            self.published += 1;
        }
    }
}
