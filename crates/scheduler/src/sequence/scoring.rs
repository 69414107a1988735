//! A sequence that scores its prompt: the scores that it has so far, and those that it can take from others.

use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::Logprobs;

use super::state::Sequence;
use crate::cache::{PageScores, ScoreCache, ScoreKey};

/// Those of the tokens before [`Sequence::next_pick`].
#[derive(Default)]
pub(super) struct Scores {
    pages: Vec<PageScores>,
    rest: Vec<Logprobs>,
}

impl Sequence {
    pub fn is_scoring(&self) -> bool {
        self.next_pick < self.job.prompt_len()
    }

    fn alternatives(&self) -> usize {
        self.job.sampling.logprobs.unwrap_or(0)
    }

    /// `None` if the prompt ends before the page's last score.
    fn score_key(&self, index: usize) -> Option<ScoreKey> {
        let prompt = &self.job.prompt;
        let next_token = *prompt.tokens.get((index + 1) * PAGE_TOKENS)?;
        Some(ScoreKey { page: prompt.keys[index], next_token })
    }

    /// The same, if it may take those scores from the cache. It computes its last score itself, as that may end it.
    fn wanted_key(&self, index: usize) -> Option<ScoreKey> {
        let is_before_last = (index + 1) * PAGE_TOKENS + 1 < self.job.prompt_len();
        self.score_key(index).filter(|_| is_before_last && self.may_use_cache)
    }

    /// Takes its next scores from the cache, as far as that has them. It may have no pick in flight.
    pub fn take_cached_scores(&mut self, cache: &mut ScoreCache) {
        while self.is_scoring()
            && let Some(key) = self.wanted_key(self.scores.pages.len())
            && let Some(page) = cache.find(&key, self.alternatives())
        {
            self.scores.pages.push(page);
            self.scores.rest.clear();
            self.next_pick = self.scores.pages.len() * PAGE_TOKENS + 1;
        }
    }

    /// Takes the score of the token before `next_pick`. With the prompt's last, it returns them all.
    pub fn push_score(&mut self, score: Logprobs, cache: &mut ScoreCache) -> Option<Vec<PageScores>> {
        self.scores.rest.push(score);
        if self.scores.rest.len() == PAGE_TOKENS || !self.is_scoring() {
            let page: PageScores = self.scores.rest.drain(..).collect();
            if let Some(key) = self.score_key(self.scores.pages.len()) {
                cache.insert(key, self.alternatives(), page.clone());
            }
            self.scores.pages.push(page);
        }
        (!self.is_scoring()).then(|| std::mem::take(&mut self.scores).pages)
    }

    /// Drops the scores of a prompt that is not wholly scored.
    pub fn restart_scoring(&mut self) {
        if self.is_scoring() {
            self.scores = Scores::default();
            self.next_pick = 1;
        }
    }

    /// Whether `leader` is yet to score a page for which this sequence could take its scores.
    fn gets_scores_from(&self, leader: &Self, index: usize) -> bool {
        self.is_scoring()
            && leader.is_scoring()
            && leader.scores.pages.len() <= index
            && leader.alternatives() >= self.alternatives()
            && self.wanted_key(index).is_some_and(|key| leader.score_key(index) == Some(key))
    }

    pub fn gets_next_scores_from(&self, leader: &Self) -> bool {
        self.gets_scores_from(leader, self.scores.pages.len())
    }

    /// The furthest page of `leader`'s that it can resume at, once that has its KV and its scores.
    pub fn branch_page(&self, leader: &Self) -> usize {
        let shared = self.shared_pages(leader);
        // The last shared page's scores are of no use if the token after it differs, or ends the prompt.
        let scored = (shared.saturating_sub(2)..shared).rfind(|&index| self.gets_scores_from(leader, index));
        scored.map_or(shared.min(self.resume_limit()), |index| index + 1)
    }
}
