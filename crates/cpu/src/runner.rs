//! Runs a [`Machine`] on a thread of its own, so that the caller plans the next step while this one computes.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tokmill_program::{Mask, Runner, Step, StepOutput};

use crate::machine::Machine;

/// More messages than two steps in flight can queue, so that sending does not block.
const QUEUE: usize = 16;

const DIED: &str = "the CPU platform's thread panicked; its message is on standard error";

enum Command {
    Forward(Step),
    Sample(Vec<Mask>),
    Profile(Option<Instant>),
    Stop,
}

pub struct CpuRunner {
    commands: SyncSender<Command>,
    outputs: Receiver<StepOutput>,
    thread: Option<JoinHandle<()>>,
    pages: usize,
    in_flight: usize,
}

impl CpuRunner {
    pub fn start(mut machine: Machine, pages: usize) -> Result<Self> {
        let ((commands, inbox), (outbox, outputs)) = (sync_channel(QUEUE), sync_channel(QUEUE));
        let thread = thread::Builder::new().name("tokmill-cpu-0".into()).spawn(move || {
            for command in inbox {
                match command {
                    Command::Forward(step) => machine.forward(step),
                    // `in_flight` keeps the queue from filling, and the receiver outlives this thread.
                    Command::Sample(masks) => outbox.send(machine.sample(&masks)).expect("the runner is alive"),
                    Command::Profile(since) => machine.profiler.since = since,
                    Command::Stop => break,
                }
            }
        })?;
        Ok(Self { commands, outputs, thread: Some(thread), pages, in_flight: 0 })
    }

    fn send(&self, command: Command) -> Result<()> {
        self.commands.send(command).ok().context(DIED)
    }
}

impl Runner for CpuRunner {
    fn pages(&self) -> usize {
        self.pages
    }

    fn forward(&mut self, step: Step) -> Result<()> {
        self.send(Command::Forward(step))
    }

    fn sample(&mut self, masks: Vec<Mask>) -> Result<()> {
        ensure!(self.in_flight < QUEUE, "{QUEUE} steps are in flight; wait for one first");
        self.in_flight += 1;
        self.send(Command::Sample(masks))
    }

    fn wait(&mut self) -> Result<StepOutput> {
        self.in_flight = self.in_flight.checked_sub(1).context("no step is in flight")?;
        self.outputs.recv().context(DIED)
    }

    fn profile(&mut self, on: bool) -> Result<()> {
        self.send(Command::Profile(on.then(Instant::now)))
    }
}

impl Drop for CpuRunner {
    /// Waits for the steps in flight, so that the threads and the memory are gone on return.
    fn drop(&mut self) {
        // Either fails only if the thread panicked, which it has reported.
        let _ = self.send(Command::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
