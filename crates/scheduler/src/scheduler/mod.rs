//! The scheduler's state, and how sequences move between its queues.
//!
//! The other files add its rules. `plan` fills a step, with the prompts that `line`, `overtaking` and `leaders` choose,
//! the room that `admission` finds, and `snapshots`. `complete` takes a step's results, and `transfers` moves pages
//! beside the steps. `adapters` decides which adapters the device holds.

mod adapters;
mod admission;
mod complete;
mod events;
mod leaders;
mod line;
mod overtaking;
mod plan;
mod snapshots;
mod transfers;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use tokmill_program::CacheKind;
use tokmill_runtime::{Batching, Cost, Draft, PageId, Row, StatePages};

use crate::cache::{CacheChange, CacheGroups, HostTier, Pool, ScoreCache};
use crate::sequence::{Job, Running, Sequence, SequenceId};
use crate::speculation::{CommonRate, Speculation};
pub use adapters::AdapterNames;
use adapters::AdapterSlots;
pub use events::{End, Event};
use overtaking::Credit;
pub use plan::Plan;
use snapshots::UnwrittenSnapshot;

struct SpanInFlight {
    /// `None` once its picks are to be dropped.
    owner: Option<SequenceId>,
    picks: usize,
    /// Present if it has a verdict.
    drafts: Option<Draft>,
}

/// A waiting sequence that did not fit. It is not looked up again until pages are released.
#[derive(Clone, Copy)]
struct Blocked {
    id: SequenceId,
    free_pages: usize,
}

pub struct Scheduler {
    batching: Batching,
    groups: CacheGroups,
    speculation: Option<Speculation>,
    common_rate: CommonRate,
    cost: Option<Cost>,
    credit: Credit,
    pool: Pool,
    host_tier: HostTier,
    scores: ScoreCache,
    adapters: AdapterSlots,
    free_rows: Vec<Row>,
    /// New and preempted sequences.
    waiting: BTreeMap<SequenceId, Sequence>,
    running: BTreeMap<SequenceId, Running>,
    /// Sequences that hold nothing, and are not admitted until they are resumed.
    suspended: BTreeMap<SequenceId, Sequence>,
    blocked: Option<Blocked>,
    /// A parked sequence has gone back to waiting since the latest plan.
    has_unparked: bool,
    /// The snapshots that the latest step writes.
    unwritten_snapshots: Vec<UnwrittenSnapshot>,
    /// The pieces of those, and of the snapshots that it reads.
    held_for_step: Vec<PageId>,
    in_flight: VecDeque<Vec<SpanInFlight>>,
    events: Vec<(SequenceId, Event)>,
}

impl Scheduler {
    /// It has one cache group, a full one.
    pub fn new(batching: Batching, pages: usize, speculation: Option<Speculation>) -> Self {
        let Batching { rows, picks, step_tokens, .. } = batching;
        assert!((1..=picks.min(step_tokens)).contains(&rows), "every row needs a token and a pick in every step");
        Self {
            batching,
            groups: CacheGroups::new(&[CacheKind::Full], step_tokens),
            speculation,
            common_rate: CommonRate::default(),
            cost: None,
            credit: Credit::new(step_tokens),
            pool: Pool::new(pages),
            host_tier: HostTier::new(0),
            scores: ScoreCache::new(0),
            adapters: AdapterSlots::default(),
            free_rows: (0..rows as u32).rev().map(Row).collect(),
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            suspended: BTreeMap::new(),
            blocked: None,
            has_unparked: false,
            unwritten_snapshots: Vec::new(),
            held_for_step: Vec::new(),
            in_flight: VecDeque::new(),
            events: Vec::new(),
        }
    }

    /// Gives each row a page table for each of these groups, as the runner does.
    pub fn with_groups(self, kinds: &[CacheKind]) -> Self {
        let has_draft_model = self.speculation.is_some_and(|speculation| speculation.model.is_some());
        assert!(kinds[0] == CacheKind::Full || !has_draft_model, "a draft model needs a full group first");
        Self { groups: CacheGroups::new(kinds, self.batching.step_tokens).with_state(self.groups.state()), ..self }
    }

    /// Gives each row pages for a recurrent state, as the platform asks.
    pub fn with_state(self, state: StatePages) -> Self {
        Self { groups: self.groups.with_state(state), ..self }
    }

    /// Ends no span inside an embedding, of which the longest has `tokens`. It comes after [`Self::with_groups`].
    pub fn with_whole_embeddings(self, tokens: usize) -> Self {
        let Batching { rows, picks, step_tokens, .. } = self.batching;
        assert!(rows - 1 + tokens <= picks.min(step_tokens), "an embedding must fit beside the other rows' decodes");
        Self { groups: self.groups.with_whole_embeddings(tokens), ..self }
    }

