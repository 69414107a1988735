//! One choice of a request: the tokens that are known, and how many of them are computed.

use std::sync::Arc;

use tokmill_program::{PAGE_TOKENS, TokenId};
use tokmill_runtime::{Admission, PageId, Row, Sampling};

use crate::job::PageKey;
use crate::pool::Pool;
use crate::{CacheChange, Job};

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
    pub sparse_from: usize,
    /// How often its drafts have been accepted of late.
    pub acceptance: f32,
    pub was_admitted: bool,
    /// Cleared after a NaN, so that a second one is surely the sequence's own.
    pub may_borrow: bool,
    /// Its latest admission took pages from the cache.
    pub borrowed: bool,
    /// Another worker may still have pages for it.
    pub is_remote: bool,
    /// While it is paced: the position of the last token that it may draw.
    pub draw_limit: Option<usize>,
}

impl Sequence {
    pub fn new(job: Arc<Job>, choice: usize, acceptance: f32) -> Self {
        let next_pick = if job.score_prompt && choice == 0 { 1 } else { job.prompt.tokens.len() };
        let (generated, keys, sparse_from) = (Vec::new(), Vec::new(), job.sparse_from());
        let forced = job.forced.clone();
        let mut sequence = Self {
            is_remote: job.is_remote && choice == 0,
            job,
            generated,
            keys,
            next_pick,
            sparse_from,
            acceptance,
            was_admitted: false,
            may_borrow: true,
            borrowed: false,
            draw_limit: None,
        };
        forced.into_iter().for_each(|token| sequence.push(token));
        sequence
    }

    /// How many tokens the host knows. The device may be a step ahead.
    pub fn known(&self) -> usize {
        self.job.prompt.tokens.len() + self.generated.len()
    }

    /// How many positions it computes at most: the last token needs no KV.
    pub fn max_computed(&self) -> usize {
        self.job.max_len() - 1
    }

    /// The position of the next token that is not the prompt's.
    pub fn next_draw(&self) -> usize {
        self.next_pick.max(self.job.prompt.tokens.len())
    }

    /// Whether it is paced, and has drawn all that it may.
    pub fn is_held(&self) -> bool {
        self.draw_limit.is_some_and(|limit| limit < self.next_draw())
    }

    pub fn may_outgrow(&self, pages: usize) -> bool {
        pages * PAGE_TOKENS < self.max_computed()
    }

    /// The keys of its whole pages, from page `first` on.
    pub fn keys(&self, first: usize) -> impl Iterator<Item = &PageKey> {
        self.job.prompt.keys.iter().chain(&self.keys).skip(1 + first)
    }

    /// How many pages it can take from others. They stop short of the position whose logits it needs next, and of any
    /// that changed a policy's state.
    pub fn borrowable(&self) -> usize {
        let stateful = self.job.sampling.sparse.as_ref().is_some_and(|sparse| sparse.stateful);
        let end = (self.next_pick - 1).min(if stateful { self.sparse_from } else { usize::MAX });
        if self.may_borrow { end / PAGE_TOKENS } else { 0 }
    }

    pub fn cached(&self, pool: &Pool) -> Vec<PageId> {
        self.keys(0).take(self.borrowable()).map_while(|key| pool.find(key)).collect()
    }

    /// The tokens of a whole page.
    fn page(&self, index: usize) -> [TokenId; PAGE_TOKENS] {
        let mut tokens = self.job.prompt.tokens.iter().chain(&self.generated).skip(index * PAGE_TOKENS);
        std::array::from_fn(|_| *tokens.next().expect("the page is whole"))
    }

    /// What routers are told of a page, unless more than its tokens decide whom it serves.
    pub fn news(&self, index: usize) -> Option<CacheChange> {
        let plain = self.job.prompt.embeddings.iter().map(|it| it.positions.start).fold(self.sparse_from, usize::min);
        let is_public = !self.job.prompt.is_private && (index + 1) * PAGE_TOKENS <= plain;
        let short = |index| self.keys(index).next().map(PageKey::short);
        let parent = index.checked_sub(1).and_then(short);
        Some(CacheChange::Stored { hash: short(index).filter(|_| is_public)?, parent, tokens: self.page(index) })
    }

    pub fn push(&mut self, token: TokenId) {
        self.generated.push(token);
        if self.known().is_multiple_of(PAGE_TOKENS) {
            let (prompt, index) = (&self.job.prompt, self.known() / PAGE_TOKENS - 1);
            let mut parent = prompt.embed(*self.keys.last().unwrap_or(&prompt.keys[prompt.keys.len() - 1]), index);
            if let Some(sparse) = self.job.sampling.sparse.as_ref().filter(|_| self.sparse_from < self.known()) {
                parent = parent.then_sparse(sparse, prompt.tokens.len());
            }
            self.keys.push(parent.then(&self.page(index)));
        }
    }

    pub fn admission(&self, row: Row, choice: usize) -> Admission {
        let Job { prompt, sampling, .. } = &*self.job;
        Admission {
            row,
            tokens: [&prompt.tokens[..], &self.generated].concat(),
            prompt_len: prompt.tokens.len(),
            sampling: Sampling { seed: sampling.seed.wrapping_add(choice as u64), ..sampling.clone() },
            embeddings: prompt.embeddings.clone(),
        }
    }
}
