//! Drives a scheduler by hand, for tests of its rules.

use std::sync::Arc;

use tokmill_program::{CacheKind, Program, TokenId};
use tokmill_runtime::drafts::Drafter;
use tokmill_runtime::{Batching, Pick, StepOutput};

use super::device::{Device, Shape, solo};
use super::{job, start};
use crate::{Event, Job, Scheduler, SequenceId};

/// A scheduler and a device, with two steps in flight.
pub struct Bench {
    pub scheduler: Scheduler,
    pub device: Device,
    in_flight: Option<StepOutput>,
    /// For each step, the request and length of each span.
    pub steps: Vec<Vec<(u64, usize)>>,
    pub events: Vec<(u64, Event)>,
    /// The request whose spans store NaN.
    pub faulty: Option<u64>,
}

pub fn id(request: u64) -> SequenceId {
    SequenceId { priority: 0, request, choice: 0 }
}

pub fn tokens(first: TokenId, count: TokenId) -> Vec<TokenId> {
    (first..first + count).collect()
}

impl Bench {
    pub fn new(rows: usize, step_tokens: usize, pages: usize) -> Self {
        Self::drafting(Batching::new(rows, rows, step_tokens), pages, 0)
    }

    /// With a draft model, unless `most` is 0.
    pub fn drafting(batching: Batching, pages: usize, most: usize) -> Self {
        Self::shaped(batching, &Shape::attending(&[CacheKind::Full]), pages, most)
    }

    pub fn shaped(batching: Batching, shape: &Shape, pages: usize, most: usize) -> Self {
        let (scheduler, device) =
            start(batching, shape, pages, (most > 0).then(|| (Drafter::Model(Program::default()), most)));
        Self { scheduler, device, in_flight: None, steps: Vec::new(), events: Vec::new(), faulty: None }
    }

    pub fn submit(&mut self, request: u64, prompt: &[TokenId], max_tokens: usize) {
        self.scheduler.submit(id(request), Arc::new(job(prompt, max_tokens, 0)));
    }

    /// Returns whether a step was planned or completed.
    pub fn turn(&mut self) -> bool {
        let next = self.scheduler.plan().map(|plan| {
            let spans = || plan.owners.iter().zip(&plan.step.spans);
            self.steps.push(spans().map(|(id, span)| (id.request, span.len)).collect());
            let faulty = spans().find(|(id, _)| Some(id.request) == self.faulty).map(|(_, span)| span.row);
            self.device.run(plan.step, faulty)
        });
        let done =
            std::mem::replace(&mut self.in_flight, next).map(|it| self.scheduler.complete(it.picks, it.verdicts));
        self.events.extend(self.scheduler.events().into_iter().map(|(id, event)| (id.request, event)));
        done.is_some() || self.in_flight.is_some()
    }

    pub fn finish(&mut self) {
        while self.turn() {}
        assert_eq!((self.scheduler.running(), self.scheduler.waiting(), self.scheduler.usage()), (0, 0, 0.0));
    }

    pub fn computed(&self) -> usize {
        self.steps.iter().flatten().map(|span| span.1).sum()
    }

    pub fn drawn(&self, request: u64) -> Vec<Pick> {
        let own = self.events.iter().filter(|event| event.0 == request);
        own.filter_map(|event| if let Event::Drawn(pick, _) = &event.1 { Some(pick.clone()) } else { None }).collect()
    }

    /// What the job would draw by itself on this model.
    pub fn solo(&self, job: &Job) -> Vec<Pick> {
        solo(job, 0, &self.device.models.shape)
    }

    /// Runs a request to its end, checks its reply, and returns how many of its prompt's tokens were cached.
    pub fn run(&mut self, prompt: &[TokenId], max_tokens: usize) -> usize {
        let request = self.events.iter().map(|event| event.0 + 1).fold(0, u64::max);
        self.submit(request, prompt, max_tokens);
        self.finish();
        assert_eq!(self.drawn(request), self.solo(&job(prompt, max_tokens, 0)));
        (0..prompt.len()).find(|&count| self.cached(request, count)).unwrap()
    }

    pub fn cached(&self, request: u64, cached_tokens: usize) -> bool {
        self.events.contains(&(request, Event::Scheduled { cached_tokens }))
    }
}
