//! Runs [`Machines`] on a thread of their own, so that the caller plans the next step while this one computes.

use std::sync::Arc;
use std::sync::atomic::{
    AtomicUsize,
    Ordering::{AcqRel, Acquire},
};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tokmill_program::{Program, TokenId};
use tokmill_runtime::{Host, Mask, Moves, PlainSlots, Role, Runner, Slots, Step, StepOutput};

use crate::machine::Machines;

/// More messages than two steps in flight can queue, so that sending does not block.
const QUEUE: usize = 16;

const DIED: &str = "the CPU platform's thread panicked; its message is on standard error";
const SURE: &str = "a pass on the CPU has no way to fail";

enum Command {
    Forward(Step),
    Sample(Vec<Mask>),
    Change(Box<dyn FnOnce(&mut Machines) + Send>),
    Stop,
}

pub struct CpuRunner {
    commands: SyncSender<Command>,
    outputs: Receiver<StepOutput>,
    drafts: Receiver<Vec<Vec<TokenId>>>,
    thread: Option<JoinHandle<()>>,
    pages: usize,
    in_flight: usize,
    slots: Option<Arc<PlainSlots>>,
    /// Batches of moves that have ended, and have not been asked about.
    moved: Arc<AtomicUsize>,
}

impl CpuRunner {
    pub fn start(mut host: Host, mut machines: Machines, pages: usize) -> Result<Self> {
        let ((commands, inbox), (outbox, outputs)) = (sync_channel(QUEUE), sync_channel(QUEUE));
        let (show, drafts) = sync_channel(QUEUE);
        // `in_flight` keeps the queues from filling, and their receivers outlive this thread.
        let thread = thread::Builder::new().name("tokmill-cpu-0".into()).spawn(move || {
            for command in inbox {
                match command {
                    Command::Forward(step) => {
                        machines.by_role[Role::Target as usize].state.selector.begin(&step);
                        let (wanted, drafts) = (step.shows_drafts, host.draft(step, &mut machines).expect(SURE));
                        if wanted {
                            show.send(drafts).expect("the runner is alive");
                        }
                        host.forward(&mut machines).expect(SURE);
                    }
                    Command::Sample(masks) => {
                        let output = host.sample(&masks, &mut machines).expect(SURE);
                        let kernels = std::mem::take(&mut machines.profiler.times);
                        outbox.send(StepOutput { kernels, ..output }).expect("the runner is alive");
                    }
                    Command::Change(change) => change(&mut machines),
                    Command::Stop => break,
                }
            }
        })?;
        Ok(Self {
            commands,
            outputs,
            drafts,
            thread: Some(thread),
            pages,
            in_flight: 0,
            slots: None,
            moved: Arc::default(),
        })
    }

    fn send(&self, command: Command) -> Result<()> {
        self.commands.send(command).ok().context(DIED)
    }

    /// Runs on the machines' thread, and waits for that.
    fn change<T: Send + 'static>(&self, change: impl FnOnce(&mut Machines) -> Result<T> + Send + 'static) -> Result<T> {
        let (reply, outcome) = sync_channel(1);
        self.send(Command::Change(Box::new(move |machines| drop(reply.send(change(machines))))))?;
        outcome.recv().context(DIED)?
    }
}

impl Runner for CpuRunner {
    fn pages(&self) -> usize {
        self.pages
    }

    fn forward(&mut self, step: Step) -> Result<()> {
        self.send(Command::Forward(step))
    }

    fn drafts(&mut self) -> Result<Vec<Vec<TokenId>>> {
        self.drafts.recv().context(DIED)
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
        let since = on.then(Instant::now);
        self.send(Command::Change(Box::new(move |machines| machines.profiler.since = since)))
    }

    fn add_slots(&mut self, bytes: usize) -> Result<Arc<dyn Slots>> {
        let (pages, total) = (self.pages, crate::budget::memory().0);
        ensure!(bytes as u64 <= total, "the machine has only {total} bytes");
        let slots = self.change(move |it| {
            Ok(PlainSlots::new(bytes, |page, visit| it.by_role[Role::Target as usize].each_part(page, pages, visit)))
        })?;
        Ok(self.slots.insert(slots).clone())
    }

    /// They run between the steps, on the same thread.
    fn start_moves(&mut self, moves: Moves) -> Result<()> {
        let (slots, moved, pages) = (self.slots.clone().context("there are no slots")?, self.moved.clone(), self.pages);
        self.send(Command::Change(Box::new(move |it| {
            slots.run(&moves, |page, visit| it.by_role[Role::Target as usize].each_part(page, pages, visit));
            moved.fetch_add(1, AcqRel);
        })))
    }

    fn has_moved(&mut self) -> Result<bool> {
        ensure!(self.thread.as_ref().is_some_and(|thread| !thread.is_finished()), DIED);
        Ok(self.moved.fetch_update(AcqRel, Acquire, |count| count.checked_sub(1)).is_ok())
    }

    /// The weights are on the host already, so parking keeps them. A draft model's are always kept.
    fn sleep(&mut self, park: bool) -> Result<()> {
        self.change(move |it| {
            it.by_role.iter_mut().zip([park, true]).try_for_each(|(machine, keep)| machine.release(keep))
        })
    }

    fn load_weights(&mut self, program: &Program) -> Result<()> {
        let program = program.clone();
        self.change(move |it| it.by_role[Role::Target as usize].replace_weights(&program, &mut it.workers))
    }

    fn memory_in_use(&mut self) -> u64 {
        let (total, free) = crate::budget::memory();
        total - free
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
