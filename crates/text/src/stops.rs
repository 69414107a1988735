//! Finds strings in a text that arrives in pieces, in time proportional to the text.

use std::sync::Arc;

/// One string being searched for, by Knuth, Morris and Pratt's method. Clones share the string and its table.
#[derive(Clone, Debug)]
pub struct Search {
    target: Arc<str>,
    /// For each prefix of the target, the length of the longest shorter prefix that it ends with.
    borders: Arc<Vec<usize>>,
    matched: usize,
}

impl Search {
    /// `target` must not be empty.
    pub fn new(target: &str) -> Self {
        let mut search = Self { target: target.into(), borders: vec![0, 0].into(), matched: 0 };
        for byte in target.bytes().skip(1) {
            search.push(byte);
            Arc::make_mut(&mut search.borders).push(search.matched);
        }
        search.matched = 0;
        search
    }

    /// Whether the text now ends with the target.
    pub fn push(&mut self, byte: u8) -> bool {
        let target = self.target.as_bytes();
        while self.matched > 0 && target.get(self.matched) != Some(&byte) {
            self.matched = self.borders[self.matched];
        }
        self.matched += usize::from(target[self.matched] == byte);
        self.matched == target.len()
    }

    /// How many of the target's first bytes the text ends with.
    pub fn matched(&self) -> usize {
        self.matched
    }
}

/// Ends a text at the first stop string, and holds back whatever may turn out to start one.
#[derive(Clone, Debug)]
pub struct Stops {
    searches: Vec<Search>,
    include_stop: bool,
    held: String,
}

impl Stops {
    pub fn new(stops: &[String], include_stop: bool) -> Self {
        let searches = stops.iter().filter(|stop| !stop.is_empty()).map(|stop| Search::new(stop)).collect();
        Self { searches, include_stop, held: String::new() }
    }

    /// Returns the text that is now certain, and the stop string if one ended it. Of those that end at the same
    /// place, the longest wins.
    pub fn push(&mut self, text: &str, may_stop: bool) -> (String, Option<String>) {
        let start = self.held.len();
        self.held.push_str(text);
        for (offset, byte) in text.bytes().enumerate() {
            let ended = self.searches.iter_mut().filter_map(|search| search.push(byte).then_some(&search.target));
            if let Some(stop) = ended.max_by_key(|stop| stop.len()).filter(|_| may_stop).cloned() {
                self.held.truncate(start + offset + 1 - if self.include_stop { 0 } else { stop.len() });
                return (self.finish(), Some(stop.to_string()));
            }
        }
        let unsure = self.searches.iter().map(|search| search.matched).max().filter(|_| !self.include_stop);
        let held = self.held.split_off(self.held.len() - unsure.unwrap_or(0));
        (std::mem::replace(&mut self.held, held), None)
    }

    /// Releases what is held back, and starts afresh.
    pub fn finish(&mut self) -> String {
        self.searches.iter_mut().for_each(|search| search.matched = 0);
        std::mem::take(&mut self.held)
    }
}
