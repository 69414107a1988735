//! Fills a step: first decodes, then short prompts that overtake, then prompts by rank, then drafts.

use std::collections::BTreeSet;

use tokmill_runtime::{Batching, Span, Step};

use super::events::Event;
use super::line::Line;
use super::{Scheduler, SpanInFlight};
use crate::sequence::{Budget, Running, SequenceId};

/// A step, and whose spans it holds.
#[derive(Debug, Default)]
pub struct Plan {
    pub step: Step,
    /// The owner of each span.
    pub owners: Vec<SequenceId>,
}

impl Plan {
    /// Adds a sequence's span, and with its first one, its admission.
    fn add(&mut self, id: SequenceId, run: &mut Running, span: Span, events: &mut Vec<(SequenceId, Event)>) {
        if std::mem::take(&mut run.is_new) {
            self.step.admissions.push(run.admission(id.choice));
            let sequence = &mut run.sequence;
            sequence.used_cache = span.start > 0;
            sequence.is_remote = false;
            if !std::mem::replace(&mut sequence.was_admitted, true) {
                events.push((id, Event::Scheduled { cached_tokens: span.start }));
            }
        }
        self.step.spans.push(span);
        self.owners.push(id);
    }
}

impl Scheduler {
    /// Plans the next step, if there is anything to compute. The step must be run. One earlier step may be in flight.
    pub fn plan(&mut self) -> Option<Plan> {
        assert!(self.in_flight.len() < 2, "two steps are in flight already");
        self.has_unparked = false;
        self.release_snapshots();
        let has_preempted = self.slide_and_grow();
        self.assign_adapter_slots();
        let Batching { picks, step_tokens, .. } = self.batching;
        let mut budget = Budget { tokens: step_tokens, picks, catch_up: step_tokens };
        let mut plan = Plan::default();
        let begun = self.add_decodes(&mut plan, &mut budget);
        // After a preemption there is no room to spare, and the victim's last pick may still be in flight.
        self.add_prompts(Line::new(begun, !has_preempted), &mut plan, &mut budget);
        if plan.owners.is_empty() {
            return None;
        }
        self.add_drafts(&mut plan, &mut budget);
        self.held_for_step.extend(plan.step.admissions.iter().flat_map(|admission| &admission.restore));
        let spans = plan.owners.iter().zip(&plan.step.spans).map(|(&id, span)| SpanInFlight {
            owner: Some(id),
            picks: span.picks,
            drafts: span.draft,
        });
        self.in_flight.push_back(spans.collect());
        Some(plan)
    }

    /// Takes back the pages that windows have passed, and then sees that each sequence has pages for its next position.
    /// Returns whether it preempted any for that.
    fn slide_and_grow(&mut self) -> bool {
        if self.groups.is_plain() {
            return self.grow();
        }
        for run in self.running.values_mut() {
            run.slide_windows(&self.groups, &mut self.pool);
        }
        let has_preempted = self.grow();
        self.blocked.take_if(|blocked| blocked.free_pages < self.pool.free());
        has_preempted
    }

    /// Preempts from the back, until the pool has the pages.
    fn grow(&mut self) -> bool {
        let growing = self.running.iter().filter(|(_, run)| run.needs_page() && run.pending() > 0);
        let growing: Vec<SequenceId> = growing.map(|(&id, _)| id).collect();
        let mut has_preempted = false;
        for id in growing {
            while self.running.get_mut(&id).is_some_and(|run| !run.grow(&mut self.pool)) {
                let last = self.running.last_key_value().map_or(id, |(&last, _)| last);
                self.preempt(last);
                has_preempted = true;
            }
        }
        has_preempted
    }

    /// Decodes go first, so that a long prompt never holds up a stream. Returns the sequences that have more to compute.
    fn add_decodes(&mut self, plan: &mut Plan, budget: &mut Budget) -> BTreeSet<SequenceId> {
        plan.owners.reserve(self.running.len());
        plan.step.spans.reserve(self.running.len());
        let mut begun = BTreeSet::new();
        for (&id, run) in &mut self.running {
            match run.pending() {
                0 => {}
                1 => {
                    if let Some(span) = run.advance(budget, &self.groups, &mut self.pool) {
                        plan.add(id, run, span, &mut self.events);
                    }
                }
                _ => _ = begun.insert(id),
            }
        }
        if self.groups.is_recurrent() {
            for (&id, span) in plan.owners.iter().zip(&mut plan.step.spans) {
                self.add_snapshots(id, span);
            }
        }
        begun
    }

    /// Serves the line of prompts, after any that overtake the first of it.
    fn add_prompts(&mut self, mut line: Line, plan: &mut Plan, budget: &mut Budget) {
        let mut is_first = true;
        while !budget.is_spent() {
            let Some(id) = self.next_in_line(&mut line) else {
                // No prompt is left that overtaking could have delayed.
                return self.credit.refill();
            };
            if std::mem::take(&mut is_first) && self.overtake(id, &mut line, plan, budget) || budget.is_spent() {
                return;
            }
            let tokens = self.add_span(id, plan, budget);
            self.credit.earn(tokens);
        }
    }

    /// Gives a running sequence as much of the budget as it can use. Returns the tokens that it took.
    pub(super) fn add_span(&mut self, id: SequenceId, plan: &mut Plan, budget: &mut Budget) -> usize {
        let run = self.running.get_mut(&id).expect("a span's owner runs");
        let Some(span) = run.advance(budget, &self.groups, &mut self.pool) else { return 0 };
        let tokens = span.len;
        plan.add(id, run, span, &mut self.events);
        if self.groups.is_recurrent() {
            self.add_snapshots(id, plan.step.spans.last_mut().expect("it was just added"));
        }
        tokens
    }

    /// Spends what is left of a step's budget on drafts.
    fn add_drafts(&mut self, plan: &mut Plan, budget: &mut Budget) {
        let Some(speculation) = self.speculation else { return };
        self.common_rate.forget();
        let planned_tokens = self.batching.step_tokens - budget.tokens;
        let load = [plan.step.spans.iter().filter(|span| span.len == 1).count(), planned_tokens];
        let mut decodes = Vec::new();
        let mut candidates = Vec::new();
        for (id, span) in plan.owners.iter().zip(&mut plan.step.spans).filter(|(_, span)| span.len == 1) {
            let Some(run) = self.running.get_mut(id).filter(|run| run.may_draft()) else { continue };
            let is_ready = speculation.learned_source().is_some_and(|source| {
                run.may_use(source)
                    && speculation.is_promising(run.sequence.acceptance, self.common_rate, load)
                    && speculation.repays(run.draft_lag(source, &self.pool), run.remaining())
            });
            candidates.push(speculation.candidate(run.sequence.acceptance, run.remaining(), is_ready, load));
            decodes.push((id, span));
        }
        let lengths = speculation.lengths(&candidates, planned_tokens, budget.tokens.min(budget.picks));
        for (((id, span), candidate), wanted) in decodes.into_iter().zip(candidates).zip(lengths) {
            let run = self.running.get_mut(id).expect("a span's owner runs");
            run.draft(span, wanted, candidate.source, budget, &mut self.pool);
        }
    }
}
