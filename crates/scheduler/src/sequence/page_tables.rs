//! The pages that a running sequence holds in each cache group.

use std::collections::VecDeque;
use std::ops::Range;

use tokmill_runtime::PageId;

use crate::cache::{CacheGroups, Place, Pool};

struct Table {
    /// The index of the first page that is held. A sliding group has given back those before it.
    first: usize,
    pages: VecDeque<PageId>,
}

impl Table {
    fn end(&self) -> usize {
        self.first + self.pages.len()
    }
}

pub(super) struct PageTables {
    tables: Vec<Table>,
    /// Where the shortest table ends.
    covered: usize,
}

impl PageTables {
    /// The tables of a sequence that resumes at page `resume`. `pages` are those that this takes, already held, with
    /// each group's in order. Full groups get pages up to index `end` at once, which the pool must have.
    pub fn new(
        groups: &CacheGroups,
        resume: usize,
        pages: impl IntoIterator<Item = (Place, PageId)>,
        end: usize,
        pool: &mut Pool,
    ) -> Self {
        let empty = |group| Table { first: groups.first_read(group, resume), pages: VecDeque::new() };
        let mut tables: Vec<Table> = (0..groups.count()).map(empty).collect();
        for (place, page) in pages {
            tables[place.group].pages.push_back(page);
        }
        for group in (0..groups.count()).filter(|&group| !groups.is_sliding(group)) {
            tables[group].pages.resize_with(end, || pool.take().expect("the pages were counted"));
        }
        let mut tables = Self { tables, covered: 0 };
        tables.measure();
        tables
    }

    fn measure(&mut self) {
        self.covered = self.tables.iter().map(Table::end).min().expect("a model has a cache group");
    }

    /// Every group has its pages up to this index.
    pub fn covered(&self) -> usize {
        self.covered
    }

    /// Where the longest table ends.
    pub fn end(&self) -> usize {
        self.tables.iter().map(Table::end).fold(0, usize::max)
    }

    /// How many pages a group holds.
    pub fn held(&self, group: usize) -> usize {
        self.tables[group].pages.len()
    }

    /// `None` if it is not held.
    pub fn get(&self, Place { group, index }: Place) -> Option<PageId> {
        let table = &self.tables[group];
        table.pages.get(index.checked_sub(table.first)?).copied()
    }

    /// Takes pages until every group has them up to index `end`, or the pool runs out. Returns whether they all do.
    pub fn cover(&mut self, end: usize, pool: &mut Pool) -> bool {
        while self.covered < end {
            let index = self.covered;
            if pool.free() < self.tables.iter().filter(|table| table.end() == index).count() {
                return false;
            }
            for table in self.tables.iter_mut().filter(|table| table.end() == index) {
                table.pages.push_back(pool.take().expect("the pages were counted"));
            }
            self.measure();
        }
        true
    }

    /// Gives back the pages that no position from page `page` on reads.
    pub fn slide_to(&mut self, page: usize, groups: &CacheGroups, pool: &mut Pool) {
        for (group, table) in self.tables.iter_mut().enumerate() {
            while table.first < groups.first_read(group, page) {
                pool.release(table.pages.pop_front().expect("a computed page is held"));
                table.first += 1;
            }
        }
    }

    /// Entries for the tables on the device, as in a span. Those before a window are never read, so any page will do.
    pub fn entries(&self, indices: Range<usize>) -> Vec<PageId> {
        let mut entries = Vec::with_capacity(indices.len() * self.tables.len());
        for index in indices {
            entries.extend(self.tables.iter().map(|table| table.pages[index.saturating_sub(table.first)]));
        }
        entries
    }
}
