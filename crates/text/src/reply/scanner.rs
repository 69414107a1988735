//! Passes text through until one of a few markers appears.

use std::mem::take;

#[derive(Clone, Debug)]
pub struct Scanner {
    markers: &'static [&'static str],
    /// Characters that count as part of a marker when they stand just before it.
    padding: &'static str,
    held_padding: String,
    /// The start of a marker, perhaps.
    held: String,
}

impl Scanner {
    pub fn new(markers: &'static [&'static str], padding: &'static str) -> Self {
        Self { markers, padding, held_padding: String::new(), held: String::new() }
    }

    /// Returns the text that is now known to be plain, and the marker that `c` completes. The marker stays held.
    pub fn push(&mut self, c: char) -> (String, Option<&'static str>) {
        self.held.push(c);
        let mut text = String::new();
        while !self.held.is_empty() && !self.markers.iter().any(|marker| marker.starts_with(&self.held)) {
            let first = self.held.remove(0);
            self.held_padding.push(first);
            if !self.padding.contains(first) {
                text += &take(&mut self.held_padding);
            }
        }
        (text, self.markers.iter().copied().find(|marker| *marker == self.held))
    }

    /// Gives up what is held.
    pub fn release(&mut self) -> String {
        take(&mut self.held_padding) + &take(&mut self.held)
    }
}
