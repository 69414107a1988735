//! Random traffic on tiny pools, with two steps in flight. Each run is decided by its seed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use tokmill_program::CacheKind::{Full, Window};
use tokmill_program::{PAGE_TOKENS, Program, TokenId};
use tokmill_runtime::drafts::{Drafter, Lookup};
use tokmill_runtime::sampler::noise_key;
use tokmill_runtime::sparse::{Budget, Sparse};
use tokmill_runtime::{Batching, Embedding, Pick, Span, StepOutput};

use super::adapters::{DeviceSlots, adapter};
use super::bugs::Bug;
use super::device::{Device, Shape, VOCAB, head, solo};
use super::transfers::Transfers;
use super::{job, scored_picks, start};
use crate::{CacheChange, CacheGroups, End, Event, Job, Plan, Prompt, Scheduler, SequenceId};

const REQUESTS: u64 = 24;
/// Far more than any healthy run takes.
const MAX_TURNS: usize = 20_000;

/// A third of the runs each have one full group, windows, and a recurrent state.
fn shape(bug: Option<Bug>, below: impl Fn(usize, usize) -> usize) -> Shape {
    let [window, other] = [20, 21].map(|draw| Window([1, 5, 16, 17, 18, 32, 40][below(draw, 7)]));
    match (bug, below(22, 18)) {
        (Some(Bug::EarlyGiveBack | Bug::IncompleteWindow | Bug::MixedGroups), _) => {
            Shape::attending(&[Full, Window(18), Window(18)])
        }
        (Some(Bug::SharedState | Bug::StaleState | Bug::MisplacedSnapshot | Bug::UnwrittenSnapshot), _) | (_, 12..) => {
            Shape::recurrent()
        }
        (_, 0 | 1) => Shape::attending(&[Full, window]),
        (_, 2) => Shape::attending(&[Full, window, other]),
        (_, 3) => Shape::attending(&[Full, Full, window, window]),
        (_, 4) => Shape::attending(&[window]),
        (_, 5) => Shape::attending(&[window, other]),
        _ => Shape::attending(&[Full]),
    }
}

/// Runs of up to `most` tokens, which end before the last. The tokens decide them, so prompts that start alike share some.
fn embeddings_of(prompt: &[TokenId], most: usize) -> Vec<Embedding> {
    let mut embeddings = Vec::new();
    let mut start = 0;
    while start < prompt.len() {
        let end = start + 1 + noise_key(prompt[start].into(), start) as usize % most;
        if !prompt[start].is_multiple_of(3) && end < prompt.len() {
            embeddings.push(Embedding::new(start..end, Arc::default(), [0; 32]));
        }
        start = end;
    }
    embeddings
}

pub struct Client {
    pub job: Arc<Job>,
    picks: Vec<Pick>,
    end: Option<End>,
    pub cancelled: bool,
    /// One of its own spans stored NaN.
    faulty: bool,
    /// Its latest span has drafts.
    drafting: bool,
    /// While it is paced: how many tokens it may still draw.
    allowed: Option<usize>,
    is_suspended: bool,
}

pub struct Simulation {
    seed: u64,
    draws: usize,
    pub bug: Option<Bug>,
    pages: usize,
    pub shape: Shape,
    pub groups: CacheGroups,
    pub scheduler: Scheduler,
    pub device: Device,
    pub transfers: Transfers,
    /// How many adapters its requests choose among.
    adapters: usize,
    adapter_slots: DeviceSlots,
    /// The hashes that a router would think are cached.
    routed: BTreeSet<u64>,
    in_flight: VecDeque<StepOutput>,
    pub clients: BTreeMap<SequenceId, Client>,
    /// Whole sequences of earlier requests, for later prompts to start with.
    history: Vec<Vec<TokenId>>,
    /// How often each thing happened, with each kind of model.
    seen: BTreeMap<(&'static str, &'static str), usize>,
}

