//! Lets short prompts go before a long one, and bounds what that costs the long one.
//!
//! Overtaking spends a credit of tokens. The credit is at most one step's budget, and the prompts that are computed in
//! rank order earn it back. So what goes before a prompt is at most one step and an eighth more than in rank order.

use std::collections::BTreeSet;

use tokmill_program::PAGE_TOKENS;

use super::Scheduler;
use super::leaders::Leaders;
use super::line::Line;
use super::plan::Plan;
use crate::cache::{CacheGroups, Place, Pool};
use crate::sequence::{Budget, Sequence, SequenceId};

/// A prompt overtakes one that is this many times as long. Less would reorder prompts that gain little by it.
const LENGTH_RATIO: usize = 4;
/// So many tokens in rank order earn one of credit. More favours long prompts, and less a crowd of short ones.
const TOKENS_PER_CREDIT: usize = 8;
/// A prompt of more steps than this gets no chunk in the step that ends a short one, since its context makes its chunks
/// slow. Less would leave steps part empty in ordinary traffic.
const LONG_PROMPT_STEPS: usize = 2;
/// The most waiting sequences that a step looks at, and the most that overtake in it. Both bound the time of a plan.
const LOOKAHEAD: usize = 1024;
const MOST_OVERTAKERS: usize = 32;

/// How many tokens may overtake.
pub(super) struct Credit {
    most: usize,
    /// The tokens in rank order that it takes to have the most again.
    owed: usize,
}

impl Credit {
    pub fn new(most: usize) -> Self {
        Self { most, owed: 0 }
    }

    fn covers(&self, tokens: usize) -> bool {
        self.owed + tokens * TOKENS_PER_CREDIT <= self.most * TOKENS_PER_CREDIT
    }

    fn spend(&mut self, tokens: usize) {
        self.owed += tokens * TOKENS_PER_CREDIT;
    }

    pub fn earn(&mut self, tokens_in_order: usize) {
        self.owed = self.owed.saturating_sub(tokens_in_order);
    }

    pub fn refill(&mut self) {
        self.owed = 0;
    }
}

/// The tokens that a waiting sequence would compute, if they are at most `most` and it can start at once.
fn short_length(
    sequence: &Sequence,
    most: usize,
    leaders: &Leaders,
    groups: &CacheGroups,
    pool: &Pool,
) -> Option<usize> {
    let is_cached = |place| pool.find(&sequence.key(place)).is_some();
    let limit = sequence.resume_limit();
    // One page tells most long prompts, without a lookup of them all.
    let least_cached = sequence.known().saturating_sub(most).div_ceil(PAGE_TOKENS);
    if least_cached > limit || least_cached > 0 && !is_cached(Place { group: 0, index: least_cached - 1 }) {
        return None;
    }
    if sequence.is_held() || sequence.is_remote || leaders.of(sequence).is_some() {
        return None;
    }
    let length = sequence.known() - groups.longest_hit(limit, is_cached).resume * PAGE_TOKENS;
    (length <= most).then_some(length)
}

impl Scheduler {
    /// Adds the spans of prompts that go before `first`, which is first in line. Returns whether the step ends with them.
    ///
    /// A prompt waits until the credit covers the rest of it or of the step, so it is not cut into small chunks.
    pub(super) fn overtake(
        &mut self,
        first: SequenceId,
        line: &mut Line,
        plan: &mut Plan,
        budget: &mut Budget,
    ) -> bool {
        let mut has_ended_prompt = false;
        for (length, id) in self.short_prompts(first, line) {
            if budget.is_spent() || !self.credit.covers(length.min(budget.tokens)) {
                break;
            }
            if line.begun.remove(&id) || self.admit_short(id, length, line) {
                let tokens = self.add_span(id, plan, budget);
                self.credit.spend(tokens);
                has_ended_prompt |= tokens == length;
            }
        }
        let is_long = self.running[&first].prefill_len() > LONG_PROMPT_STEPS * self.batching.step_tokens;
        has_ended_prompt && is_long && self.pay_for_short_step(budget)
    }

    /// The prompts of its priority that may overtake `first`, shortest first, with the tokens that each has left.
    fn short_prompts(&mut self, first: SequenceId, line: &Line) -> BTreeSet<(usize, SequenceId)> {
        let mut most = self.running[&first].prefill_len() / LENGTH_RATIO;
        let is_peer = |id: &SequenceId| id.priority == first.priority;
        let begun = line.begun.iter().filter(|id| is_peer(id)).map(|id| (self.running[id].pending(), *id));
        let mut found: BTreeSet<_> = begun.filter(|&(length, _)| length <= most).collect();
        if self.waiting.is_empty() || !line.may_admit || !self.has_row() {
            return found;
        }
        let leaders = Leaders::new(&self.running, &self.unwritten_snapshots, &self.pool);
        for (&id, sequence) in self.waiting.range_mut(first..).take(LOOKAHEAD).take_while(|(id, _)| is_peer(id)) {
            if !self.adapters.admit(id, sequence) {
                continue;
            }
            sequence.take_cached_scores(&mut self.scores);
            let Some(length) = short_length(sequence, most, &leaders, &self.groups, &self.pool) else { continue };
            found.insert((length, id));
            if found.len() > MOST_OVERTAKERS
                && let Some((longest, _)) = found.pop_last()
            {
                most = longest - 1;
            }
        }
        found
    }

    /// Admits a waiting sequence if it still has only `length` tokens to compute. Returns whether it can have a span.
    fn admit_short(&mut self, id: SequenceId, length: usize, line: &mut Line) -> bool {
        // The spans added since it was found may have evicted its pages, or given it a leader.
        let leaders = Leaders::new(&self.running, &self.unwritten_snapshots, &self.pool);
        let is_short = |sequence| short_length(sequence, length, &leaders, &self.groups, &self.pool).is_some();
        line.may_admit
            && self.waiting.get(&id).is_some_and(is_short)
            && self.admit(id)
            && !self.running[&id].is_parked()
    }

    /// A step that is not full reads the weights for fewer tokens. Pays the tokens that this wastes, if the credit has them.
    fn pay_for_short_step(&mut self, budget: &Budget) -> bool {
        let Some(cost) = self.cost else { return false };
        let full = self.batching.step_tokens;
        let planned = full - budget.tokens;
        let wasted = ((full as f32 * cost.of(planned) / cost.of(full)).ceil() as usize).saturating_sub(planned);
        let is_covered = self.credit.covers(wasted);
        if is_covered {
            self.credit.spend(wasted);
        }
        is_covered
    }
}
