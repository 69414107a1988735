//! Which pages of each cache group a sequence needs, and which are worth keeping once it does not.
//!
//! All of this counts in pages. To *resume* at page `n` is to compute from position `16 n` on. That reads every earlier
//! page of a full group, and the last few of a sliding one: with a window of 1,024 tokens, pages `n - 64..n`. A recurrent
//! model needs a snapshot of its state at exactly `n` too.

use std::ops::RangeInclusive;

use tokmill_program::{CacheKind, PAGE_TOKENS};
use tokmill_runtime::StatePages;

/// A sequence is admitted only with room for a prefill chunk of this many tokens beside each window, or of one window
/// if that is less. More would lower the longest context; less would let a prefill crawl when the pool is nearly full.
const RESERVED_CHUNK: usize = 256;
/// A sequence has a resume point after every so many windows. More saves cache; less saves work on a branch.
const WINDOWS_PER_RESUME_POINT: usize = 8;
/// The next turn may leave a prompt or a reply this many pages before its end: templates rewrite the generation
/// prompt, and a stop string is cut off.
const REWRITTEN_PAGES: usize = 4;
/// A snapshot is too large to take at each of those pages, so a prompt gets one, this many tokens or more before its
/// end. More covers a longer generation prompt; less saves the next turn some tokens.
const GENERATION_PROMPT: usize = 32;
/// Regular snapshots lie so far apart that the KV between two takes this many times the pages of one.
const KV_PER_SNAPSHOT: usize = 4;

/// One page of one sequence. The pieces of a snapshot count as further groups, after the real ones, and have the index
/// of the last page before it. So the cache, the host tier and transfers treat them like any page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub group: usize,
    /// In the group's page table.
    pub index: usize,
}

/// What a lookup found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hit {
    /// The furthest page to resume at.
    pub resume: usize,
    /// How many pages the full groups have. It is further if a window or a snapshot is lacking.
    pub matched: usize,
}

#[derive(Clone, Copy, Debug)]
struct Group {
    /// How many pages before its own a position reads at most. `None` is all.
    reach: Option<usize>,
    /// The most pages that a sequence must be able to hold at once.
    most_held: usize,
}

/// The groups of layers that have a page table each. All draw on one pool.
#[derive(Clone, Debug)]
pub struct CacheGroups {
    groups: Vec<Group>,
    state: StatePages,
    /// No span ends inside an embedding.
    keeps_embeddings_whole: bool,
}

impl CacheGroups {
    pub fn new(kinds: &[CacheKind], step_tokens: usize) -> Self {
        let group = |kind: &CacheKind| {
            let CacheKind::Window(window) = *kind else { return Group { reach: None, most_held: usize::MAX } };
            let reach = (window - 1).div_ceil(PAGE_TOKENS);
            let chunk = RESERVED_CHUNK.min(window).min(step_tokens).div_ceil(PAGE_TOKENS);
            Group { reach: Some(reach), most_held: reach + 1 + chunk }
        };
        Self { groups: kinds.iter().map(group).collect(), state: StatePages::default(), keeps_embeddings_whole: false }
    }

    /// For a model whose spans must not end inside an embedding, of which the longest has `tokens`. With 0, they may.
    pub fn with_whole_embeddings(mut self, tokens: usize) -> Self {
        self.keeps_embeddings_whole = tokens > 0;
        for group in &mut self.groups {
            let with_embedding = group.reach.map_or(0, |reach| reach + 1 + tokens.div_ceil(PAGE_TOKENS));
            group.most_held = group.most_held.max(with_embedding);
        }
        self
    }

    pub(crate) fn keeps_embeddings_whole(&self) -> bool {
        self.keeps_embeddings_whole
    }

    /// For a recurrent model, whose groups are all full.
    pub fn with_state(self, state: StatePages) -> Self {
        let has_window = (0..self.count()).any(|group| self.is_sliding(group));
        assert!(state.working == 0 || !has_window, "a recurrent model gives no windows back");
        Self { state, ..self }
    }

    pub(crate) fn state(&self) -> StatePages {
        self.state
    }

