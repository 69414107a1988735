//! Computes the masks of guided choices, so that a slow one holds up its own request and no other.
//!
//! As a rule, a step's masks are computed during its forward pass, and its sampling waits for them. That wait has a
//! budget. A choice whose mask misses it is withdrawn from the step, and is then *paced*: each of its masks is computed
//! in the background, and the scheduler gives it a step only once that mask is ready. When its masks are quick again, it
//! goes back to the rule. Either way it draws each token under the same mask, so its bits are the same.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokmill_program::TokenId;
use tokmill_runtime::{Mask, Row};
use tokmill_scheduler::{Scheduler, SequenceId};

use super::budget::WaitBudget;
use super::guide::Guide;
use super::threads::{Priority, Task, ThreadPool, cores, thread_time};
use crate::error::{Error, catch_panic};

/// A request that is alone holds up no one, so its step waits this long whatever the budget says.
const PATIENCE_ALONE: Duration = Duration::from_secs(1);
/// The longest wait for quick masks on a busy host.
const PATIENCE_BUSY: Duration = Duration::from_millis(250);
/// How often a lone request's step looks for newcomers.
const POLL: Duration = Duration::from_millis(1);
/// The newest mask has one part in this many of a choice's average time.
const AVERAGED_MASKS: u32 = 4;

/// A span that draws under a guide.
pub(crate) struct Guided {
    pub owner: SequenceId,
    pub row: Row,
    /// Its index in the step.
    pub span: usize,
}

struct Choice {
    /// `None` while a task has it.
    guide: Option<Guide>,
    /// The mask of its next token, if that was computed in the background.
    ready: Option<Vec<u32>>,
    is_paced: bool,
    /// The average time of its latest masks.
    cost: Duration,
    /// How long its latest task took by the wall clock. It is the most there is before the first.
    last_elapsed: Duration,
    /// Dropped with the choice, which tells a queued task to skip its work.
    alive: Arc<()>,
}

struct MaskTask {
    id: SequenceId,
    guide: Guide,
    drafts: Vec<TokenId>,
    last_elapsed: Duration,
    alive: Weak<()>,
    done: Sender<Done>,
    /// The tasks of a step share this, and send nothing. It wakes the step loop once, when the last of them drops it.
    step: Option<Sender<Infallible>>,
}

struct Done {
    id: SequenceId,
    guide: Guide,
    masks: Result<Vec<Vec<u32>>, Error>,
    ended: Instant,
    elapsed: Duration,
    /// The part of that which was the task's own doing, and not a busy host's.
    took: Duration,
}

impl Task for MaskTask {
    fn run(self) {
        let Self { id, mut guide, drafts, last_elapsed, alive, done, step } = self;
        let used_before = thread_time();
        let began = Instant::now();
        let masks = if alive.strong_count() == 0 {
            Ok(Vec::new())
        } else {
            catch_panic(|| Ok(guide.masks(&drafts)))
                .unwrap_or_else(|error| Err(Error::Failed(format!("a token mask could not be computed: {error}"))))
        };
        let elapsed = began.elapsed();
        // Time without a core counts only if it comes twice in a row, as it does for a rule that blocks.
        let took = thread_time().saturating_sub(used_before).max(elapsed.min(last_elapsed));
        done.send(Done { id, guide, masks, ended: began + elapsed, elapsed, took }).ok();
        drop(step);
    }
}

pub(crate) struct Masks {
    choices: BTreeMap<SequenceId, Choice>,
    /// For the masks that a step waits for.
    foreground: ThreadPool<MaskTask>,
    background: ThreadPool<MaskTask>,
    done: Sender<Done>,
    results: Receiver<Done>,
    /// Tasks whose results have not been received.
    outstanding: usize,
    budget: WaitBudget,
    last_step_ended: Instant,
    failures: Vec<(SequenceId, Error)>,
}

