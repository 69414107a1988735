//! The logprobs of prompts that were scored. With them, a request that scores the same opening can resume from its KV.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tokmill_program::TokenId;
use tokmill_runtime::Logprobs;

use super::key::PageKey;

/// What the allocator adds to each list of alternatives, and what the two maps take for each entry.
const LIST_OVERHEAD: usize = 24;
const ENTRY_OVERHEAD: usize = 256;

/// What the logits of one page's positions say of the tokens after them. Page 0 scores the tokens at 1 to 16.
pub type PageScores = Arc<[Logprobs]>;

/// All that a page's scores depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ScoreKey {
    pub page: PageKey,
    /// The first of the next page.
    pub next_token: TokenId,
}

struct Entry {
    scores: PageScores,
    /// How many were asked for. It serves any request for as many or fewer.
    alternatives: usize,
    bytes: usize,
    /// Its place in `by_use`.
    used: u64,
}

/// The least recently used scores go first.
#[derive(Default)]
pub(crate) struct ScoreCache {
    most_bytes: usize,
    bytes: usize,
    /// Only ever looked up, so its order cannot shape a plan.
    entries: HashMap<ScoreKey, Entry>,
    by_use: BTreeMap<u64, ScoreKey>,
    uses: u64,
}

impl ScoreCache {
    pub fn new(most_bytes: usize) -> Self {
        Self { most_bytes, ..Self::default() }
    }

    /// Scores with at least this many alternatives. They count as just used.
    pub fn find(&mut self, key: &ScoreKey, alternatives: usize) -> Option<PageScores> {
        let entry = self.entries.get_mut(key).filter(|entry| entry.alternatives >= alternatives)?;
        self.by_use.remove(&entry.used);
        self.uses += 1;
        entry.used = self.uses;
        self.by_use.insert(self.uses, *key);
        Some(entry.scores.clone())
    }

    pub fn insert(&mut self, key: ScoreKey, alternatives: usize, scores: PageScores) {
        if self.find(&key, alternatives).is_some() {
            return;
        }
        self.remove(&key);
        let top_bytes = |score: &Logprobs| score.top.capacity() * size_of::<(TokenId, f32)>() + LIST_OVERHEAD;
        let bytes = ENTRY_OVERHEAD + size_of_val(&*scores) + scores.iter().map(top_bytes).sum::<usize>();
        self.bytes += bytes;
        self.uses += 1;
        self.by_use.insert(self.uses, key);
        self.entries.insert(key, Entry { scores, alternatives, bytes, used: self.uses });
        while self.bytes > self.most_bytes
            && let Some((_, &oldest)) = self.by_use.first_key_value()
        {
            self.remove(&oldest);
        }
    }

    fn remove(&mut self, key: &ScoreKey) {
        if let Some(entry) = self.entries.remove(key) {
            self.by_use.remove(&entry.used);
            self.bytes -= entry.bytes;
        }
    }

    pub fn forget_all(&mut self) {
        *self = Self::new(self.most_bytes);
    }
}
