//! The step loop's record of open requests. It turns the scheduler's events into messages for readers, and figures.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Instant;

use tokmill_program::TokenId;
use tokmill_runtime::{Mask, Pick};
use tokmill_scheduler::{CacheChange, End, Event, Plan, Scheduler, SequenceId};

use super::command::Submission;
use crate::error::{Error, lock};
use crate::guided::{Guided, Masks};
use crate::state::{Mailbox, Message, Shared, Stats, Token};
use crate::transfer::Transfers;

#[derive(Clone, Copy)]
enum Phase {
    Queued,
    Prefilling { since: Instant },
    Decoding { latest: Instant },
    Finished,
}

struct Entry {
    request: Submission,
    choices: Vec<Phase>,
    /// What its reader was last told.
    weight_version: Option<Arc<str>>,
}

/// It gets numbered batches.
type CacheWatcher = tokio::sync::mpsc::Sender<(u64, Vec<CacheChange>)>;

pub(crate) struct RequestTracker {
    pub scheduler: Scheduler,
    pub weight_version: Arc<str>,
    pub transfers: Option<Transfers>,
    /// With the number of its next batch.
    pub cache_watcher: Option<(CacheWatcher, u64)>,
    pub masks: Masks,
    shared: Arc<Shared>,
    entries: BTreeMap<u64, Entry>,
    /// Sent once the figures are up to date, so that a reader who has finished finds them settled.
    outbox: Vec<(u64, Weak<Mailbox>, Result<Message, Error>)>,
}

impl RequestTracker {
    pub fn new(scheduler: Scheduler, masks: Masks, shared: Arc<Shared>) -> Self {
        let weight_version = lock(&shared.status).weight_version.clone();
        Self {
            scheduler,
            weight_version,
            transfers: None,
            cache_watcher: None,
            masks,
            shared,
            entries: BTreeMap::new(),
            outbox: Vec::new(),
        }
    }

    pub fn submit(&mut self, mut request: Submission) {
        // Its cancel may have come first, while its grammar compiled.
        if request.ticket.is_abandoned() {
            return;
        }
        let number = request.ticket.number;
        let mut guides = std::mem::take(&mut request.guides).into_iter();
        for choice in 0..request.n {
            let id = SequenceId { priority: request.priority, request: number, choice };
            self.scheduler.submit(id, request.job.clone());
            if let Some(guide) = guides.next() {
                self.masks.add(id, guide);
            }
        }
        self.entries.insert(number, Entry { choices: vec![Phase::Queued; request.n], weight_version: None, request });
    }

    /// Ends one choice, and with the last of them the request.
    pub fn finish(&mut self, number: u64, choice: usize) {
        let Some(entry) = self.entries.get_mut(&number) else { return };
        if let Phase::Finished = std::mem::replace(&mut entry.choices[choice], Phase::Finished) {
            return;
        }
        let id = SequenceId { priority: entry.request.priority, request: number, choice };
        self.scheduler.cancel(id);
        self.masks.remove(id);
        if entry.request.ticket.finish_choice() {
            self.entries.remove(&number);
        }
    }

