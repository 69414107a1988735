//! Breaks a paragraph into lines where Python's `textwrap` does. The `textwrap` crate breaks at other hyphens and spaces.

use std::collections::VecDeque;

use crate::python::{is_space, is_word};

pub struct Wrapper {
    /// In characters, at least 1.
    pub width: usize,
    pub breaks_long_words: bool,
    pub breaks_on_hyphens: bool,
}

impl Wrapper {
    pub fn wrap(&self, paragraph: &str) -> Vec<String> {
        let text: Vec<char> = paragraph.chars().collect();
        let mut chunks = self.chunks(&text);
        let is_blank = |chunk: &&[char]| chunk.iter().all(|&c| is_space(c));
        let mut lines = Vec::new();
        while !chunks.is_empty() {
            if !lines.is_empty() && chunks.front().is_some_and(is_blank) {
                chunks.pop_front();
            }
            let mut line = self.take_line(&mut chunks);
            if line.last().is_some_and(is_blank) {
                line.pop();
            }
            if !line.is_empty() {
                lines.push(line.into_iter().flatten().collect());
            }
        }
        lines
    }

    /// Takes the chunks that fit, and the start of one that is too long for any line.
    fn take_line<'a>(&self, chunks: &mut VecDeque<&'a [char]>) -> Vec<&'a [char]> {
        let mut line = Vec::new();
        let mut left = self.width;
        while let Some(chunk) = chunks.pop_front_if(|chunk| chunk.len() <= left) {
            left -= chunk.len();
            line.push(chunk);
        }
        let Some(long) = chunks.front_mut().filter(|chunk| chunk.len() > self.width) else { return line };
        if self.breaks_long_words {
            let hyphen = long[..left].iter().rposition(|&c| c == '-');
            let hyphen = hyphen.filter(|&at| self.breaks_on_hyphens && long[..at].iter().any(|&c| c != '-'));
            let (start, rest) = long.split_at(hyphen.map_or(left, |at| at + 1));
            line.push(start);
            *long = rest;
        } else if line.is_empty() {
            line.extend(chunks.pop_front());
        }
        line
    }

    /// The words and the runs of spaces, between which a line may end.
    fn chunks<'a>(&self, text: &'a [char]) -> VecDeque<&'a [char]> {
        let is_gap = |c: char| c == ' ' || c == '\t';
        let runs = text.chunk_by(|&a, &b| is_gap(a) == is_gap(b));
        if self.breaks_on_hyphens { runs.flat_map(split_at_hyphens).collect() } else { runs.collect() }
    }
}

/// Cuts after the hyphen in `well-known`, and on both sides of the dash in `so--and`.
fn split_at_hyphens(word: &[char]) -> Vec<&[char]> {
    let is_letter = |c: &char| is_word(*c) && !c.is_numeric();
    let starts_with_two_letters = |side: &mut dyn Iterator<Item = &char>| match (side.next(), side.next()) {
        (Some(first), Some('-')) => is_letter(first) && side.next().is_some_and(is_letter),
        (Some(first), Some(second)) => is_letter(first) && is_letter(second),
        _ => false,
    };
    let mut cuts = vec![0];
    let mut end = 0;
    for run in word.chunk_by(|&a, &b| a == '-' && b == '-') {
        let start = end;
        end += run.len();
        let (before, after) = (&word[..start], &word[end..]);
        if run == ['-']
            && starts_with_two_letters(&mut before.iter().rev())
            && starts_with_two_letters(&mut after.iter())
        {
            cuts.push(end);
        } else if run.len() > 1
            && before.last().is_some_and(|&c| is_word(c) || "!\"'&.,?".contains(c))
            && after.first().is_some_and(|&c| is_word(c))
        {
            cuts.extend([start, end]);
        }
    }
    cuts.push(word.len());
    cuts.windows(2).map(|pair| &word[pair[0]..pair[1]]).collect()
}