impl Masks {
    pub fn new(vocab: usize) -> std::io::Result<Self> {
        let cores = cores();
        let (done, results) = channel();
        Ok(Self {
            choices: BTreeMap::new(),
            // These hold up a step, so they get most cores. The rest are left to the step loop and the readers.
            foreground: ThreadPool::new("mask", (cores * 3 / 4).clamp(1, 16), Priority::Normal)?,
            background: ThreadPool::new("slow-mask", (cores / 4).clamp(1, 8), Priority::Low)?,
            done,
            results,
            outstanding: 0,
            budget: WaitBudget::new(vocab),
            last_step_ended: Instant::now(),
            failures: Vec::new(),
        })
    }

    pub fn add(&mut self, id: SequenceId, guide: Guide) {
        // Until it has shown otherwise, it ranks after the choices that are known to be ordinary.
        let cost = 2 * self.budget.ordinary_mask();
        self.choices.insert(
            id,
            Choice {
                guide: Some(guide),
                ready: None,
                is_paced: false,
                cost,
                last_elapsed: Duration::MAX,
                alive: Arc::new(()),
            },
        );
    }

    pub fn remove(&mut self, id: SequenceId) {
        self.choices.remove(&id);
    }

    pub fn has(&self, id: SequenceId) -> bool {
        self.choices.contains_key(&id)
    }

    /// Whether [`Self::collect`] has a mask to wait for.
    pub fn is_busy(&self) -> bool {
        self.outstanding > 0
    }

    /// The choices that have no mask to go on with, since the last call.
    pub fn take_failures(&mut self) -> Vec<(SequenceId, Error)> {
        std::mem::take(&mut self.failures)
    }

    /// The step loop has waited `device_wait` for a step, which has ended.
    pub fn step_ended(&mut self, device_wait: Duration) {
        let now = Instant::now();
        self.budget.step_ended(now - self.last_step_ended, device_wait);
        self.last_step_ended = now;
    }

    /// Notes a drawn token, leaving the grammar's work for the mask threads. Returns whether it must be the last.
    pub fn push(&mut self, id: SequenceId, token: TokenId, is_last: bool) -> bool {
        let Some(choice) = self.choices.get_mut(&id) else { return false };
        let guide = choice.guide.as_mut().expect("a choice draws only once its mask is done");
        let must_end = guide.push(token);
        choice.ready = None;
        if choice.is_paced && !must_end && !is_last {
            let task = self.task(id, Vec::new());
            self.background.push([task]);
        }
        must_end
    }

    /// Lets the paced choices whose masks have become ready go on.
    pub fn collect(&mut self, scheduler: &mut Scheduler) {
        while let Ok(done) = self.results.try_recv() {
            self.receive(done, scheduler);
        }
    }

    /// The masks of the newest step, whose earlier tokens must all have been pushed. `drafts` has those of each span of
    /// the step, or is empty. A choice whose mask is late is withdrawn from the step.
    pub fn for_step(
        &mut self,
        spans: &[Guided],
        drafts: &[Vec<TokenId>],
        scheduler: &mut Scheduler,
        is_alone: impl Fn() -> bool,
    ) -> Vec<Mask> {
        let began = Instant::now();
        let mut masks = Vec::new();
        let mut awaited = BTreeMap::new();
        let mut tasks = Vec::new();
        let (step, all_done) = channel();
        for span in spans {
            match self.choices.get(&span.owner).map(|choice| &choice.ready) {
                None => {}
                Some(Some(ready)) => masks.push(Mask::new(span.row, vec![ready.clone()])),
                Some(None) => {
                    awaited.insert(span.owner, span.row);
                    let (cost, task) = self.task(span.owner, drafts.get(span.span).cloned().unwrap_or_default());
                    tasks.push((cost, MaskTask { step: Some(step.clone()), ..task }));
                }
            }
        }
        drop(step);
        let counts = tasks.iter().map(|(_, task)| 1 + task.drafts.len());
        let mut work = self.budget.step_work(counts, self.foreground.threads());
        // Ordinary masks go first, so that they are done even if the step gives up on the rest.
        tasks.sort_by_key(|&(cost, _)| cost);
        self.foreground.push(tasks);

        let mut deadline = began + self.budget.patience(&work);
        while !awaited.is_empty() {
            all_done.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok();
            let mut last_ended = began;
            while let Ok(done) = self.results.try_recv() {
                let row = awaited.remove(&done.id);
                if row.is_some() {
                    work.add(done.took);
                    last_ended = done.ended;
                }
                let allowed = self.receive(done, scheduler);
                masks.extend(row.zip(allowed).map(|(row, allowed)| Mask::new(row, allowed)));
            }
            // If quick masks keep coming, it is the host that is slow.
            if work.is_ordinary() {
                deadline = deadline.max(last_ended + self.budget.credit()).min(began + PATIENCE_BUSY);
            }
            if is_alone() {
                deadline = (Instant::now() + POLL).min(began + PATIENCE_ALONE);
            }
            if !awaited.is_empty() && Instant::now() >= deadline {
                work.add(began.elapsed());
                self.give_up(std::mem::take(&mut awaited).into_keys().collect(), began.elapsed(), scheduler);
            }
        }
        self.budget.spend(began.elapsed(), &work);
        masks
    }