    pub(crate) fn is_recurrent(&self) -> bool {
        self.state.working > 0
    }

    /// The pieces of the snapshot at a page. There are none at the start.
    pub(crate) fn snapshot(&self, page: usize) -> impl Iterator<Item = Place> + use<> {
        let pieces = if page > 0 { self.state.snapshot } else { 0 };
        (self.count()..self.count() + pieces).map(move |group| Place { group, index: page - 1 })
    }

    pub(crate) fn is_snapshot(&self, place: Place) -> bool {
        place.group >= self.count()
    }

    /// The smallest pool that serves a sequence of `tokens`.
    pub fn pages_for(&self, tokens: usize) -> usize {
        self.pages_between(0, tokens.div_ceil(PAGE_TOKENS))
    }

    /// The most tokens, up to `context`, of a sequence that a pool of `pages` serves.
    pub fn longest_sequence(&self, pages: usize, context: usize) -> usize {
        let fitting = (1..=context.div_ceil(PAGE_TOKENS)).take_while(|&end| self.pages_between(0, end) <= pages);
        context.min(fitting.count() * PAGE_TOKENS)
    }

    /// How many pages a sequence must be able to hold, to resume at page `resume` and compute up to page `end`.
    pub(crate) fn pages_between(&self, resume: usize, end: usize) -> usize {
        let kv = |group| self.kv_pages_between(group, resume, end);
        let restored = if resume > 0 { self.state.snapshot } else { 0 };
        (0..self.count()).map(kv).sum::<usize>() + self.state.working + restored
    }

    /// The part of those that is one group's.
    pub(crate) fn kv_pages_between(&self, group: usize, resume: usize, end: usize) -> usize {
        (end - self.first_read(group, resume)).min(self.groups[group].most_held)
    }

    pub fn count(&self) -> usize {
        self.groups.len()
    }

    pub(crate) fn is_sliding(&self, group: usize) -> bool {
        self.groups[group].reach.is_some()
    }

    /// Whether there is one full group and nothing else, so that a sequence can resume after any of its pages.
    pub(crate) fn is_plain(&self) -> bool {
        matches!(self.groups[..], [Group { reach: None, .. }]) && !self.is_recurrent()
    }

    /// The first of a group's pages that the positions from page `page` on read.
    pub(crate) fn first_read(&self, group: usize, page: usize) -> usize {
        self.groups[group].reach.map_or(0, |reach| page.saturating_sub(reach))
    }

    /// The pages that it takes to resume at `resume`: the full groups' by index, then the sliding groups', then the
    /// snapshot's. Transfers name pages by their number in this list.
    pub(crate) fn needed(&self, resume: usize) -> Vec<Place> {
        let mut places = Vec::new();
        for group in 0..self.count() {
            places.extend((self.first_read(group, resume)..resume).map(|index| Place { group, index }));
        }
        places.sort_by_key(|place| (self.is_sliding(place.group), place.index));
        places.extend(self.snapshot(resume));
        places
    }

    /// The furthest page, up to `limit`, for which `has` every page that it takes to resume there.
    pub(crate) fn longest_hit(&self, limit: usize, has: impl Fn(Place) -> bool) -> Hit {
        let full = || (0..self.count()).filter(|&group| !self.is_sliding(group));
        let sliding = || (0..self.count()).filter(|&group| self.is_sliding(group));
        let matched = (0..limit).take_while(|&index| full().all(|group| has(Place { group, index }))).count();
        if self.is_recurrent() {
            let resume = (1..=matched).rfind(|&page| self.snapshot(page).all(&has)).unwrap_or(0);
            return Hit { resume, matched };
        }
        let mut resume = matched;
        for index in (0..matched).rev() {
            let mut readers = sliding().filter(|&group| self.first_read(group, resume) <= index).peekable();
            if readers.peek().is_none() {
                break;
            }
            // A missing page rules out every later point that is left, since all of them read it.
            if !readers.all(|group| has(Place { group, index })) {
                resume = index;
            }
        }
        Hit { resume, matched }
    }
}

