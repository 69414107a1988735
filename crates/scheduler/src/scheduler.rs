//! The queues, and the rules that fill a step.

mod transfers;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::Verdict;
use tokmill_runtime::{Batching, Pick, Row, Span, Step};

use crate::pool::Pool;
use crate::running::{Budget, Running};
use crate::sequence::Sequence;
use crate::speculation::Wish;
use crate::tier::Tier;
use crate::{Job, SequenceId, Speculation};

/// A step, and whose spans it holds.
#[derive(Debug, Default)]
pub struct Plan {
    pub step: Step,
    /// The owner of each span.
    pub owners: Vec<SequenceId>,
}

impl Plan {
    fn add(
        &mut self,
        id: SequenceId,
        run: &mut Running,
        budget: &mut Budget,
        pool: &mut Pool,
        events: &mut Vec<(SequenceId, Event)>,
    ) {
        let (is_new, span) = (run.is_new(), run.advance(budget, pool));
        if is_new {
            self.step.admissions.push(run.sequence.admission(run.row, id.choice));
            (run.sequence.borrowed, run.sequence.is_remote) = (span.start > 0, false);
            if !std::mem::replace(&mut run.sequence.was_admitted, true) {
                events.push((id, Event::Scheduled { cached_tokens: span.start }));
            }
        }
        self.step.spans.push(span);
        self.owners.push(id);
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// It has its first span, and need not compute this many prompt tokens.
    Scheduled { cached_tokens: usize },
    /// It gave up its row and pages, and waits to compute them again.
    Preempted,
    /// The next prompt token was scored.
    Scored(Pick),
    /// Drafts were checked. The tokens of that step follow.
    Verified { drafted: usize, accepted: usize },
    /// The next token was drawn. With an `End`, it is the last.
    Drawn(Pick, Option<End>),
    /// It ended without drawing a last token.
    Ended(End),
}

/// Why a sequence ended, unless it was cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Stopped,
    LengthCapped,
    /// It could outgrow the whole pool.
    Ignored,
    /// Its logits were not finite.
    Corrupted,
}

/// A span in flight.
struct Flight {
    /// `None` once a NaN or a suspension has set its sequence back.
    owner: Option<SequenceId>,
    picks: usize,
    /// Present if it has a verdict.
    drafts: Option<usize>,
}

pub struct Scheduler {
    batching: Batching,
    speculation: Option<Speculation>,
    pool: Pool,
    tier: Tier,
    free_rows: Vec<Row>,
    /// New and preempted sequences.
    waiting: BTreeMap<SequenceId, Sequence>,
    running: BTreeMap<SequenceId, Running>,
    /// Sequences that hold nothing, and are not admitted until they are resumed.
    suspended: BTreeMap<SequenceId, Sequence>,
    /// A waiting sequence that did not fit. It is not looked up again until pages are released.
    blocked: Option<SequenceId>,
    in_flight: VecDeque<Vec<Flight>>,
    events: Vec<(SequenceId, Event)>,
}

impl Scheduler {
    pub fn new(batching: Batching, pages: usize, speculation: Option<Speculation>) -> Self {
        let Batching { rows, picks, step_tokens, .. } = batching;
        assert!((1..=picks.min(step_tokens)).contains(&rows), "every row needs a token and a pick in every step");
        Self {
            batching,
            speculation,
            pool: Pool::new(pages),
            tier: Tier::new(0),
            free_rows: (0..batching.rows as u32).rev().map(Row).collect(),
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            suspended: BTreeMap::new(),
            blocked: None,
            in_flight: VecDeque::new(),
            events: Vec::new(),
        }
    }

    pub fn running(&self) -> usize {
        self.running.values().filter(|run| !run.is_parked()).count()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len() + self.suspended.len() + self.running.len() - self.running()
    }

    /// The share of the pool that running sequences hold.
    pub fn usage(&self) -> f64 {
        1.0 - self.pool.free() as f64 / self.pool.size() as f64
    }

    /// What has happened since the last call, in order.
    pub fn events(&mut self) -> Vec<(SequenceId, Event)> {
        std::mem::take(&mut self.events)
    }

