//! The way to the step loop from other threads. The loop ends, and frees the device, when this is dropped.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tokmill_text::{Grammar, GrammarCompiler};

use super::command::{Command, Submission};
use super::run::StepLoop;
use crate::error::{Error, catch_panic};
use crate::guided::{Compiled, Compiles, Waiter};
use crate::memory::SHARED;
use crate::state::Shared;

pub(crate) struct StepLoopHandle {
    pub shared: Arc<Shared>,
    /// Bounded by the limit on open requests: each sends a few commands at most. A send must not block, or be lost.
    commands: Sender<Command>,
    compiles: Compiles<Uncompiled>,
    thread: Option<JoinHandle<()>>,
}

impl StepLoopHandle {
    /// Starts the step loop, and a watchdog that declares it dead if a step outlasts `deadline`.
    pub fn spawn(
        mut step_loop: StepLoop,
        (commands, inbox): (Sender<Command>, Receiver<Command>),
        grammars: GrammarCompiler,
        deadline: Duration,
    ) -> std::io::Result<Self> {
        let compiles = Compiles::new(grammars, &SHARED)?;
        let shared = step_loop.shared.clone();
        let watched = shared.clone();
        let (alive, ended) = channel();
        thread::Builder::new().name("watchdog".into()).spawn(move || watched.watch(deadline, &ended))?;
        let thread = thread::Builder::new().name("engine".into()).spawn(move || {
            if let Err(error) = catch_panic(|| step_loop.run(&inbox)) {
                step_loop.shared.die(format!("{error:#}"));
            }
            drop(alive);
        })?;
        Ok(Self { shared, commands, compiles, thread: Some(thread) })
    }

    /// If the step loop is gone, every open request has been failed already.
    pub fn send(&self, command: Command) {
        self.commands.send(command).ok();
    }

    /// Queues the prompts of one request, once its grammar has compiled if it has one.
    pub fn submit(&self, submissions: Vec<Submission>, grammar: Option<Grammar>) {
        if let Some(grammar) = grammar {
            return self.compiles.start(grammar, Uncompiled { submissions, commands: self.commands.clone() });
        }
        for submission in submissions {
            accept(submission, &self.commands);
        }
    }
}

impl Drop for StepLoopHandle {
    fn drop(&mut self) {
        self.send(Command::Exit);
        // A hung step loop would never be joined.
        let is_dead = matches!(self.shared.health(), Err(Error::Dead(_)));
        if let Some(thread) = self.thread.take().filter(|_| !is_dead) {
            thread.join().ok();
        }
    }
}

/// Hands the step loop a request that has passed its last check.
fn accept(submission: Submission, commands: &Sender<Command>) {
    if let Some(mailbox) = submission.ticket.mailbox.upgrade() {
        mailbox.accept();
    }
    commands.send(Command::Submit(submission)).ok();
}

/// The prompts of a request that waits for its grammar.
struct Uncompiled {
    submissions: Vec<Submission>,
    commands: Sender<Command>,
}

impl Waiter for Uncompiled {
    fn is_gone(&self) -> bool {
        self.submissions.iter().all(|submission| submission.ticket.is_abandoned())
    }

    fn choices(&self) -> usize {
        self.submissions.iter().map(|submission| submission.n).sum()
    }

    fn may_wait_for_memory(&self) -> bool {
        self.submissions.iter().all(|submission| submission.hold.is_none())
    }

    fn compiled(self, grammar: Result<Compiled, Error>) {
        for mut submission in self.submissions {
            match &grammar {
                Ok(grammar) => {
                    for guide in &mut submission.guides {
                        guide.grammar = Some(grammar.clone());
                    }
                    accept(submission, &self.commands);
                }
                Err(error) => submission.ticket.fail(error.clone()),
            }
        }
    }
}