    /// Tells it what steps cost, so that it can end one early for the sake of a short prompt.
    pub fn with_cost(self, cost: Cost) -> Self {
        Self { cost: Some(cost), ..self }
    }

    /// Keeps the scores of recent prompts, in this much host memory.
    pub fn with_score_cache(self, bytes: usize) -> Self {
        Self { scores: ScoreCache::new(bytes), ..self }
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

    /// From now on, [`Self::cache_changes`] tells what enters and leaves the cache.
    pub fn watch_cache(&mut self) {
        self.pool.watch_changes();
    }

    pub fn cache_changes(&mut self) -> Vec<CacheChange> {
        self.pool.take_changes()
    }

    /// Queues one choice of a job. An id is used once.
    pub fn submit(&mut self, id: SequenceId, job: Arc<Job>) {
        let sequence = Sequence::new(job, id.choice);
        self.adapters.note(id, &sequence);
        if sequence.next_pick == sequence.job.max_len() {
            self.events.push((id, Event::Ended(End::LengthCapped)));
        } else if self.groups.pages_for(sequence.max_computed()) > self.pool.size() {
            self.events.push((id, Event::Ended(End::Ignored)));
        } else {
            self.waiting.insert(id, sequence);
        }
    }

    /// Forgets a sequence, in whatever state. Steps run in order, so its row and pages can be reused at once.
    pub fn cancel(&mut self, id: SequenceId) {
        self.requeue(id);
        if let Some(sequence) = self.waiting.remove(&id).or_else(|| self.suspended.remove(&id)) {
            self.adapters.note(id, &sequence);
        }
    }

    /// Sets a sequence aside, in whatever state. Like a preempted one, it gives back its row and pages. Its picks in
    /// flight are drawn again later.
    pub fn suspend(&mut self, id: SequenceId) {
        self.drop_picks_in_flight(id);
        self.requeue(id);
        self.suspended.extend(self.waiting.remove_entry(&id));
    }

    /// Queues a suspended sequence again, at its old place in line.
    pub fn resume(&mut self, id: SequenceId) {
        self.waiting.extend(self.suspended.remove_entry(&id));
    }

    /// Takes a sequence out of the steps in flight, as its mask is late. It gives back its row and pages, and is held
    /// until it is allowed to draw.
    pub fn withdraw(&mut self, id: SequenceId) {
        self.drop_picks_in_flight(id);
        self.requeue(id);
        if let Some(sequence) = self.sequence_mut(id) {
            sequence.draw_limit = Some(0);
        }
    }

    /// Lets a held sequence draw one token, without drafts. Then it is held again, and keeps its row and pages
    /// unless another needs the row.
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

    pub fn clear_cache(&mut self) {
        self.pool.forget_all();
        self.host_tier.forget_all();
        self.scores.forget_all();
    }

    /// Takes it that every row, page and adapter on the device is lost. Sequences keep their replies, and compute their KV
    /// again. One that was scoring its prompt begins that again too. No step, batch of moves or load may be in flight.
    pub fn start_over(&mut self) {
        assert!(self.in_flight.is_empty() && !self.is_moving() && !self.is_loading_adapter(), "the device is busy");
        let leases: Vec<u64> = self.host_tier.leases().collect();
        for request in leases {
            self.host_tier.end_lease(request, &mut self.pool);
        }
        while let Some((&id, _)) = self.running.first_key_value() {
            self.requeue(id);
        }
        for sequence in self.waiting.values_mut().chain(self.suspended.values_mut()) {
            sequence.restart_scoring();
            // A transfer that has begun was agreed on for the weights of that time.
            sequence.is_remote = false;
        }
        self.pool.forget_all();
        self.adapters.forget_all();
        self.blocked = None;
    }

    fn sequence_mut(&mut self, id: SequenceId) -> Option<&mut Sequence> {
        let running = self.running.get_mut(&id).map(|run| &mut run.sequence);
        running.or_else(|| self.waiting.get_mut(&id)).or_else(|| self.suspended.get_mut(&id))
    }

    fn drop_picks_in_flight(&mut self, id: SequenceId) {
        for span in self.in_flight.iter_mut().flatten() {
            span.owner.take_if(|owner| *owner == id);
        }
    }

    /// Takes back a sequence's row and pages, and lets it wait at its own rank. Returns whether it was running.
    fn requeue(&mut self, id: SequenceId) -> bool {
        let Some(run) = self.running.remove(&id) else { return false };
        self.free_rows.push(run.row);
        self.adapters.release(run.adapter);
        self.waiting.insert(id, run.release(&self.groups, &mut self.pool));
        self.blocked = None;
        true
    }

    fn preempt(&mut self, id: SequenceId) {
        if self.requeue(id) {
            self.events.push((id, Event::Preempted));
        }
    }
}
