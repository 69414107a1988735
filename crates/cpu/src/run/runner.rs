//! Runs [`Decoders`] on a thread of their own, so that the caller plans the next step while this one computes.

use std::sync::Arc;
use std::sync::atomic::{
    AtomicUsize,
    Ordering::{AcqRel, Acquire},
};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use tokmill_program::{Adapter, Head, Program, TokenId};
use tokmill_runtime::{AdapterSlot, Host, Mask, Moves, PageId, PlainSlots, Runner, Slots, Step, StepOutput};

use super::decoder::Decoders;
use crate::host::memory::total_and_free;

/// More messages than two steps in flight can queue, so that sending does not block.
const QUEUE: usize = 16;

const DIED: &str = "the CPU platform's thread panicked; its message is on standard error";

/// All that the runner's thread owns.
struct Owned {
    host: Host,
    decoders: Decoders,
}

impl Owned {
    fn visit_page(&mut self, page: PageId, mut visit: impl FnMut(&mut [u8])) {
        self.decoders.visit_page(page, &mut visit);
        self.host.visit_page(page, visit);
    }
}

enum Command {
    Forward(Step),
    Sample(Vec<Mask>),
    Change(Box<dyn FnOnce(&mut Owned) + Send>),
    Stop,
}

pub struct CpuRunner {
    commands: SyncSender<Command>,
    outputs: Receiver<StepOutput>,
    drafts: Receiver<Vec<Vec<TokenId>>>,
    thread: Option<JoinHandle<Result<()>>>,
    pages: usize,
    in_flight: usize,
    slots: Option<Arc<PlainSlots>>,
    /// Batches of moves that have ended, and have not been asked about.
    moved: Arc<AtomicUsize>,
}

impl CpuRunner {
    pub fn start(host: Host, decoders: Decoders, pages: usize) -> Result<Self> {
        let (commands, inbox) = sync_channel(QUEUE);
        let (send_output, outputs) = sync_channel(QUEUE);
        let (send_drafts, drafts) = sync_channel(QUEUE);
        let work = move || serve(Owned { host, decoders }, inbox, send_output, send_drafts);
        let thread = thread::Builder::new().name("tokmill-cpu-0".into()).spawn(work)?;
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

    /// Why the thread has ended.
    fn failure(&mut self) -> anyhow::Error {
        let error = self.thread.take().and_then(|thread| thread.join().ok()?.err());
        error.unwrap_or_else(|| anyhow!(DIED))
    }

    fn send(&mut self, command: Command) -> Result<()> {
        self.commands.send(command).map_err(|_| self.failure())
    }

    /// Runs on the decoders' thread, and waits for that.
    fn change<T: Send + 'static>(
        &mut self,
        change: impl FnOnce(&mut Owned) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, outcome) = sync_channel(1);
        self.send(Command::Change(Box::new(move |owned| drop(reply.send(change(owned))))))?;
        outcome.recv().map_err(|_| self.failure())?
    }
}

/// The runner's thread. `in_flight` keeps the queues from filling, and their receivers outlive this thread.
fn serve(
    mut owned: Owned,
    commands: Receiver<Command>,
    outputs: SyncSender<StepOutput>,
    shown_drafts: SyncSender<Vec<Vec<TokenId>>>,
) -> Result<()> {
    for command in commands {
        let Owned { host, decoders } = &mut owned;
        match command {
            Command::Forward(step) => {
                decoders.begin(&step);
                let shows_drafts = step.shows_drafts;
                let drafts = host.draft(step, decoders)?;
                if shows_drafts {
                    shown_drafts.send(drafts).expect("the runner is alive");
                }
                host.forward(decoders)?;
            }
            Command::Sample(masks) => {
                let output = host.sample(&masks, decoders)?;
                let kernels = std::mem::take(&mut decoders.profiler.times);
                outputs.send(StepOutput { kernels, ..output }).expect("the runner is alive");
            }
            Command::Change(change) => change(&mut owned),
            Command::Stop => break,
        }
    }
    Ok(())
}

impl Runner for CpuRunner {
    fn pages(&self) -> usize {
        self.pages
    }

    fn forward(&mut self, step: Step) -> Result<()> {
        self.send(Command::Forward(step))
    }

    fn drafts(&mut self) -> Result<Vec<Vec<TokenId>>> {
        self.drafts.recv().map_err(|_| self.failure())
    }

    fn sample(&mut self, masks: Vec<Mask>) -> Result<()> {
        ensure!(self.in_flight < QUEUE, "{QUEUE} steps are in flight; wait for one first");
        self.in_flight += 1;
        self.send(Command::Sample(masks))
    }

    fn wait(&mut self) -> Result<StepOutput> {
        self.in_flight = self.in_flight.checked_sub(1).context("no step is in flight")?;
        self.outputs.recv().map_err(|_| self.failure())
    }

    fn profile(&mut self, on: bool) -> Result<()> {
        let since = on.then(Instant::now);
        self.send(Command::Change(Box::new(move |it| it.decoders.profiler.since = since)))
    }

    fn add_slots(&mut self, bytes: usize) -> Result<Arc<dyn Slots>> {
        let (total, _) = total_and_free();
        ensure!(bytes as u64 <= total, "the machine has only {total} bytes");
        let slots = self.change(move |it| Ok(PlainSlots::new(bytes, |page, visit| it.visit_page(page, visit))))?;
        Ok(self.slots.insert(slots).clone())
    }

    /// They run between the steps, on the same thread.
    fn start_moves(&mut self, moves: Moves) -> Result<()> {
        let slots = self.slots.clone().context("there are no slots")?;
        let moved = self.moved.clone();
        self.send(Command::Change(Box::new(move |it| {
            slots.run(&moves, |page, visit| it.visit_page(page, visit));
            moved.fetch_add(1, AcqRel);
        })))
    }

    fn has_moved(&mut self) -> Result<bool> {
        ensure!(self.thread.as_ref().is_some_and(|thread| !thread.is_finished()), DIED);
        Ok(self.moved.fetch_update(AcqRel, Acquire, |count| count.checked_sub(1)).is_ok())
    }

    /// It takes its place among the steps, so it counts as ended at once.
    fn start_adapter_load(&mut self, slot: AdapterSlot, adapter: Arc<Adapter>) -> Result<()> {
        self.send(Command::Change(Box::new(move |it| it.decoders.load_adapter(slot, adapter))))
    }

    fn sleep(&mut self, park: bool) -> Result<()> {
        self.change(move |it| it.decoders.sleep(park).map(|()| it.host.sleep()))
    }

    fn load_weights(&mut self, program: &Program) -> Result<()> {
        let program = program.clone();
        self.change(move |it| it.decoders.load_weights(&program))
    }

    fn load_head(&mut self, head: &Head, target: &Program) -> Result<()> {
        let (head, target) = (head.clone(), target.clone());
        self.change(move |it| it.decoders.load_head(&head, &target))
    }

    fn memory_in_use(&mut self) -> u64 {
        let (total, free) = total_and_free();
        total - free
    }
}

impl Drop for CpuRunner {
    /// Waits for the steps in flight, so that the threads and the memory are gone on return.
    fn drop(&mut self) {
        // Either fails only if the thread has failed, which has been reported.
        let _ = self.send(Command::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
