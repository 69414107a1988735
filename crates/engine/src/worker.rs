//! The step loop. It submits each step before it waits for the one before, so the device never waits for the host.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::oneshot;
use tokmill_runtime::Runner;
use tokmill_scheduler::Plan;

use crate::control::Controller;
use crate::ledger::{Ledger, Submission};
use crate::masks::Guided;
use crate::shared::Shared;
use crate::trace::StepSize;
use crate::transfer::Transfer;
use crate::{Control, Error, InFlight, Status, Trace, lock};

/// How often a loop with no step to wait for asks whether its pages have moved, or its slow masks are ready.
const POLL: Duration = Duration::from_micros(200);

type Answer = SyncSender<Result<Status, Error>>;

pub(crate) enum Command {
    Submit(Submission),
    /// The reader of a request found a stop string in a choice.
    Finish {
        request: u64,
        choice: usize,
    },
    Cancel {
        request: u64,
    },
    /// The reader of a suspended request has caught up.
    Resume {
        request: u64,
    },
    Control(Control, Answer),
    Transfer(Transfer),
    StartProfile,
    StopProfile(oneshot::Sender<Option<Trace>>),
    Exit,
}

pub(crate) struct Worker {
    pub runner: Box<dyn Runner>,
    pub ledger: Ledger,
    pub shared: Arc<Shared>,
    controller: Controller,
    /// They take effect in order, between steps.
    controls: VecDeque<(Control, Answer)>,
    /// Requests that came while those waited for the open ones to end.
    held: Vec<Submission>,
    trace: Option<Trace>,
}

impl Worker {
    pub fn new(runner: Box<dyn Runner>, ledger: Ledger, shared: Arc<Shared>, controller: Controller) -> Self {
        Self { runner, ledger, shared, controller, controls: VecDeque::new(), held: Vec::new(), trace: None }
    }

    /// Runs until told to exit. An error is the runner's, and fatal.
    pub fn run(&mut self, commands: &Receiver<Command>) -> Result<()> {
        let (mut in_flight, mut idle) = (false, true);
        loop {
            let awaited = idle.then(|| self.sleep(commands)).flatten();
            *lock(&self.shared.progress) = Some(Instant::now());
            for command in awaited.into_iter().chain(commands.try_iter()) {
                if let Command::Exit = command {
                    return if in_flight { self.runner.wait().map(drop) } else { Ok(()) };
                }
                self.obey(command)?;
            }
            while self.ledger.scheduler.is_moving() && self.runner.has_moved()? {
                self.ledger.scheduler.moved();
            }
            self.ledger.collect_masks();
            let may_step = self.make_way(in_flight || self.ledger.scheduler.is_moving());
            let plan = may_step.then(|| self.ledger.scheduler.plan()).flatten();
            // A paused engine still lends its pages, but a control must find the device at rest.
            if may_step || self.controls.is_empty() && !self.controller.status.is_asleep() {
                self.ledger.scheduler.moves().map_or(Ok(()), |moves| self.runner.start_moves(moves))?;
            }
            self.lap("plan", None);
            let earlier = std::mem::replace(&mut in_flight, plan.is_some());
            let (guided, has_drafts) = plan.map(|plan| self.launch(plan)).transpose()?.unwrap_or_default();
            self.ledger.publish();
            if earlier {
                self.digest()?;
            }
            // A mask depends on the token before it, which is known only now. The forward pass is running meanwhile.
            if !guided.is_empty() {
                let drafts = if has_drafts { self.runner.drafts()? } else { Vec::new() };
                let masks = self.ledger.masks(&guided, &drafts);
                self.lap("masks", None);
                self.runner.sample(masks)?;
                self.lap("sample", None);
            }
            idle = !(in_flight || earlier || may_step && self.ledger.scheduler.has_arrivals());
        }
    }

