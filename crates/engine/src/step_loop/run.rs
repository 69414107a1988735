//! The step loop. It submits each step before it waits for the one before, so the device never waits for the host.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokmill_runtime::Runner;
use tokmill_scheduler::Plan;

use super::command::{Answer, Command, Submission};
use super::controller::Controller;
use super::trace::{StepSize, Trace};
use super::tracker::RequestTracker;
use crate::error::lock;
use crate::guided::Guided;
use crate::state::{Control, InFlight, Shared};
use crate::transfer::Transfer;

/// How often a loop with no step to wait for asks whether its copies have ended, or its slow masks are ready.
const POLL: Duration = Duration::from_micros(200);

/// A step whose forward pass has started, and whose sampling waits for masks.
struct Unsampled {
    guided: Vec<Guided>,
    has_drafts: bool,
}

pub(crate) struct StepLoop {
    runner: Box<dyn Runner>,
    tracker: RequestTracker,
    pub(super) shared: Arc<Shared>,
    controller: Controller,
    /// They take effect in order, between steps.
    controls: VecDeque<(Control, Answer)>,
    /// Requests that came while those waited for the open ones to end.
    held: Vec<Submission>,
    trace: Option<Trace>,
}

impl StepLoop {
    pub fn new(runner: Box<dyn Runner>, tracker: RequestTracker, shared: Arc<Shared>, controller: Controller) -> Self {
        Self { runner, tracker, shared, controller, controls: VecDeque::new(), held: Vec::new(), trace: None }
    }

    /// Runs until told to exit. An error is the runner's, and fatal.
    pub(super) fn run(&mut self, commands: &Receiver<Command>) -> Result<()> {
        let mut is_step_in_flight = false;
        let mut is_idle = true;
        loop {
            let first = if is_idle { self.wait_for_command(commands) } else { None };
            *lock(&self.shared.progress) = Some(Instant::now());
            for command in first.into_iter().chain(commands.try_iter()) {
                if let Command::Exit = command {
                    return if is_step_in_flight { self.runner.wait().map(drop) } else { Ok(()) };
                }
                self.handle(command)?;
            }
            self.collect_background_work()?;
            let may_step = self.apply_controls(is_step_in_flight || self.is_copying());
            let plan = self.plan(may_step)?;

            let has_earlier_step = std::mem::replace(&mut is_step_in_flight, plan.is_some());
            let unsampled = plan.map(|plan| self.launch(plan)).transpose()?.flatten();
            self.tracker.publish();
            if has_earlier_step {
                self.finish_step()?;
            }
            // A mask depends on the token before it, which is known only now. The forward pass is running meanwhile.
            if let Some(step) = unsampled {
                self.sample_with_masks(step)?;
            }
            let has_arrivals = || may_step && self.tracker.scheduler.has_arrivals();
            is_idle = !(is_step_in_flight || has_earlier_step || has_arrivals());
        }
    }

    /// Whether pages or adapters are on their way to or from the device.
    fn is_copying(&self) -> bool {
        self.tracker.scheduler.is_moving() || self.tracker.scheduler.is_loading_adapter()
    }

    fn wait_for_command(&mut self, commands: &Receiver<Command>) -> Option<Command> {
        if self.is_copying() || self.tracker.masks.is_busy() {
            return commands.recv_timeout(POLL).ok();
        }
        *lock(&self.shared.progress) = None;
        let command = commands.recv().unwrap_or(Command::Exit);
        self.lap("idle", None);
        Some(command)
    }

