//! The KV pages: who holds them, and which can be found again by their contents.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};

use tokmill_program::{PAGE_TOKENS, TokenId};
use tokmill_runtime::PageId;

use crate::job::PageKey;

/// What routers are told of the cache.
#[derive(Clone, Debug, PartialEq)]
pub enum CacheChange {
    Stored { hash: u64, parent: Option<u64>, tokens: [TokenId; PAGE_TOKENS] },
    Removed(u64),
    Cleared,
}

#[derive(Clone, Default)]
struct Page {
    holders: u32,
    /// Set while the page is in the cache.
    key: Option<PageKey>,
    /// Its place in `idle`, while it is there.
    released: u64,
    /// It is full of a draft model's KV too.
    drafted: bool,
    /// Routers know of its key.
    announced: bool,
}

pub(crate) struct Pool {
    pages: Vec<Page>,
    /// Only ever looked up, so its order cannot shape a plan.
    cache: HashMap<PageKey, PageId>,
    /// Pages with no holder and nothing worth keeping.
    blank: Vec<PageId>,
    /// Cached pages with no holder, least recently released first.
    idle: BTreeMap<u64, PageId>,
    releases: u64,
    /// `next_to_go` has given the idle pages up to this place, of which this many are still idle.
    offered: (u64, usize),
    /// If present, the pages that `take` has evicted, with their old keys.
    pub evicted: Option<Vec<(PageId, PageKey)>>,
    pub changes: Option<Vec<CacheChange>>,
}

impl Pool {
    pub fn new(size: usize) -> Self {
        Self {
            pages: vec![Page::default(); size],
            // Twice the most it can hold, so that it never grows during a step.
            cache: HashMap::with_capacity(2 * size),
            blank: (0..size as u32).rev().map(PageId).collect(),
            idle: BTreeMap::new(),
            releases: 0,
            offered: (0, 0),
            evicted: None,
            changes: None,
        }
    }

    pub fn size(&self) -> usize {
        self.pages.len()
    }

    /// How many pages have no holder.
    pub fn free(&self) -> usize {
        self.blank.len() + self.idle.len()
    }

    pub fn is_held(&self, id: PageId) -> bool {
        self.pages[id.0 as usize].holders > 0
    }

    pub fn is_drafted(&self, id: PageId) -> bool {
        self.pages[id.0 as usize].drafted
    }

    pub fn mark_drafted(&mut self, id: PageId) {
        self.pages[id.0 as usize].drafted = true;
    }

    pub fn find(&self, key: &PageKey) -> Option<PageId> {
        self.cache.get(key).copied()
    }

    /// Takes a page to write, evicting from the cache only when no blank one is left.
    pub fn take(&mut self) -> Option<PageId> {
        if self.blank.is_empty() {
            let id = *self.idle.first_key_value()?.1;
            let key = self.pages[id.0 as usize].key.expect("an idle page is cached");
            self.forget(&key);
            self.evicted.iter_mut().for_each(|evicted| evicted.push((id, key)));
        }
        let id = self.blank.pop()?;
        self.pages[id.0 as usize] = Page { holders: 1, ..Page::default() };
        Some(id)
    }

    pub fn take_evicted(&mut self) -> Vec<(PageId, PageKey)> {
        self.evicted.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Gives each idle page once, when it comes among the next `reach` to be taken. It gives none unless evictions are kept.
    pub fn next_to_go(&mut self, reach: usize) -> Option<(PageId, PageKey)> {
        let is_near = self.evicted.is_some() && self.blank.len() + self.offered.1 < reach;
        let (&place, &id) = self.idle.range(self.offered.0 + 1..).next().filter(|_| is_near)?;
        self.offered = (place, self.offered.1 + 1);
        Some((id, self.pages[id.0 as usize].key?))
    }

    fn leave_idle(&mut self, id: PageId) {
        let place = self.pages[id.0 as usize].released;
        self.idle.remove(&place);
        self.offered.1 -= usize::from(place <= self.offered.0);
    }

    /// Adds a holder to a page that is held, or that `find` gave.
    pub fn share(&mut self, id: PageId) {
        if !self.is_held(id) {
            self.leave_idle(id);
        }
        self.pages[id.0 as usize].holders += 1;
    }

    pub fn release(&mut self, id: PageId) {
        let page = &mut self.pages[id.0 as usize];
        page.holders -= 1;
        if page.holders > 0 {
            return;
        }
        if page.key.is_none() {
            return self.blank.push(id);
        }
        self.releases += 1;
        page.released = self.releases;
        self.idle.insert(page.released, id);
    }

    /// Caches a held page, unless another already has the same contents. Returns whether it is new to the cache.
    pub fn publish(&mut self, id: PageId, key: PageKey) -> bool {
        let Entry::Vacant(entry) = self.cache.entry(key) else { return false };
        entry.insert(id);
        self.pages[id.0 as usize].key = Some(key);
        true
    }

    /// Tells routers of a page that is new to the cache, if any listen.
    pub fn announce(&mut self, id: PageId, news: impl FnOnce() -> Option<CacheChange>) {
        if let Some(changes) = &mut self.changes
            && let Some(news) = news()
        {
            changes.push(news);
            self.pages[id.0 as usize].announced = true;
        }
    }

    /// Empties the cache. Whoever holds a page keeps it.
    pub fn forget_all(&mut self) {
        let keys: Vec<_> = self.pages.iter().filter_map(|page| page.key).collect();
        self.pages.iter_mut().for_each(|page| page.announced = false);
        keys.iter().for_each(|key| self.forget(key));
        self.changes.iter_mut().for_each(|changes| changes.push(CacheChange::Cleared));
    }

    /// Drops a key from the cache. Whoever holds its page keeps it.
    pub fn forget(&mut self, key: &PageKey) {
        let Some(id) = self.cache.remove(key) else { return };
        let page = &mut self.pages[id.0 as usize];
        page.key = None;
        if std::mem::take(&mut page.announced) {
            self.changes.iter_mut().for_each(|changes| changes.push(CacheChange::Removed(key.short())));
        }
        if page.holders == 0 {
            self.leave_idle(id);
            self.blank.push(id);
        }
    }
}
