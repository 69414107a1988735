//! The step loop. It submits each step before it waits for the one before, so the device never waits for the host.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use anyhow::Result;
use tokio::sync::oneshot;
use tokmill_program::Runner;
use tokmill_scheduler::Plan;

use crate::guide::Guided;
use crate::ledger::{Ledger, Submission};
use crate::shared::Shared;
use crate::trace::StepSize;
use crate::{Trace, lock};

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
    StartProfile,
    StopProfile(oneshot::Sender<Option<Trace>>),
    Exit,
}

pub(crate) struct Worker {
    pub runner: Box<dyn Runner>,
    pub ledger: Ledger,
    pub shared: Arc<Shared>,
    pub trace: Option<Trace>,
}

impl Worker {
    /// Runs until told to exit. An error is the runner's, and fatal.
    pub fn run(&mut self, commands: &Receiver<Command>) -> Result<()> {
        let (mut in_flight, mut idle) = (false, true);
        loop {
            let awaited = idle.then(|| self.sleep(commands));
            *lock(&self.shared.progress) = Some(Instant::now());
            for command in awaited.into_iter().chain(commands.try_iter()) {
                if let Command::Exit = command {
                    return if in_flight { self.runner.wait().map(drop) } else { Ok(()) };
                }
                self.obey(command)?;
            }
            let plan = self.ledger.scheduler.plan();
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
            idle = !in_flight && !earlier;
        }
    }

    fn sleep(&mut self, commands: &Receiver<Command>) -> Command {
        *lock(&self.shared.progress) = None;
        let command = commands.recv().unwrap_or(Command::Exit);
        self.lap("idle", None);
        command
    }

    fn obey(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Submit(request) => self.ledger.submit(request),
            Command::Finish { request, choice } => self.ledger.finish(request, choice),
            Command::Cancel { request } => self.ledger.cancel(request),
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
        let output = self.runner.wait()?;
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