/// Where later requests are likely to resume a sequence. The windows before these points stay in the cache as long as
/// full groups' pages do. All other pages of sliding groups are the first to be evicted. A recurrent model takes snapshots at some of them.
pub(crate) struct ResumePoints {
    prompt_len: usize,
    hit: Hit,
    /// They are also at every multiple of this.
    spacing: usize,
    /// Once it has stopped: where it did.
    end: Option<RangeInclusive<usize>>,
}

fn up_to(end: usize) -> RangeInclusive<usize> {
    end.saturating_sub(REWRITTEN_PAGES)..=end
}

impl ResumePoints {
    pub fn new(groups: &CacheGroups, prompt_len: usize, hit: Hit) -> Self {
        let widest = groups.groups.iter().filter_map(|group| group.reach).fold(1, usize::max);
        let spacing = (WINDOWS_PER_RESUME_POINT * widest).max(KV_PER_SNAPSHOT * groups.state.snapshot);
        Self { prompt_len, hit, spacing, end: None }
    }

    pub fn before_generation_prompt(&self) -> usize {
        self.prompt_len.saturating_sub(GENERATION_PROMPT) / PAGE_TOKENS
    }

    /// How far its lookup matched.
    pub fn matched(&self) -> usize {
        self.hit.matched
    }

    /// Whether a page is one of the points that lie evenly along every sequence.
    pub fn is_regular(&self, page: usize) -> bool {
        page.is_multiple_of(self.spacing)
    }

    /// The sequence has stopped after this many whole pages.
    pub fn end_at(&mut self, pages: usize) {
        self.end = Some(up_to(pages));
    }

    /// Whether it takes this page to resume at one of the points.
    pub fn need(&self, groups: &CacheGroups, Place { group, index }: Place) -> bool {
        let Some(reach) = groups.groups[group].reach else { return true };
        let reads = |point: usize| index < point && point <= index + reach;
        let any_reads = |points: &RangeInclusive<usize>| points.clone().any(reads);
        reads(self.hit.resume)
            || reads(self.hit.matched)
            || reads((index + 1).next_multiple_of(self.spacing))
            || any_reads(&up_to(self.prompt_len / PAGE_TOKENS))
            || self.end.as_ref().is_some_and(any_reads)
    }
}

#[cfg(test)]
mod tests {
    use tokmill_runtime::sampler::noise_key;

    use super::CacheKind::{Full, Window};
    use super::*;

    #[test]
    fn a_page_reads_back_to_the_oldest_key_in_its_first_positions_window() {
        for window in 1..70 {
            let groups = CacheGroups::new(&[Window(window)], 64);
            for page in 0..8 {
                assert_eq!(groups.first_read(0, page), Window(window).first_page(page * PAGE_TOKENS));
            }
        }
    }

    #[test]
    fn a_lookup_finds_the_furthest_point_that_has_all_its_pages() {
        for seed in 0..500 {
            let kinds = [Full, Window(20), Window(60), Window(1)];
            let groups = CacheGroups::new(&kinds[seed as usize % 2..], 64);
            let has = |Place { group, index }| !noise_key(seed, 4 * index + group).is_multiple_of(3 + seed % 20);
            let furthest = (0..=12).rev().find(|&point| groups.needed(point).into_iter().all(has));
            assert_eq!(Some(groups.longest_hit(12, has).resume), furthest, "seed {seed}");
        }
    }

    #[test]
    fn only_full_groups_limit_the_length_once_the_windows_fit() {
        assert_eq!(CacheGroups::new(&[Full], 64).longest_sequence(10, 1000), 160);
        // Each sliding group holds 2 pages behind the current one, and a chunk of 2.
        let mixed = CacheGroups::new(&[Full, Window(32), Window(32)], 64);
        assert_eq!([2, 9, 15, 40].map(|pages| mixed.longest_sequence(pages, 1000)), [0, 48, 80, 480]);
        assert_eq!(CacheGroups::new(&[Window(32)], 64).longest_sequence(5, 1000), 1000);
    }
}