    /// Queues one choice of a job. An id is used once.
    pub fn submit(&mut self, id: SequenceId, job: Arc<Job>) {
        let sequence = Sequence::new(job, id.choice, self.speculation.map_or(0.0, |it| it.first_rate()));
        if sequence.next_pick == sequence.job.max_len() {
            self.events.push((id, Event::Ended(End::LengthCapped)));
        } else if sequence.may_outgrow(self.pool.size()) {
            self.events.push((id, Event::Ended(End::Ignored)));
        } else {
            self.waiting.insert(id, sequence);
        }
    }

    /// Forgets a sequence, in whatever state. Steps run in order, so its row and pages can be reused at once.
    pub fn cancel(&mut self, id: SequenceId) {
        self.evict(id);
        self.waiting.remove(&id);
        self.suspended.remove(&id);
    }

    /// Sets a sequence aside, in whatever state. Like a preempted one, it gives back its row and pages. Its picks in
    /// flight are drawn again later.
    pub fn suspend(&mut self, id: SequenceId) {
        if let Some(sequence) = self.evict(id).or_else(|| self.waiting.remove(&id)) {
            self.drop_picks_in_flight(id);
            self.suspended.insert(id, sequence);
        }
    }

    /// Queues a suspended sequence again, at its old place in line.
    pub fn resume(&mut self, id: SequenceId) {
        self.waiting.extend(self.suspended.remove_entry(&id));
    }

    fn drop_picks_in_flight(&mut self, id: SequenceId) {
        self.in_flight.iter_mut().flatten().for_each(|flight| _ = flight.owner.take_if(|owner| *owner == id));
    }

    /// Drops what a sequence picks in the steps in flight, as its mask is late. It gives up its row and pages, and is
    /// held until it is allowed to draw.
    pub fn withdraw(&mut self, id: SequenceId) {
        self.drop_picks_in_flight(id);
        if let Some(sequence) = self.evict(id) {
            self.waiting.insert(id, sequence);
        }
        if let Some(sequence) = self.sequence_mut(id) {
            sequence.draw_limit = Some(0);
        }
    }

    /// Lets a held sequence draw one token, without drafts. Then it is held again, and keeps its row and pages.
    pub fn allow_one_draw(&mut self, id: SequenceId) {
        if let Some(sequence) = self.sequence_mut(id) {
            sequence.draw_limit = Some(sequence.next_draw());
        }
    }

    pub fn allow_all_draws(&mut self, id: SequenceId) {
        if let Some(sequence) = self.sequence_mut(id) {
            sequence.draw_limit = None;
        }
    }

    fn sequence_mut(&mut self, id: SequenceId) -> Option<&mut Sequence> {
        let running = self.running.get_mut(&id).map(|run| &mut run.sequence);
        running.or_else(|| self.waiting.get_mut(&id)).or_else(|| self.suspended.get_mut(&id))
    }

    pub fn clear_cache(&mut self) {
        self.pool.forget_all();
        self.tier.forget_all();
    }

    /// Takes it that every row and page on the device is lost. Sequences keep their replies, and compute their KV again. One
    /// that was scoring its prompt begins that again too. No step or batch of moves may be in flight.
    pub fn start_over(&mut self) {
        assert!(self.in_flight.is_empty() && !self.is_moving(), "the device is busy");
        self.tier.leases.keys().copied().collect::<Vec<_>>().into_iter().for_each(|request| self.end_lease(request));
        while let Some((&id, _)) = self.running.first_key_value() {
            let sequence = self.evict(id);
            self.waiting.extend(sequence.map(|sequence| (id, sequence)));
        }
        let scoring = self.waiting.values_mut().chain(self.suspended.values_mut());
        let scoring = scoring.filter(|it| it.next_pick < it.job.prompt.tokens.len());
        scoring.for_each(|sequence| sequence.next_pick = 1);
        // A transfer that has begun was agreed on for the weights of that time.
        self.waiting.values_mut().chain(self.suspended.values_mut()).for_each(|sequence| sequence.is_remote = false);
        self.pool.forget_all();
    }

