//! What a sequence keeps whether it runs or waits: the tokens that are known, and the keys of their pages.

use std::sync::Arc;

use tokmill_program::{PAGE_TOKENS, TokenId};
use tokmill_runtime::{Admission, Row, Sampling};

use super::job::Job;
use super::scoring::Scores;
use crate::cache::{CacheChange, PageKey, Place};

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
    generated: Vec<TokenId>,
    /// The keys of the whole pages that follow the prompt's.
    keys: Vec<PageKey>,
    /// The position of the next token to score or draw.
    pub next_pick: usize,
    pub(super) scores: Scores,
    pub sparse_from: usize,
    /// How often its drafts have been accepted of late.
    pub acceptance_rate: f32,
    pub was_admitted: bool,
    /// Cleared after a NaN, so that a second one is surely the sequence's own.
    pub may_use_cache: bool,
    /// Its latest admission took pages from the cache.
    pub used_cache: bool,
    /// Another worker may still have pages for it.
    pub is_remote: bool,
    /// While it is paced: the position of the last token that it may draw.
    pub draw_limit: Option<usize>,
}

impl Sequence {
    pub fn new(job: Arc<Job>, choice: usize, acceptance_rate: f32) -> Self {
        let mut sequence = Self {
            job: job.clone(),
            generated: Vec::new(),
            keys: Vec::new(),
            next_pick: if job.score_prompt && choice == 0 { 1 } else { job.prompt_len() },
            scores: Scores::default(),
            sparse_from: job.sparse_from(),
            acceptance_rate,
            was_admitted: false,
            may_use_cache: true,
            used_cache: false,
            // A transfer has what it takes to resume at the end of the prompt, and no scores.
            is_remote: job.is_remote && choice == 0 && !job.score_prompt,
            draw_limit: None,
        };
        for &token in &job.forced {
            sequence.push(token);
        }
        sequence
    }

    /// How many tokens the host knows. The device may be a step ahead.
    pub fn known(&self) -> usize {
        self.job.prompt_len() + self.generated.len()
    }

    /// How many positions it computes at most: the last token needs no KV.
    pub fn max_computed(&self) -> usize {
        self.job.max_len() - 1
    }

    /// The position of the next token that is not the prompt's.
    pub fn next_draw(&self) -> usize {
        self.next_pick.max(self.job.prompt_len())
    }

    /// Whether it is paced, and has drawn all that it may.
    pub fn is_held(&self) -> bool {
        self.draw_limit.is_some_and(|limit| limit < self.next_draw())
    }

    /// Whether it may compute past the end of this many pages.
    pub fn may_outgrow(&self, pages: usize) -> bool {
        pages * PAGE_TOKENS < self.max_computed()
    }

    /// How many pages have all their tokens known.
    pub fn whole_pages(&self) -> usize {
        self.known() / PAGE_TOKENS
    }

    /// The key of a whole page.
    pub fn key(&self, Place { group, index }: Place) -> PageKey {
        let prompt_keys = &self.job.prompt.keys;
        prompt_keys.get(index).unwrap_or_else(|| &self.keys[index - prompt_keys.len()]).in_group(group)
    }

    /// How many of its first pages have the same keys as another's.
    pub fn shared_pages(&self, other: &Self) -> usize {
        // A key depends on all before it, so the equal ones come first.
        let mut shared = 0;
        let mut most = self.whole_pages().min(other.whole_pages());
        while shared < most {
            let place = Place { group: 0, index: shared.midpoint(most) };
            if self.key(place) == other.key(place) {
                shared = place.index + 1;
            } else {
                most = place.index;
            }
        }
        shared
    }

    /// The furthest page that it can resume at. That is not past the position whose logits it needs next, nor past any
    /// that changed a sparse policy's state.
    pub fn resume_limit(&self) -> usize {
        if !self.may_use_cache {
            return 0;
        }
        let is_stateful = self.job.sampling.sparse.as_ref().is_some_and(|sparse| sparse.stateful);
        let stateless_end = if is_stateful { self.sparse_from } else { usize::MAX };
        stateless_end.min(self.next_pick - 1) / PAGE_TOKENS
    }

