//! The KV pages: who holds them, and which can be found again by their contents.

use std::collections::{BTreeMap, HashMap};

use tokmill_program::PageId;

use crate::job::PageKey;

#[derive(Clone, Default)]
struct Page {
    holders: u32,
    /// Set while the page is in the cache.
    key: Option<PageKey>,
    /// Its place in `idle`, while it is there.
    released: u64,
    /// It is full of a draft model's KV too.
    drafted: bool,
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
        let id = self.blank.pop().or_else(|| Some(self.idle.pop_first()?.1))?;
        let page = &mut self.pages[id.0 as usize];
        (page.holders, page.drafted) = (1, false);
        if let Some(key) = page.key.take() {
            self.cache.remove(&key);
        }
        Some(id)
    }

    /// Adds a holder to a page that `find` gave.
    pub fn share(&mut self, id: PageId) {
        let page = &mut self.pages[id.0 as usize];
        if page.holders == 0 {
            self.idle.remove(&page.released);
        }
        page.holders += 1;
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

    /// Caches a held page, unless another already has the same contents.
    pub fn publish(&mut self, id: PageId, key: PageKey) {
        if *self.cache.entry(key).or_insert(id) == id {
            self.pages[id.0 as usize].key = Some(key);
        }
    }

    /// Empties the cache. Whoever holds a page keeps it.
    pub fn forget_all(&mut self) {
        let keys: Vec<_> = self.pages.iter().filter_map(|page| page.key).collect();
        keys.iter().for_each(|key| self.forget(key));
    }

    /// Drops a key from the cache. Whoever holds its page keeps it.
    pub fn forget(&mut self, key: &PageKey) {
        let Some(id) = self.cache.remove(key) else { return };
        let page = &mut self.pages[id.0 as usize];
        page.key = None;
        if page.holders == 0 {
            self.idle.remove(&page.released);
            self.blank.push(id);
        }
    }
}