    /// Plans the next step, if there is anything to compute. The step must be run. One earlier step may be in flight.
    pub fn plan(&mut self) -> Option<Plan> {
        assert!(self.in_flight.len() < 2, "two steps are in flight already");
        let preempted = self.grow();
        let mut plan = Plan::default();
        let Batching { picks, step_tokens, .. } = self.batching;
        let mut budget = Budget { tokens: step_tokens, picks, catch_up: step_tokens };
        // Decodes go first, so that a long prompt never holds up a stream.
        let (decodes, prefills): (Vec<_>, Vec<_>) =
            self.running.iter_mut().filter(|(_, run)| run.pending() > 0).partition(|(_, run)| run.pending() == 1);
        for (&id, run) in decodes.into_iter().chain(prefills) {
            if !budget.is_spent() {
                plan.add(id, run, &mut budget, &mut self.pool, &mut self.events);
            }
        }
        // Budget is left only when every running prompt is wholly planned, so a newcomer finds all their pages.
        // After a preemption there is no room to spare, and the victim's last pick may still be in flight.
        while !preempted && !budget.is_spent() {
            let Some((id, mut run)) = self.admit() else { break };
            if !run.is_parked() {
                plan.add(id, &mut run, &mut budget, &mut self.pool, &mut self.events);
            }
            self.running.insert(id, run);
        }
        if plan.owners.is_empty() {
            return None;
        }
        self.speculate(&mut plan, &mut budget);
        let flight = |(&id, span): (&SequenceId, &Span)| Flight {
            owner: Some(id),
            picks: span.picks,
            drafts: span.draft.map(|draft| draft.tokens),
        };
        self.in_flight.push_back(plan.owners.iter().zip(&plan.step.spans).map(flight).collect());
        Some(plan)
    }

    /// Takes the results of the oldest step in flight.
    pub fn complete(&mut self, picks: Vec<Pick>, verdicts: Vec<Verdict>) {
        let (mut picks, mut verdicts) = (picks.into_iter(), verdicts.into_iter());
        for Flight { mut owner, picks: mut count, drafts } in self.in_flight.pop_front().expect("a step is in flight") {
            if let Some(planned) = drafts {
                let verdict = verdicts.next().expect("the runner returns every verdict");
                count = 1 + verdict.accepted;
                owner.into_iter().for_each(|id| self.settle(id, planned, verdict));
            }
            for _ in 0..count {
                let pick = picks.next().expect("the runner returns every pick");
                let is_sound = !pick.corrupted;
                owner = owner.inspect(|&id| self.accept(id, pick)).filter(|_| is_sound);
            }
        }
    }

    /// Spends what is left of a step's budget on drafts.
    fn speculate(&mut self, plan: &mut Plan, budget: &mut Budget) {
        let Some(speculation) = self.speculation else { return };
        let (mut decodes, mut wishes, model) = (Vec::new(), Vec::new(), speculation.model.is_some());
        for (id, span) in plan.owners.iter().zip(&mut plan.step.spans).filter(|(_, span)| span.len == 1) {
            let Some(run) = self.running.get_mut(id).filter(|run| run.may_draft()) else { continue };
            let repays = !model || speculation.repays(run.behind(&self.pool), run.left());
            wishes.push(Wish { rate: run.sequence.acceptance, most: if repays { run.left() } else { 0 } });
            decodes.push((id, span));
        }
        let (tokens, room) = (self.batching.step_tokens - budget.tokens, budget.tokens.min(budget.picks));
        for ((id, span), wanted) in decodes.into_iter().zip(speculation.lengths(&wishes, tokens, room)) {
            self.running.entry(*id).and_modify(|run| run.draft(span, wanted, model, budget, &mut self.pool));
        }
    }

    fn settle(&mut self, id: SequenceId, planned: usize, verdict: Verdict) {
        let (Some(run), Some(speculation)) = (self.running.get_mut(&id), self.speculation) else { return };
        run.settle(planned, verdict.accepted);
        run.sequence.acceptance = speculation.next_rate(run.sequence.acceptance, verdict);
        if verdict.drafted > 0 {
            self.events.push((id, Event::Verified { drafted: verdict.drafted, accepted: verdict.accepted }));
        }
    }