    /// The tokens of a whole page.
    fn page_tokens(&self, index: usize) -> [TokenId; PAGE_TOKENS] {
        let mut tokens = self.job.prompt.tokens.iter().chain(&self.generated).skip(index * PAGE_TOKENS);
        std::array::from_fn(|_| *tokens.next().expect("the page is whole"))
    }

    /// What routers are told of a page, unless more than its tokens decide whom it serves. They hear of one group alone.
    pub fn stored_event(&self, Place { group, index }: Place) -> Option<CacheChange> {
        let embeddings = self.job.prompt.embeddings.iter();
        let plain_end = embeddings.map(|embedding| embedding.positions.start).fold(self.sparse_from, usize::min);
        let is_public = group == 0 && !self.job.prompt.is_private && (index + 1) * PAGE_TOKENS <= plain_end;
        let hash = |index| self.key(Place { group, index }).short();
        is_public.then(|| CacheChange::Stored {
            hash: hash(index),
            parent: index.checked_sub(1).map(hash),
            tokens: self.page_tokens(index),
            adapter: self.job.adapter.as_ref().map(|adapter| (adapter.id, adapter.name.clone())),
        })
    }

    pub fn push(&mut self, token: TokenId) {
        self.generated.push(token);
        if !self.known().is_multiple_of(PAGE_TOKENS) {
            return;
        }
        let prompt = &self.job.prompt;
        let index = self.whole_pages() - 1;
        let mut parent = prompt.add_embeddings(self.keys.last().copied().unwrap_or(prompt.last_key()), index);
        if let Some(sparse) = self.job.sampling.sparse.as_ref().filter(|_| self.sparse_from < self.known()) {
            parent = parent.then_sparse(sparse, prompt.tokens.len());
        }
        self.keys.push(parent.then(&self.page_tokens(index)));
    }

    pub fn admission(&self, row: Row, choice: usize) -> Admission {
        let Job { prompt, sampling, .. } = &*self.job;
        Admission {
            row,
            tokens: [&prompt.tokens[..], &self.generated].concat(),
            prompt_len: prompt.tokens.len(),
            sampling: Sampling { seed: sampling.seed.wrapping_add(choice as u64), ..sampling.clone() },
            embeddings: prompt.embeddings.clone(),
            ..Admission::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use tokmill_runtime::Embedding;

    use super::*;
    use crate::Prompt;

    /// The key of each of four pages, and whether it is announced. `embedding` has a position and a digest.
    fn pages(embedding: Option<(usize, u8)>) -> [(PageKey, bool); 4] {
        let embedding = embedding.map(|(at, digest)| Embedding::new(at..at + 2, Arc::default(), [digest; 32]));
        let prompt = Prompt::with_embeddings([7; 40].into(), &[], embedding.into_iter().collect());
        let mut sequence = Sequence::new(Job::new(prompt, 99, Sampling::default()).into(), 0, 0.0);
        (0..24).for_each(|_| sequence.push(7));
        let places = [0, 1, 2, 3].map(|index| Place { group: 0, index });
        places.map(|place| (sequence.key(place), sequence.stored_event(place).is_some()))
    }

    #[test]
    fn an_embedding_changes_the_keys_from_its_page_on_even_if_the_reply_fills_that() {
        let shared = |a, b| [0, 1, 2, 3].map(|page| pages(a)[page].0 == pages(b)[page].0);
        assert_eq!(shared(Some((16, 1)), Some((16, 1))), [true; 4]);
        for other in [None, Some((16, 2)), Some((17, 1))] {
            assert_eq!(shared(Some((16, 1)), other), [true, false, false, false]);
        }
        assert_eq!(shared(Some((35, 1)), Some((35, 2))), [true, true, false, false]);
        assert_eq!(pages(Some((35, 1))).map(|(_, is_announced)| is_announced), [true, true, false, false]);
    }
}