    /// The task for a choice's next masks, and its expected cost. It must be queued.
    fn task(&mut self, id: SequenceId, drafts: Vec<TokenId>) -> (u64, MaskTask) {
        let choice = self.choices.get_mut(&id).expect("the caller has found it");
        let guide = choice.guide.take().expect("a choice has one task at a time");
        self.outstanding += 1;
        let task = MaskTask {
            id,
            guide,
            drafts,
            last_elapsed: choice.last_elapsed,
            alive: Arc::downgrade(&choice.alive),
            done: self.done.clone(),
            step: None,
        };
        (choice.cost.as_micros() as u64, task)
    }

    /// Withdraws the choices whose masks are late, and moves their tasks to the background.
    fn give_up(&mut self, mut late: BTreeSet<SequenceId>, waited: Duration, scheduler: &mut Scheduler) {
        for &id in &late {
            scheduler.withdraw(id);
            self.choices.entry(id).and_modify(|choice| choice.is_paced = true);
        }
        let unstarted = self.foreground.clear();
        for task in &unstarted {
            late.remove(&task.id);
        }
        // The other choices of a request that held a thread are likely to be as slow.
        let slow_requests: BTreeSet<u64> = late.iter().map(|id| id.request).collect();
        self.background.push(unstarted.into_iter().map(|task| {
            let penalty = if slow_requests.contains(&task.id.request) { waited } else { Duration::ZERO };
            let cost = self.choices[&task.id].cost + penalty;
            (cost.as_micros() as u64, MaskTask { drafts: Vec::new(), step: None, ..task })
        }));
    }

    /// Takes a guide back from its task. Returns its masks, if a step waits for them.
    fn receive(&mut self, done: Done, scheduler: &mut Scheduler) -> Option<Vec<Vec<u32>>> {
        let Done { id, mut guide, masks, elapsed, took, .. } = done;
        self.outstanding -= 1;
        let choice = self.choices.get_mut(&id)?;
        let mut masks = masks.map_err(|error| self.failures.push((id, error))).ok()?;
        choice.last_elapsed = elapsed;
        choice.cost = (choice.cost * (AVERAGED_MASKS - 1) + took / masks.len() as u32) / AVERAGED_MASKS;
        let is_awaited = !choice.is_paced;
        if guide.is_spent() {
            self.choices.remove(&id);
            if !is_awaited {
                scheduler.allow_all_draws(id);
            }
            return is_awaited.then_some(masks);
        }
        if is_awaited {
            choice.guide = Some(guide);
            return Some(masks);
        }
        guide.forget_drafts();
        choice.guide = Some(guide);
        choice.ready = Some(masks.swap_remove(0));
        choice.is_paced = !self.budget.affords(choice.cost);
        if choice.is_paced {
            scheduler.allow_one_draw(id);
        } else {
            scheduler.allow_all_draws(id);
        }
        None
    }
}