    pub fn cancel(&mut self, number: u64) {
        for id in self.sequences(number) {
            self.finish(number, id.choice);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn abort_all(&mut self) {
        for number in self.shared.abort(|_| true) {
            self.cancel(number);
        }
    }

    fn fail(&mut self, number: u64, error: Error) {
        self.send(number, Err(error));
        self.cancel(number);
    }

    fn send(&mut self, number: u64, message: Result<Message, Error>) {
        if let Some(entry) = self.entries.get(&number) {
            self.outbox.push((number, entry.request.ticket.mailbox.clone(), message));
        }
    }

    /// The spans of a plan that draw a token under a guide.
    pub fn guided(&self, plan: &Plan) -> Vec<Guided> {
        let mut guided = Vec::new();
        for (index, (&owner, span)) in plan.owners.iter().zip(&plan.step.spans).enumerate() {
            let prompt_len = || self.entries[&owner.request].request.prompt_len;
            if span.picks > 0 && self.masks.has(owner) && span.end() >= prompt_len() {
                guided.push(Guided { owner, row: span.row, span: index });
            }
        }
        guided
    }

    /// The masks of `spans`, whose earlier tokens must all have been published.
    pub fn masks(&mut self, spans: &[Guided], drafts: &[Vec<TokenId>]) -> Vec<Mask> {
        let is_alone = || self.shared.state.borrow().open.len() <= 1;
        let masks = self.masks.for_step(spans, drafts, &mut self.scheduler, is_alone);
        self.collect_masks();
        masks
    }

    /// Takes the masks that have been computed in the background. A request that has none fails.
    pub fn collect_masks(&mut self) {
        self.masks.collect(&mut self.scheduler);
        for (id, error) in self.masks.take_failures() {
            self.fail(id.request, error);
        }
    }

    /// Passes on all that has happened since the last call.
    pub fn publish(&mut self) {
        let now = Instant::now();
        let shared = self.shared.clone();
        let mut stats = lock(&shared.stats);
        for (id, event) in self.scheduler.events() {
            self.record(id, event, now, &mut stats);
        }
        stats.running = self.scheduler.running();
        stats.kv_usage = self.scheduler.usage();
        stats.traffic = self.scheduler.traffic();
        if let Some(names) = self.scheduler.changed_adapter_names() {
            stats.adapters = names;
        }
        stats.leases = self.scheduler.leases();
        drop(stats);
        self.notify_workers_and_routers();

        let mut full = Vec::new();
        for (number, mailbox, message) in self.outbox.drain(..) {
            let Some(mailbox) = mailbox.upgrade() else { continue };
            match message {
                Ok(message) => mailbox.post(message),
                Err(error) => mailbox.fail(error),
            }
            if full.last() != Some(&number) && mailbox.has_filled_up() {
                full.push(number);
            }
        }
        if !full.is_empty() {
            for number in full {
                self.sequences(number).for_each(|id| self.scheduler.suspend(id));
            }
            self.publish();
        }
    }

    /// Goes on with a request whose reader has caught up.
    pub fn resume(&mut self, number: u64) {
        self.sequences(number).for_each(|id| self.scheduler.resume(id));
    }

    fn sequences(&self, number: u64) -> impl Iterator<Item = SequenceId> + use<> {
        let (priority, n) = self.entries.get(&number).map_or((0, 0), |it| (it.request.priority, it.request.n));
        (0..n).map(move |choice| SequenceId { priority, request: number, choice })
    }

    /// Tells transfers and routers what they wait to hear.
    fn notify_workers_and_routers(&mut self) {
        if let Some(transfers) = &mut self.transfers {
            let source = |number| self.entries.get(&number)?.request.source.as_ref();
            for task in self.scheduler.transfer_tasks() {
                transfers.run(task, source);
            }
        }
        let changes = self.scheduler.cache_changes();
        if let Some((watcher, number)) = self.cache_watcher.as_mut().filter(|_| !changes.is_empty()) {
            watcher.try_send((*number, changes)).ok();
            *number += 1;
        }
    }

    fn record(&mut self, id: SequenceId, event: Event, now: Instant, stats: &mut Stats) {
        let Some(Entry { request, choices, .. }) = self.entries.get_mut(&id.request) else { return };
        match event {
            Event::Scheduled { cached_tokens } => {
                choices[id.choice] = Phase::Prefilling { since: now };
                stats.queue_time.observe((now - request.arrived).as_secs_f64());
                if request.prefix_caching {
                    stats.prefix_queries += request.prompt_len as u64;
                    stats.prefix_hits += cached_tokens as u64;
                }
                if id.choice == 0 {
                    request.source = None;
                    stats.prompt_tokens += request.prompt_len as u64;
                    self.send(id.request, Ok(Message::Cached(cached_tokens)));
                }
            }
            Event::Preempted => stats.preemptions += 1,
            Event::Verified { drafted, accepted } => {
                stats.drafts += 1;
                stats.draft_tokens += drafted as u64;
                stats.accepted_tokens += accepted as u64;
            }
            Event::Scored(scores) => self.send(id.request, Ok(Message::Scores(scores))),
            Event::Drawn(pick, end) => {
                match std::mem::replace(&mut choices[id.choice], Phase::Decoding { latest: now }) {
                    Phase::Prefilling { since } => {
                        stats.prefill_time.observe((now - since).as_secs_f64());
                        stats.time_to_first_token.observe((now - request.arrived).as_secs_f64());
                    }
                    Phase::Decoding { latest } => stats.inter_token_latency.observe((now - latest).as_secs_f64()),
                    Phase::Queued | Phase::Finished => unreachable!("{id:?} drew a token without running"),
                }
                stats.generation_tokens += 1;
                let end = self.masks.push(id, pick.token, end.is_some()).then_some(End::Stopped).or(end);
                self.deliver(id, Some(pick), end, now);
            }
            Event::Ended(End::Corrupted) => {
                tracing::warn!("a request failed because its logits were not finite");
                self.fail(id.request, Error::Corrupted);
            }
            Event::Ended(End::Ignored) => {
                self.fail(
                    id.request,
                    Error::invalid("max_tokens", "the request cannot fit in the KV cache; shorten it"),
                );
            }
            Event::Ended(end) => self.deliver(id, None, Some(end), now),
        }
    }

    fn deliver(&mut self, id: SequenceId, pick: Option<Pick>, end: Option<End>, at: Instant) {
        let told = self.entries.get_mut(&id.request).map(|entry| &mut entry.weight_version);
        if let Some(told) = told.filter(|told| told.as_ref() != Some(&self.weight_version)) {
            let version = told.insert(self.weight_version.clone()).clone();
            self.send(id.request, Ok(Message::Weights(version)));
        }
        let token = pick.as_ref().map(|pick| pick.token);
        let Pick { logprobs, experts, logits, .. } = pick.unwrap_or_default();
        let last = end.is_some();
        let stopped = end == Some(End::Stopped);
        let token = Token { choice: id.choice, id: token, logprobs, experts, logits, last, stopped, at };
        self.send(id.request, Ok(Message::Token(token)));
        if last {
            self.finish(id.request, id.choice);
        }
    }
}