impl Simulation {
    pub fn new(seed: u64, bug: Option<Bug>) -> Self {
        let below = |draw, bound| noise_key(!seed, draw) as usize % bound;
        let rows = 1 + below(0, 6);
        let (picks, step_tokens) = (rows + below(4, 2) * below(5, 24), rows + below(1, [3, 20, 150][below(2, 3)]));
        let mut shape = shape(bug, below);
        if bug.is_none() && !shape.is_recurrent && below(23, 3) == 0 {
            shape.whole_embeddings = 2 + below(24, 50);
        }
        let [picks, step_tokens] = [picks, step_tokens].map(|it| it.max(rows - 1 + shape.whole_embeddings));
        let kinds = &shape.groups;
        // A state takes as much as the KV of a short sequence.
        let scale = kinds.len() + usize::from(shape.is_recurrent);
        let pages = 3 * scale + below(3, 8 + 6 * scale);
        let learned = [Drafter::Model(Program::default()), head::drafter(false), head::drafter(true)];
        let drafters = [Drafter::Lookup(Lookup::new(1, 2)), learned[below(28, 3)].clone()];
        let drafter = drafters.get(below(6, 4).min(below(7, 4))).map(|drafter| (drafter.clone(), 1 + below(8, 20)));
        let drafter = drafter.filter(|(drafter, _)| kinds[0] == Full || matches!(drafter, Drafter::Lookup(_)));
        let (mut scheduler, mut device) = start(Batching::new(rows, picks, step_tokens), &shape, pages, drafter);
        if bug == Some(Bug::EarlyGiveBack) {
            scheduler = scheduler.with_groups(&[Full, Window(17), Window(17)]);
        }
        device.models.gullible = bug == Some(Bug::UncheckedDraft);
        let slots = below(9, 2) * (2 + below(10, 30 * scale));
        if slots > 0 {
            scheduler.add_slots(slots, below(11, 4) > 0);
        }
        // The scores of a page take about 1,600 bytes.
        scheduler = scheduler.with_score_cache([5000, 20_000, 1 << 20][below(12, 3)]);
        scheduler.watch_cache();
        let has_adapters = bug.map_or(below(25, 3) == 0, |bug| bug == Bug::WrongAdapter);
        scheduler = scheduler.with_adapter_slots(usize::from(has_adapters) * (1 + below(26, 3)));
        Self {
            adapters: usize::from(has_adapters) * (1 + below(27, 8)),
            adapter_slots: DeviceSlots::default(),
            transfers: Transfers::new(slots),
            routed: BTreeSet::new(),
            seed,
            draws: 0,
            bug,
            pages,
            groups: CacheGroups::new(kinds, step_tokens)
                .with_state(shape.state())
                .with_whole_embeddings(shape.whole_embeddings),
            shape,
            scheduler,
            device,
            in_flight: VecDeque::new(),
            clients: BTreeMap::new(),
            history: vec![Vec::new()],
            seen: BTreeMap::new(),
        }
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.draws += 1;
        noise_key(self.seed, self.draws) as usize % bound
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub fn see(&mut self, what: &'static str) {
        let kind = match () {
            () if self.groups.is_plain() => "plain",
            () if self.groups.is_recurrent() => "recurrent",
            () => "sliding",
        };
        *self.seen.entry((what, kind)).or_default() += 1;
    }

    pub fn has_faults(&self) -> bool {
        self.seed.is_multiple_of(3)
    }

    fn submit(&mut self, request: u64) {
        let earlier = self.history.len() - 1 - self.below(self.history.len().min(4));
        let mut prompt = self.history[earlier].clone();
        if prompt.len() > 2 * PAGE_TOKENS && self.one_in(4) {
            // Known pages in new places.
            let cut = self.below(prompt.len() / PAGE_TOKENS) * PAGE_TOKENS;
            prompt.drain(cut..cut + PAGE_TOKENS);
        }
        prompt.truncate(self.below(80));
        let fresh = self.below(24) + usize::from(prompt.is_empty());
        prompt.extend((0..fresh).map(|_| self.below(VOCAB as usize) as TokenId));
        let max_tokens = if self.one_in(8) { self.below(2) } else { self.below(50) };
        let mut job = job(&prompt, max_tokens, self.one_in(5).into());
        if self.shape.whole_embeddings > 0 {
            let salt = [job.sampling.top_k as u8];
            let embeddings = embeddings_of(&prompt, self.shape.whole_embeddings);
            job.prompt = Prompt::with_embeddings(prompt[..].into(), &salt[..job.sampling.top_k], embeddings);
        }
        if self.bug == Some(Bug::IgnoredSalt) {
            job.prompt = Prompt::new(prompt[..].into(), &[]);
        }
        if self.adapters > 0 && !self.one_in(4) {
            job.adapter = Some(adapter(self.below(self.adapters) as u8));
        }
        job.sampling.seed = self.below(2) as u64;
        job.sampling.logprobs = Some(self.below(2));
        if self.one_in(2) {
            let (policy, first, budget) = (self.below(2), 1 + self.below(2), Budget::Formula { top_k: 0, ratio: 0.0 });
            job.sampling.sparse = Some(Sparse { policy, stateful: policy == 1, first, last: 1, budget, report: false });
        }
        job.stop_tokens = Vec::from_iter(self.one_in(3).then_some(1));
        if self.one_in(6) {
            job.forced = (0..self.below(max_tokens + 1)).map(|_| self.below(VOCAB as usize) as TokenId).collect();
        }
        prompt.extend(solo(&job, 0, &self.shape).iter().map(|pick| pick.token));
        self.history.push(prompt);
        let scores_all = !self.transfers.has_slots() && self.seed.is_multiple_of(5);
        job.score_prompt = self.one_in(5) || scores_all;
        [job.lends, job.is_remote] = [4, 3].map(|odds| self.transfers.has_slots() && self.one_in(odds));

        let (job, priority) = (Arc::new(job), if self.seed % 2 == 1 { self.below(3) as i64 } else { 0 });
        for choice in 0..if self.one_in(4) { 3 } else { 1 } {
            let id = SequenceId { priority, request, choice };
            if self.bug != Some(Bug::LostRequest) || request != 7 {
                let mut told = Job::clone(&job);
                if let Some(sparse) = &mut told.sampling.sparse {
                    sparse.stateful &= self.bug != Some(Bug::ForgottenState);
                }
                self.scheduler.submit(id, told.into());
            }
            self.clients.insert(
                id,
                Client {
                    job: job.clone(),
                    picks: vec![],
                    end: None,
                    cancelled: false,
                    faulty: false,
                    drafting: false,
                    allowed: None,
                    is_suspended: false,
                },
            );
        }
        self.read_events();
    }

    fn open(&self) -> impl Iterator<Item = SequenceId> {
        self.clients.iter().filter(|(_, client)| client.end.is_none() && !client.cancelled).map(|(&id, _)| id)
    }

    fn maybe_cancel(&mut self) {
        let open: Vec<_> = self.open().collect();
        if !open.is_empty() && self.one_in(if self.transfers.is_quiet() { 150 } else { 40 }) {
            let id = open[self.below(open.len().min(8))];
            self.clients.get_mut(&id).unwrap().cancelled = true;
            if self.bug != Some(Bug::LostCancel) {
                self.scheduler.cancel(id);
            }
            self.see(if self.clients[&id].drafting { "cancelled draft" } else { "cancel" });
        }
    }

    /// Some masks are late, and their sequences then get leave to draw at random times.
    fn maybe_pace(&mut self, newest_step: &[SequenceId]) {
        let open: Vec<_> = self.open().collect();
        for id in open {
            let before = self.clients[&id].allowed;
            let allowed = match before {
                None if newest_step.contains(&id) && self.one_in(80) => {
                    self.scheduler.withdraw(id);
                    self.see("late mask");
                    Some(0)
                }
                Some(0) if self.one_in(12) => {
                    self.scheduler.allow_all_draws(id);
                    None
                }
                Some(0) if self.one_in(2) => {
                    self.scheduler.allow_one_draw(id);
                    Some(1)
                }
                unchanged => unchanged,
            };
            self.clients.get_mut(&id).unwrap().allowed = allowed;
        }
    }

    fn maybe_suspend(&mut self) {
        let open: Vec<_> = self.open().collect();
        for id in open {
            let was_suspended = self.clients[&id].is_suspended;
            if !self.one_in(if was_suspended { 4 } else { 400 }) {
                continue;
            }
            self.clients.get_mut(&id).unwrap().is_suspended = !was_suspended;
            if was_suspended {
                self.scheduler.resume(id);
            } else {
                self.scheduler.suspend(id);
                self.see("suspension");
            }
        }
    }

    fn launch(&mut self, mut plan: Plan) {
        for sparse in plan.step.admissions.iter_mut().filter_map(|new| new.sampling.sparse.as_mut()) {
            sparse.stateful = sparse.policy == 1;
        }
        match (self.bug, &mut plan.step.admissions[..]) {
            (Some(Bug::SharedState), [first, second, ..]) => second.state = first.state.clone(),
            (Some(Bug::StaleState), [first, ..]) => first.restore = first.state[..first.restore.len()].to_vec(),
            _ => {}
        }
        let admitted: Vec<_> = plan.step.admissions.iter().map(|new| new.row).collect();
        let is_hit = |span: &Span| admitted.contains(&span.row) && span.start >= 2 * PAGE_TOKENS;
        for (id, span) in plan.owners.iter().zip(&mut plan.step.spans) {
            self.clients.get_mut(id).unwrap().drafting = span.drafts() > 0;
            let embeddings = &self.clients[id].job.prompt.embeddings;
            if embeddings.iter().any(|it| it.positions.start < span.start && span.start < it.positions.end) {
                self.see("hit inside an embedding");
            }
            if span.draft.is_some_and(|draft| draft.by_head) {
                self.see("draft of a head");
            }
            match self.bug {
                Some(Bug::SwappedPages) => span.new_pages.reverse(),
                Some(Bug::SkippedToken) if span.start > 0 && span.len > span.picks.max(1) => {
                    (span.start, span.len) = (span.start + 1, span.len - 1);
                }
                Some(Bug::SkippedCatchUp) => span.draft.iter_mut().for_each(|it| (it.behind, it.catch_up) = (0, 0)),
                Some(Bug::IncompleteWindow) if is_hit(span) => {
                    let oldest = 3 * (span.start / PAGE_TOKENS - 2) + 1;
                    span.new_pages[oldest] = span.new_pages[oldest + 3];
                }
                Some(Bug::MisplacedSnapshot) => {
                    let movable = span.snapshots.iter_mut().filter(|it| it.position > span.start + PAGE_TOKENS);
                    movable.for_each(|snapshot| snapshot.position -= PAGE_TOKENS);
                }
                Some(Bug::UnwrittenSnapshot) => span.snapshots.clear(),
                Some(Bug::MixedGroups) if is_hit(span) => {
                    let newest = 3 * (span.start / PAGE_TOKENS - 1) + 1;
                    span.new_pages.swap(newest, newest + 1);
                }
                _ => {}
            }
        }
        let chunks = plan.owners.iter().zip(&plan.step.spans).filter(|(_, span)| span.len > 1 + span.drafts());
        if !chunks.map(|(id, _)| id).is_sorted() {
            self.see("overtaking");
        }
        let span = self.below(plan.owners.len());
        let odds = if plan.step.spans[span].len > 1 { 20 } else { 300 };
        let faulty = (self.has_faults() && self.one_in(odds)).then(|| {
            self.clients.get_mut(&plan.owners[span]).unwrap().faulty = true;
            plan.step.spans[span].row
        });
        self.in_flight.push_back(self.device.run(plan.step, faulty));
    }

    /// Loads take a while. Each row of a step must find its adapter in its slot.
    fn load_adapters(&mut self, plan: Option<&mut Plan>) -> Result<(), String> {
        self.adapter_slots.start_loads(&mut self.scheduler);
        let Some(plan) = plan else { return Ok(()) };
        if self.bug == Some(Bug::WrongAdapter) {
            plan.step.admissions.iter_mut().filter_map(|new| new.adapter.as_mut()).for_each(|slot| slot.0 = 0);
        }
        let wanted = |id: &SequenceId| Some(self.clients[id].job.adapter.as_ref()?.weights.digest);
        self.adapter_slots.serve(plan, wanted).then_some(()).ok_or("adapter: a row's slot holds another".into())
    }

    fn read_events(&mut self) {
        for (id, event) in self.scheduler.events() {
            let client = self.clients.get_mut(&id).unwrap();
            assert_eq!(client.end, None, "seed {}: {id:?} has an event after its end", self.seed);
            match &event {
                Event::Scored(scores) => client.picks.extend(scored_picks(&client.job, scores)),
                Event::Drawn(pick, end) => {
                    client.picks.push(pick.clone());
                    client.end = *end;
                    assert_ne!(client.allowed, Some(0), "seed {}: {id:?} drew while it was held", self.seed);
                    client.allowed = client.allowed.map(|tokens| tokens - 1);
                    if client.job.lends && id.choice == 0 && !self.transfers.leases.contains(&id) {
                        self.transfers.leases.push(id);
                    }
                }
                Event::Ended(end) => client.end = Some(*end),
                Event::Scheduled { .. } | Event::Preempted | Event::Verified { .. } => {}
            }
            let is_scored = client.job.score_prompt && id.choice == 0;
            self.see(match event {
                Event::Scheduled { cached_tokens: 1.. } if is_scored => "cached scores",
                Event::Scheduled { cached_tokens: 1.. } => "cache hit",
                Event::Preempted if self.clients[&id].drafting => "preempted draft",
                Event::Preempted => "preemption",
                Event::Verified { accepted: 0, .. } => "rejected draft",
                Event::Verified { drafted, accepted } if accepted < drafted => "partly accepted draft",
                Event::Verified { .. } => "accepted draft",
                Event::Scored(_) => "scored prompt",
                Event::Drawn(_, Some(End::Stopped)) => "stop",
                Event::Ended(End::Ignored) => "ignored",
                Event::Ended(End::Corrupted) => "corrupted",
                _ => "other",
            });
        }
    }

    /// As a router follows them.
    fn read_cache_changes(&mut self) -> Result<(), String> {
        for change in self.scheduler.cache_changes() {
            let is_news = match change {
                CacheChange::Stored { hash, .. } => self.routed.insert(hash),
                CacheChange::Removed(hash) => self.routed.remove(&hash),
                CacheChange::Cleared => {
                    self.routed.clear();
                    true
                }
            };
            if !is_news || self.routed.len() > self.pages {
                return Err(format!("events: {change:?} does not fit those before it"));
            }
        }
        Ok(())
    }

    fn maybe_lose_pages(&mut self) {
        if self.one_in(300) {
            self.scheduler.clear_cache();
        }
        let is_copying = self.scheduler.is_moving() || self.scheduler.is_loading_adapter();
        if self.in_flight.is_empty() && !is_copying && self.one_in(40) {
            self.device.sleep();
            self.adapter_slots.sleep();
            self.scheduler.start_over();
            self.see("sleep");
        }
    }

    pub fn run(&mut self) -> Result<(), String> {
        let (mut submitted, pace) = (0, 1 + self.below(30));
        for _ in 0..MAX_TURNS {
            while submitted < REQUESTS && self.below(pace + 1) == 0 {
                self.submit(submitted);
                submitted += 1;
            }
            self.maybe_cancel();
            self.maybe_lose_pages();
            self.transfer()?;
            while self.scheduler.is_loading_adapter() && self.one_in(3) {
                self.adapter_slots.end_a_load(&mut self.scheduler);
                self.see("adapter load");
            }
            let mut plan = self.scheduler.plan();
            self.start_moves();
            self.load_adapters(plan.as_mut())?;
            self.transfers.take_tasks(&mut self.scheduler);
            self.read_events();
            self.read_cache_changes()?;
            let is_held = self.open().any(|id| self.clients[&id].allowed == Some(0) || self.clients[&id].is_suspended);
            let is_waiting = is_held
                || !self.transfers.is_quiet()
                || self.scheduler.has_arrivals()
                || self.scheduler.is_loading_adapter();
            if plan.is_none() && self.in_flight.is_empty() && !is_waiting && self.open().next().is_some() {
                return Err("stall: work is open and nothing runs".into());
            }
            let keep = usize::from(plan.is_some() && !self.one_in(10));
            let owners = plan.as_ref().map_or(Vec::new(), |plan| plan.owners.clone());
            plan.into_iter().for_each(|plan| self.launch(plan));
            while self.in_flight.len() > keep {
                self.maybe_cancel();
                let output = self.in_flight.pop_front().unwrap();
                self.scheduler.complete(output.picks, output.verdicts);
                self.read_events();
            }
            self.maybe_pace(&owners);
            self.maybe_suspend();
            if self.device.models.draft_misled {
                return Err("draft: the draft model or the head read KV that is not its row's".into());
            }
            if self.open().next().is_none() && self.transfers.is_quiet() && self.in_flight.is_empty() {
                if self.scheduler.usage() > 0.0
                    || self.scheduler.holds_slots()
                    || self.scheduler.running() + self.scheduler.waiting() > 0
                {
                    return Err("leak: pages or rows are held with nothing open".into());
                }
                if submitted == REQUESTS {
                    return self.clients.iter().try_for_each(|(&id, client)| self.judge(id, client));
                }
            }
        }
        Err("stall: steps run and the work does not end".into())
    }

    fn judge(&self, id: SequenceId, client: &Client) -> Result<(), String> {
        let solo = solo(&client.job, id.choice, &self.shape);
        let drew = client.job.max_tokens > 0;
        let stopped = drew && solo.last().is_some_and(|last| client.job.stop_tokens.contains(&last.token));
        let right = match client.end {
            None => solo.starts_with(&client.picks),
            Some(End::Corrupted) => client.faulty && solo.starts_with(&client.picks),
            Some(End::Ignored) => self.groups.pages_for(client.job.max_len() - 1) > self.pages,
            Some(end) => solo == client.picks && stopped == (end == End::Stopped),
        };
        right.then_some(()).ok_or_else(|| format!("output: {id:?} ended as {:?}, unlike its solo run", client.end))
    }
}

#[test]
fn every_request_equals_its_solo_run_with_no_leak_and_no_stall() {
    let seeds = std::env::var("TOKMILL_SEEDS").map_or(600, |count| count.parse().expect("TOKMILL_SEEDS is a number"));
    let mut seen = BTreeMap::new();
    for seed in 0..seeds {
        let mut simulation = Simulation::new(seed, None);
        assert_eq!(simulation.run(), Ok(()), "seed {seed}");
        simulation.seen.into_iter().for_each(|(what, count)| *seen.entry(what).or_insert(0) += count);
    }
    let plain = [
        "cancel",
        "cache hit",
        "preemption",
        "scored prompt",
        "cached scores",
        "overtaking",
        "stop",
        "ignored",
        "corrupted",
        "late mask",
        "suspension",
        "adapter load",
        "draft of a head",
    ];
    let drafts = ["accepted draft", "partly accepted draft", "rejected draft", "cancelled draft", "preempted draft"];
    let moves =
        ["sleep", "save", "load", "lent page", "transfer", "late transfer", "lost transfer", "doubled transfer"];
    for kind in ["plain", "sliding"] {
        assert!(seen.get(&("hit inside an embedding", kind)) > Some(&20), "{seen:?}");
    }
    for what in plain.into_iter().chain(drafts).chain(moves) {
        for kind in ["plain", "sliding", "recurrent"] {
            assert!(seen.get(&(what, kind)) > Some(&20), "the runs hardly reach `{what}`: {seen:?}");
        }
    }
}
