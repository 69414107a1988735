//! The KV pages: who holds them, and which can be found again by their contents.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tokmill_program::{PAGE_TOKENS, TokenId};
use tokmill_runtime::PageId;

use super::key::PageKey;

/// What routers are told of the cache.
#[derive(Clone, Debug, PartialEq)]
pub enum CacheChange {
    /// With the id and the name of any adapter that computed it.
    Stored {
        hash: u64,
        parent: Option<u64>,
        tokens: [TokenId; PAGE_TOKENS],
        adapter: Option<(u64, Arc<str>)>,
    },
    Removed(u64),
    Cleared,
}

#[derive(Clone, Default)]
struct Page {
    holders: u32,
    /// Set while the page is in the cache.
    key: Option<PageKey>,
    /// Its place in `idle` or `idle_transient`, while it is there.
    released: u64,
    /// It is a sliding group's, and no resume point needs it.
    is_transient: bool,
    /// It is full of a draft model's KV too.
    is_drafted: bool,
    /// Routers know of its key.
    is_announced: bool,
}

/// Pages that no one holds are taken in this order: blank ones, transient ones, and the least recently used.
pub(crate) struct Pool {
    pages: Vec<Page>,
    /// Only ever looked up, so its order cannot shape a plan.
    cache: HashMap<PageKey, PageId>,
    /// Pages with no holder and no contents.
    blank: Vec<PageId>,
    /// Cached pages with no holder, least recently released first.
    idle: BTreeMap<u64, PageId>,
    idle_transient: BTreeMap<u64, PageId>,
    releases: u64,
    /// `next_to_evict` has given the pages of `idle` up to this place.
    offered_up_to: u64,
    /// How many of those are still idle.
    offered_count: usize,
    /// If present, the pages that `take` has evicted, with their old keys. Transient ones are left out.
    evicted: Option<Vec<(PageId, PageKey)>>,
    changes: Option<Vec<CacheChange>>,
}

impl Pool {
    pub fn new(size: usize) -> Self {
        Self {
            pages: vec![Page::default(); size],
            // Twice the most it can hold, so that it never grows during a step.
            cache: HashMap::with_capacity(2 * size),
            blank: (0..size as u32).rev().map(PageId).collect(),
            idle: BTreeMap::new(),
            idle_transient: BTreeMap::new(),
            releases: 0,
            offered_up_to: 0,
            offered_count: 0,
            evicted: None,
            changes: None,
        }
    }

    fn page(&mut self, id: PageId) -> &mut Page {
        &mut self.pages[id.0 as usize]
    }

    pub fn size(&self) -> usize {
        self.pages.len()
    }

    /// How many pages have no holder.
    pub fn free(&self) -> usize {
        self.blank.len() + self.idle_transient.len() + self.idle.len()
    }

    pub fn is_held(&self, id: PageId) -> bool {
        self.pages[id.0 as usize].holders > 0
    }

    pub fn is_drafted(&self, id: PageId) -> bool {
        self.pages[id.0 as usize].is_drafted
    }

    pub fn mark_drafted(&mut self, id: PageId) {
        self.page(id).is_drafted = true;
    }

    pub fn find(&self, key: &PageKey) -> Option<PageId> {
        self.cache.get(key).copied()
    }

    /// Takes a page to write, evicting from the cache only when no blank one is left.
    pub fn take(&mut self) -> Option<PageId> {
        if self.blank.is_empty() {
            let (_, &id) = self.idle_transient.first_key_value().or(self.idle.first_key_value())?;
            let Page { key, is_transient, .. } = *self.page(id);
            let key = key.expect("an idle page is cached");
            self.forget(&key);
            if let Some(evicted) = self.evicted.as_mut().filter(|_| !is_transient) {
                evicted.push((id, key));
            }
        }
        let id = self.blank.pop()?;
        *self.page(id) = Page { holders: 1, ..Page::default() };
        Some(id)
    }

    /// The pool must have this many free.
    pub fn take_many(&mut self, count: usize) -> Vec<PageId> {
        (0..count).map(|_| self.take().expect("the pages were counted")).collect()
    }