    /// Carries out the controls that can be. Returns whether another step may start.
    fn make_way(&mut self, is_busy: bool) -> bool {
        while let Some((control, _)) = self.controls.front() {
            let (is_sleep, mode) =
                (matches!(control, Control::Sleep { .. }), control.in_flight(&self.controller.status));
            self.shared.state.send_modify(|state| state.sleepy |= is_sleep);
            if mode == InFlight::Wait && !self.ledger.is_empty() {
                return true;
            }
            if is_busy {
                return false;
            }
            let (control, answer) = self.controls.pop_front().expect("it was seen");
            self.held.drain(..).for_each(|request| self.ledger.submit(request));
            if mode == InFlight::Abort {
                self.ledger.abort_all();
            }
            let outcome = self.controller.apply(control, &mut *self.runner, &mut self.ledger);
            let status = self.controller.status.clone();
            self.ledger.publish();
            self.shared.state.send_modify(|state| state.sleepy = status.is_asleep());
            *lock(&self.shared.status) = status.clone();
            answer.send(outcome.map(|()| status)).ok();
        }
        !self.controller.status.paused && !self.controller.status.is_asleep()
    }

    fn sleep(&mut self, commands: &Receiver<Command>) -> Option<Command> {
        if self.ledger.scheduler.is_moving() || self.ledger.masks.is_busy() {
            return commands.recv_timeout(POLL).ok();
        }
        *lock(&self.shared.progress) = None;
        let command = commands.recv().unwrap_or(Command::Exit);
        self.lap("idle", None);
        Some(command)
    }

    fn obey(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Submit(request) if !self.controls.is_empty() => self.held.push(request),
            Command::Submit(request) => self.ledger.submit(request),
            Command::Finish { request, choice } => self.ledger.finish(request, choice),
            Command::Cancel { request } => {
                self.held.retain(|held| held.ticket.number != request);
                self.ledger.cancel(request);
            }
            Command::Resume { request } => self.ledger.resume(request),
            Command::Transfer(transfer) => {
                let Ledger { transfers, scheduler, .. } = &mut self.ledger;
                transfers.as_mut().expect("only transfers make handles").obey(transfer, scheduler);
            }
            Command::Control(control, answer) => self.controls.push_back((control, answer)),
            Command::StartProfile if self.trace.is_none() => {
                self.runner.profile(true)?;
                self.trace = Some(Trace::new());
            }
            Command::StopProfile(reply) => {
                self.runner.profile(false)?;
                reply.send(self.trace.take()).ok();
            }
            Command::StartProfile | Command::Exit => {}
        }
        Ok(())
    }

    /// Starts a step. Returns the spans that need masks, and whether they have drafts. If there are any, its sampling is
    /// still to be started.
    fn launch(&mut self, mut plan: Plan) -> Result<(Vec<Guided>, bool)> {
        let (guided, size) = (self.ledger.guided(&plan), StepSize::of(&plan.step));
        let has_drafts = guided.iter().any(|guided| plan.step.spans[guided.span].drafts() > 0);
        plan.step.shows_drafts = has_drafts;
        self.runner.forward(plan.step)?;
        self.lap("forward", Some(size));
        if guided.is_empty() {
            self.runner.sample(Vec::new())?;
            self.lap("sample", None);
        }
        Ok((guided, has_drafts))
    }

    /// Waits for the oldest step in flight, and hands out its tokens.
    fn digest(&mut self) -> Result<()> {
        let began = Instant::now();
        let output = self.runner.wait()?;
        self.ledger.masks.step_ended(began.elapsed());
        self.lap("wait", None);
        self.ledger.scheduler.complete(output.picks, output.verdicts);
        self.ledger.publish();
        if let Some(trace) = &mut self.trace {
            trace.kernels(output.kernels);
        }
        self.lap("digest", None);
        Ok(())
    }

    fn lap(&mut self, name: &'static str, step: Option<StepSize>) {
        if let Some(trace) = &mut self.trace {
            trace.lap(name, step);
        }
    }
}