    fn handle(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Submit(request) if !self.controls.is_empty() => self.held.push(request),
            Command::Submit(request) => self.tracker.submit(request),
            Command::Finish { request, choice } => self.tracker.finish(request, choice),
            Command::Cancel { request } => self.cancel(request),
            Command::Resume { request } => self.tracker.resume(request),
            Command::Transfer(transfer) => {
                // A request that went on could start its lease after this, and nothing would end that.
                if let Transfer::EndLease { request } = transfer {
                    self.cancel(request);
                }
                let RequestTracker { transfers, scheduler, .. } = &mut self.tracker;
                transfers.as_mut().expect("only transfers make handles").handle(transfer, scheduler);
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

    fn cancel(&mut self, request: u64) {
        self.held.retain(|held| held.ticket.number != request);
        self.tracker.cancel(request);
    }

    /// Tells the scheduler of the copies and the slow masks that have ended.
    fn collect_background_work(&mut self) -> Result<()> {
        while self.tracker.scheduler.is_moving() && self.runner.has_moved()? {
            self.tracker.scheduler.moved();
        }
        while self.tracker.scheduler.is_loading_adapter() && self.runner.has_loaded_adapter()? {
            self.tracker.scheduler.adapter_loaded();
        }
        self.tracker.collect_masks();
        Ok(())
    }

    /// Carries out the controls that can be. Returns whether another step may start.
    fn apply_controls(&mut self, is_device_busy: bool) -> bool {
        while let Some((control, _)) = self.controls.front() {
            let is_sleep = matches!(control, Control::Sleep { .. });
            self.shared.state.send_modify(|state| state.is_asleep |= is_sleep);
            let mode = control.in_flight(&self.controller.status);
            if mode == InFlight::Wait && !self.tracker.is_empty() {
                return true;
            }
            if is_device_busy {
                return false;
            }
            let (control, answer) = self.controls.pop_front().expect("it was seen");
            for request in self.held.drain(..) {
                self.tracker.submit(request);
            }
            if mode == InFlight::Abort {
                self.tracker.abort_all();
            }
            // A companion finishes its own work first, which has no deadline.
            *lock(&self.shared.progress) = self.controller.companion.is_none().then(Instant::now);
            let outcome = self.controller.apply(control, &mut *self.runner, &mut self.tracker);
            *lock(&self.shared.progress) = Some(Instant::now());
            let status = self.controller.status.clone();
            self.tracker.publish();
            self.shared.state.send_modify(|state| state.is_asleep = status.is_asleep());
            *lock(&self.shared.status) = status.clone();
            answer.send(outcome.map(|()| status)).ok();
        }
        !self.controller.status.paused && !self.controller.status.is_asleep()
    }

    /// Plans the next step if there may be one, and starts the copies that go before it.
    fn plan(&mut self, may_step: bool) -> Result<Option<Plan>> {
        let plan = if may_step { self.tracker.scheduler.plan() } else { None };
        // A paused engine still lends its pages, but a control must find the device at rest.
        let may_move = may_step || self.controls.is_empty() && !self.controller.status.is_asleep();
        if may_move && let Some(moves) = self.tracker.scheduler.moves() {
            self.runner.start_moves(moves)?;
        }
        for (slot, adapter) in self.tracker.scheduler.adapter_loads() {
            self.runner.start_adapter_load(slot, adapter)?;
        }
        self.lap("plan", None);
        Ok(plan)
    }

    /// Starts a step's forward pass, and its sampling too unless that needs masks.
    fn launch(&mut self, mut plan: Plan) -> Result<Option<Unsampled>> {
        let guided = self.tracker.guided(&plan);
        let has_drafts = guided.iter().any(|guided| plan.step.spans[guided.span].drafts() > 0);
        let size = StepSize::of(&plan.step);
        plan.step.shows_drafts = has_drafts;
        self.runner.forward(plan.step)?;
        self.lap("forward", Some(size));
        if !guided.is_empty() {
            return Ok(Some(Unsampled { guided, has_drafts }));
        }
        self.runner.sample(Vec::new())?;
        self.lap("sample", None);
        Ok(None)
    }

    fn sample_with_masks(&mut self, step: Unsampled) -> Result<()> {
        let drafts = if step.has_drafts { self.runner.drafts()? } else { Vec::new() };
        let masks = self.tracker.masks(&step.guided, &drafts);
        self.lap("masks", None);
        self.runner.sample(masks)?;
        self.lap("sample", None);
        Ok(())
    }

    /// Waits for the oldest step in flight, and hands out its tokens.
    fn finish_step(&mut self) -> Result<()> {
        let began = Instant::now();
        let output = self.runner.wait()?;
        self.tracker.masks.step_ended(began.elapsed());
        self.lap("wait", None);
        self.tracker.scheduler.complete(output.picks, output.verdicts);
        self.tracker.publish();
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