    /// Adds a holder to a page that is held, or that `find` gave.
    pub fn share(&mut self, id: PageId) {
        if !self.is_held(id) {
            self.leave_idle(id);
        }
        self.page(id).holders += 1;
    }

    pub fn release(&mut self, id: PageId) {
        self.page(id).holders -= 1;
        match *self.page(id) {
            Page { holders: 1.., .. } => {}
            Page { key: None, .. } => self.blank.push(id),
            Page { is_transient, .. } => {
                self.releases += 1;
                self.page(id).released = self.releases;
                let queue = if is_transient { &mut self.idle_transient } else { &mut self.idle };
                queue.insert(self.releases, id);
            }
        }
    }

    fn leave_idle(&mut self, id: PageId) {
        let Page { released, is_transient, .. } = *self.page(id);
        if is_transient {
            self.idle_transient.remove(&released);
        } else {
            self.idle.remove(&released);
            self.offered_count -= usize::from(released <= self.offered_up_to);
        }
    }

    /// Caches a held page, unless another already has the same contents. Returns whether it is new to the cache.
    pub fn publish(&mut self, id: PageId, key: PageKey) -> bool {
        let Entry::Vacant(entry) = self.cache.entry(key) else { return false };
        entry.insert(id);
        self.page(id).key = Some(key);
        true
    }

    /// Makes a held page one of the first to be evicted, unless it is kept.
    pub fn mark_transient(&mut self, id: PageId) {
        self.page(id).is_transient = true;
    }

    /// Counts the page with this key, if there is one, as just used and worth keeping.
    pub fn keep(&mut self, key: &PageKey) {
        let Some(id) = self.find(key) else { return };
        self.share(id);
        self.page(id).is_transient = false;
        self.release(id);
    }

    /// Drops a key from the cache. Whoever holds its page keeps it.
    pub fn forget(&mut self, key: &PageKey) {
        let Some(id) = self.cache.remove(key) else { return };
        self.page(id).key = None;
        if std::mem::take(&mut self.page(id).is_announced) {
            self.record(CacheChange::Removed(key.short()));
        }
        if !self.is_held(id) {
            self.leave_idle(id);
            self.blank.push(id);
        }
    }

    /// Empties the cache. Whoever holds a page keeps it.
    pub fn forget_all(&mut self) {
        for index in 0..self.pages.len() {
            self.pages[index].is_announced = false;
            if let Some(key) = self.pages[index].key {
                self.forget(&key);
            }
        }
        self.record(CacheChange::Cleared);
    }

    /// From now on, `take_evicted` and `next_to_evict` tell which pages to save.
    pub fn watch_evictions(&mut self) {
        self.evicted = Some(Vec::new());
    }

    pub fn take_evicted(&mut self) -> Vec<(PageId, PageKey)> {
        self.evicted.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Gives each idle page that is not transient once, when it comes among the next `horizon` to be taken.
    pub fn next_to_evict(&mut self, horizon: usize) -> Option<(PageId, PageKey)> {
        let taken_before = self.blank.len() + self.idle_transient.len() + self.offered_count;
        if self.evicted.is_none() || taken_before >= horizon {
            return None;
        }
        let (&place, &id) = self.idle.range(self.offered_up_to + 1..).next()?;
        self.offered_up_to = place;
        self.offered_count += 1;
        Some((id, self.page(id).key?))
    }

    /// From now on, `take_changes` tells what routers must hear.
    pub fn watch_changes(&mut self) {
        self.changes = Some(Vec::new());
    }

    pub fn take_changes(&mut self) -> Vec<CacheChange> {
        self.changes.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Tells routers of a page that is new to the cache, if any listen.
    pub fn announce(&mut self, id: PageId, stored: impl FnOnce() -> Option<CacheChange>) {
        if self.changes.is_some()
            && let Some(change) = stored()
        {
            self.record(change);
            self.page(id).is_announced = true;
        }
    }

    fn record(&mut self, change: CacheChange) {
        if let Some(changes) = &mut self.changes {
            changes.push(change);
        }
    }
}
