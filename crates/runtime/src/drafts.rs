//! Speculative decoding: where drafts come from, and which of them are accepted.
//!
//! A draft token is accepted exactly when it is the token drawn at its position, so no drafter can change a reply.

use serde::{Deserialize, Serialize};
use tokmill_program::{Head, Program, TokenId};

use crate::{Draft, Pick, Span, StepOutput, Verdict};

/// The most draft tokens in a span.
pub const MAX_DRAFTS: usize = 32;
/// The most that [`Lookup::longest`] can be.
pub const MAX_LOOKUP: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Drafter {
    Lookup(Lookup),
    /// A model with the same tokens. It draws with the row's settings and noise, and has layers of its own in each page of
    /// the first cache group.
    Model(Program),
    /// A head, and the lookup for the spans that are not [the head's](Draft::by_head). The head draws as a model does. Each
    /// page of the first cache group has its layers, and its [states](crate::head::HeadStates).
    Head(Box<Head>, Lookup),
}

impl Drafter {
    pub fn model(&self) -> Option<&Program> {
        if let Self::Model(program) = self { Some(program) } else { None }
    }

    pub fn head(&self) -> Option<&Head> {
        if let Self::Head(head, _) = self { Some(head) } else { None }
    }

    pub fn lookup(&self) -> Option<Lookup> {
        if let Self::Lookup(lookup) | Self::Head(_, lookup) = self { Some(*lookup) } else { None }
    }
}

/// Finds where a row's last tokens occurred before, and drafts what followed them there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lookup {
    /// Fewer matching tokens than this are no match.
    pub shortest: usize,
    /// More than this count as this many.
    pub longest: usize,
}

impl Lookup {
    /// A short match is often chance, so it drafts only this many tokens for each of its own.
    pub const REACH: usize = 2;

    pub const fn new(shortest: usize, longest: usize) -> Self {
        Self { shortest, longest }
    }

    /// Up to `most` tokens that follow the longest match, and of equal matches the latest.
    pub fn guess(&self, tokens: &[TokenId], most: usize) -> Vec<TokenId> {
        let (mut matched, mut from) = (0, 0);
        for end in (1..tokens.len()).rev().filter(|&end| tokens[end - 1] == tokens[tokens.len() - 1]) {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(self.longest);
            let len = pairs.take_while(|(a, b)| a == b).count();
            if len > matched {
                (matched, from) = (len, end);
            }
            if matched == self.longest {
                break;
            }
        }
        let reach = if matched == self.longest { most } else { most.min(Self::REACH * matched) };
        let count = if matched < self.shortest { 0 } else { reach };
        tokens[from..].iter().cycle().take(count).copied().collect()
    }
}

impl StepOutput {
    /// Adds a span's picks, as far as its drafts were right. `picks` are those of all the span's positions, and
    /// `masks` says how many of them had a mask, if any did.
    pub fn add_span(&mut self, mut picks: Vec<Pick>, draft: Option<Draft>, guesses: &[TokenId], masks: Option<usize>) {
        if let Some(draft) = draft {
            picks.truncate(masks.unwrap_or(usize::MAX));
            let is_right = |(pick, guess): &(&Pick, &TokenId)| pick.token == **guess && !pick.corrupted;
            let right = picks.iter().zip(guesses).take_while(is_right).count();
            let drafted = guesses.len().min(draft.tokens);
            let accepted = right.min(drafted).min(picks.len() - 1);
            picks.truncate(accepted + 1);
            self.verdicts.push(Verdict { drafted, accepted, foreseen: right > 0 });
        }
        self.picks.extend(picks);
    }
}

/// The forward passes of a draft model before a step. Each span comes with the index of the step's span that it serves,
/// and moves back with that one.
pub fn passes(spans: &[Span]) -> impl Iterator<Item = Vec<(usize, Span)>> {
    let part = |pass: usize, (index, span): (usize, &Span)| {
        let Draft { tokens, behind, catch_up, .. } = span.draft?;
        let picks = usize::from(pass < tokens);
        let (start, len) = if pass == 0 { (span.start - behind, catch_up + picks) } else { (span.start + pass, picks) };
        (len > 0).then(|| (index, Span { row: span.row, start, len, picks, ..Span::default() }))
    };
    let pass = move |pass| spans.iter().enumerate().filter_map(|span| part(pass, span)).collect::<Vec<_>>();
    (0..).map(pass).take_while(|pass| !pass.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lookup_follows_the_longest_match_and_of_equals_the_latest() {
        let lookup = Lookup { shortest: 2, longest: 3 };
        assert_eq!(lookup.guess(&[1, 2, 3, 7, 8, 2, 3, 9, 1, 2, 3], 2), [7, 8]);
        assert_eq!(lookup.guess(&[0, 1, 2, 3, 7, 1, 2, 3, 9, 0, 1, 2, 3], 2), [9, 0]);
        assert!(lookup.guess(&[1, 2, 3, 4, 2], 2).is_empty() && lookup.guess(&[1], 2).is_empty());
    }

    #[test]
    fn a_lookup_repeats_a_cycle_and_stops_early_after_a_short_match() {
        let lookup = Lookup { shortest: 1, longest: 3 };
        assert_eq!(lookup.guess(&[5, 6, 5, 6, 5], 7), [6, 5, 6, 5, 6, 5, 6]);
        assert_eq!(lookup.guess(&[5, 6, 7, 8, 5], 7), [6, 7]);
    }
}
