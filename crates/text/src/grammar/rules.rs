//! A compiled grammar, and how the choices of one request share it.
//!
//! llguidance builds its lexer's automaton lazily, and keeps what it has built. Some short patterns add a megabyte with
//! every token. So a request's choices share a few automata, and have one budget for their growth.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use llguidance::toktrie::SimpleVob;
use tokmill_program::TokenId;

use super::errors::stuck;
use super::sets::Sets;

/// Copies of the automaton. Choices that share one find their masks in turn, so more are faster and take more memory.
const LANES: usize = 4;
/// llguidance's measure of the work that went into automata, for all masks of one request. A unit leaves about 20 bytes
/// behind. A string with a `maxLength` takes about 200 for each character, and most grammars a few thousand in all.
const MAX_LEXER_COST: u64 = 8_000_000;
const BYTES_PER_COST: usize = 20;

pub struct Rules {
    matcher: llguidance::Matcher,
    sets: Option<Sets>,
    request: Arc<Shared>,
    /// It has read no token, so any lane's start can stand in for it.
    is_at_start: bool,
}

#[derive(Default)]
struct Shared {
    /// Each at the start of the reply, with an automaton of its own.
    lanes: [OnceLock<llguidance::Matcher>; LANES],
    clones: AtomicUsize,
    lexer_cost: AtomicU64,
    /// Of the automaton at the start.
    compiled_bytes: usize,
}

impl Clone for Rules {
    fn clone(&self) -> Self {
        let matcher = if self.is_at_start {
            let lane = &self.request.lanes[self.request.clones.fetch_add(1, Ordering::Relaxed) % LANES];
            lane.get_or_init(|| self.matcher.deep_clone()).clone()
        } else {
            self.matcher.clone()
        };
        Self { matcher, sets: self.sets.clone(), request: self.request.clone(), is_at_start: self.is_at_start }
    }
}

impl Rules {
    /// `lexer_bytes` is from before the matcher's first mask.
    pub fn new(matcher: llguidance::Matcher, sets: Option<Sets>, lexer_bytes: usize) -> Self {
        let first_mask = matcher.last_step_stats().map_or(0, |stats| stats.lexer_cost) as usize;
        let request = Shared { compiled_bytes: lexer_bytes + first_mask * BYTES_PER_COST, ..Shared::default() };
        Self { matcher, sets, request: request.into(), is_at_start: true }
    }

    /// A trial sees all that a grammar keeps, but not the part of its automaton that the whole vocabulary adds.
    pub fn compiled_bytes(&self, choices: usize, trial_bytes: usize) -> usize {
        let automata = self.request.compiled_bytes * (1 + choices.min(LANES));
        automata.max(trial_bytes * choices.min(1 + LANES))
    }

    pub fn grown_bytes(&self) -> usize {
        self.request.lexer_cost.load(Ordering::Relaxed) as usize * BYTES_PER_COST
    }

    pub fn mask(&mut self) -> Result<SimpleVob> {
        let mut mask = self.matcher.compute_mask_or_eos().map_err(stuck)?;
        let cost = self.matcher.last_step_stats().map_or(0, |stats| stats.lexer_cost);
        let total = self.request.lexer_cost.fetch_add(cost, Ordering::Relaxed) + cost;
        ensure!(
            total <= MAX_LEXER_COST,
            "the constraint could not be followed: it takes too much memory; simplify its patterns"
        );
        if let Some(sets) = &self.sets {
            sets.restrict(&mut mask);
        }
        Ok(mask)
    }

    pub fn advance(&mut self, token: TokenId) -> Result<()> {
        self.is_at_start = false;
        self.sets.as_mut().map_or(Ok(()), |sets| sets.advance(token))?;
        if self.is_done() { Ok(()) } else { self.matcher.consume_token(token).map_err(stuck) }
    }

    pub fn is_done(&self) -> bool {
        self.matcher.is_stopped() && !self.matcher.is_error()
    }
}

#[cfg(test)]
mod tests {
    use llguidance::ParserFactory;
    use llguidance::api::TopLevelGrammar;
    use llguidance::toktrie::ApproximateTokEnv;

    use super::*;

    #[test]
    fn the_choices_of_a_request_spend_one_budget_on_an_automaton_that_keeps_growing() {
        let factory = ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env()).unwrap();
        let parser = factory.create_parser(TopLevelGrammar::from_regex("[ab]*a[ab]{30}#"));
        let start = Rules::new(llguidance::Matcher::new(parser), None, 0);
        start.request.lexer_cost.store(MAX_LEXER_COST - 2000, Ordering::Relaxed);
        let mut choices = vec![start; 2 * LANES];
        assert!(choices.iter_mut().all(|choice| choice.mask().is_ok()));

        let mut step = |number: u32| {
            choices[0].advance(TokenId::from(b'a') + number.count_ones() % 2)?;
            choices[0].mask().map(drop)
        };
        let error = (0..2000).try_for_each(&mut step).unwrap_err();
        assert!(error.to_string().contains("too much memory"), "{error}");
        assert!(choices[1].mask().is_err());
    }
}