    /// Gives a page to each decode that has filled its last, preempting from the back. Returns whether it preempted.
    fn grow(&mut self) -> bool {
        let full = self.running.iter().filter(|(_, run)| run.needs_page() && run.pending() > 0);
        let mut preempted = false;
        for id in full.map(|(&id, _)| id).collect::<Vec<_>>() {
            while let Some(run) = self.running.get_mut(&id) {
                if let Some(page) = self.pool.take() {
                    run.pages.push(page);
                    break;
                }
                let last = self.running.last_key_value().map_or(id, |(&last, _)| last);
                self.preempt(last);
                preempted = true;
            }
        }
        preempted
    }

    /// Gives the first waiting sequence a row and pages for all its known tokens, if there is room.
    fn admit(&mut self) -> Option<(SequenceId, Running)> {
        let row = *self.free_rows.last()?;
        let id = self.next_in_line().filter(|&id| Some(id) != self.blocked)?;
        let sequence = &self.waiting[&id];
        let mut pages = sequence.cached(&self.pool);
        let cached = pages.len();
        let wanted = sequence.known().min(sequence.max_computed()).div_ceil(PAGE_TOKENS);
        let taken = wanted - pages.iter().filter(|&&page| self.pool.is_held(page)).count();
        // Leaving everyone their next page keeps a newcomer from being preempted as soon as it is computed.
        let spare = self.pool.free().checked_sub(taken + usize::from(sequence.may_outgrow(wanted)));
        let growing = || self.running.values().filter(|run| run.sequence.may_outgrow(run.pages.len())).count();
        if spare.is_none_or(|spare| spare < self.running.len() && spare < growing()) {
            self.blocked = Some(id);
            return None;
        }
        let (is_parked, sequence) = (self.can_await(sequence, cached), self.waiting.remove(&id)?);
        self.free_rows.pop();
        pages.iter().for_each(|&page| self.pool.share(page));
        pages.resize_with(wanted, || self.pool.take().expect("the pages were counted"));
        Some((id, Running::new(sequence, row, pages, cached, is_parked)))
    }

    /// Takes back a running sequence's row and pages.
    fn evict(&mut self, id: SequenceId) -> Option<Sequence> {
        let run = self.running.remove(&id)?;
        self.free_rows.push(run.row);
        // A page is of no use without those before it, so the last is the first to leave the cache.
        run.pages.into_iter().rev().for_each(|page| self.pool.release(page));
        self.blocked = None;
        Some(run.sequence)
    }

    fn preempt(&mut self, id: SequenceId) {
        if let Some(sequence) = self.evict(id) {
            self.waiting.insert(id, sequence);
            self.events.push((id, Event::Preempted));
        }
    }

    fn accept(&mut self, id: SequenceId, pick: Pick) {
        let running = self.running.get_mut(&id).map(|run| &mut run.sequence);
        // Picks are dropped if they were planned before the sequence ended.
        let Some(sequence) = running.or_else(|| self.waiting.get_mut(&id)) else { return };
        let position = sequence.next_pick;
        if pick.corrupted {
            for key in sequence.keys(0) {
                self.pool.forget(key);
                self.tier.forget(key);
            }
            if !sequence.borrowed {
                return self.end(id, Event::Ended(End::Corrupted));
            }
            // The NaN may have come from a page that another sequence wrote.
            sequence.may_borrow = false;
            self.drop_picks_in_flight(id);
            self.drop_picks_in_flight(id);
            return self.preempt(id);
        }
        sequence.next_pick += 1;
        let capped = (sequence.next_pick == sequence.job.max_len()).then_some(End::LengthCapped);
        if position < sequence.job.prompt.tokens.len() {
            self.events.push((id, Event::Scored(pick)));
            if let Some(end) = capped {
                self.end(id, Event::Ended(end));
            }
            return;
        }
        let end = sequence.job.stop_tokens.binary_search(&pick.token).ok().map(|_| End::Stopped).or(capped);
        if position == sequence.known() && end.is_none() {
            sequence.push(pick.token);
        }
        if sequence.job.lends && id.choice == 0 && position == sequence.job.prompt.tokens.len() {
            self.lease(id);
        }
        if let Some(end) = end {
            return self.end(id, Event::Drawn(pick, Some(end)));
        }
        self.events.push((id, Event::Drawn(pick, None)));
        if let Some(run) = self.running.get_mut(&id) {
            run.publish(&mut self.pool);
        }
    }

    fn end(&mut self, id: SequenceId, event: Event) {
        self.cancel(id);
        self.events.push((id, event));
    }
}
