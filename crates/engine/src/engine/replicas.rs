//! An engine's step loops. It has one, unless it is data-parallel: then a prompt goes to one of them, and a control to all.

use std::ops::Deref;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, mpsc};

use tokmill_scheduler::Prompt;

use super::affinity::{Affinity, FULL};
use crate::error::{Error, lock};
use crate::state::{Control, Shared, Status};
use crate::step_loop::{Command, StepLoopHandle};
use crate::transfer::Link;

pub(super) struct Replica {
    pub step_loop: StepLoopHandle,
    /// Present if pages can go to and come from other workers.
    pub peering: Option<Link>,
}

pub(super) struct Replicas {
    all: Vec<Replica>,
    affinity: Mutex<Affinity>,
    /// Held while a control is sent, so that all get their controls in one order.
    sending: Mutex<()>,
    /// The latest update of the weights reached only some.
    have_other_weights: AtomicBool,
}

impl Replicas {
    pub fn new(all: Vec<Replica>, pages: usize) -> Self {
        let affinity = Affinity::new(all.len(), pages).into();
        Self { all, affinity, sending: Mutex::default(), have_other_weights: false.into() }
    }

    pub fn shared(&self) -> impl Iterator<Item = &Shared> {
        self.iter().map(|replica| &*replica.step_loop.shared)
    }

    pub fn choose(&self, prompt: &Prompt, max_open: usize) -> Result<usize, Error> {
        if self.len() == 1 {
            return Ok(0);
        }
        if self.have_other_weights.load(Relaxed) {
            return Err(Error::Conflict("only some replicas took the new weights; update them again".into()));
        }
        let load = |shared: &Shared| if shared.is_full(max_open) { FULL } else { shared.choices.load(Relaxed) };
        let loads: Vec<usize> = self.shared().map(load).collect();
        Ok(lock(&self.affinity).choose(&prompt.page_hashes(), &loads))
    }

    pub fn health(&self) -> Result<(), Error> {
        self.shared().try_for_each(Shared::health)
    }

    /// That of one that sleeps, if any does.
    pub fn status(&self) -> Status {
        let all = self.shared().map(|shared| lock(&shared.status).clone());
        all.min_by_key(|status| !status.is_asleep()).expect("there is a replica")
    }

    /// Blocks until all have made the change, or have failed to.
    pub fn change(&self, mut control: Control) -> Result<Status, Error> {
        self.health()?;
        // After an update that reached only some, each one's own count would give these weights another version.
        if let Control::Update { version: version @ None, .. } = &mut control {
            let counts: Vec<u64> = self.shared().map(|shared| lock(&shared.status).updates).collect();
            let most = counts.iter().max().filter(|most| counts.iter().any(|count| count != *most));
            *version = most.map(|most| (most + 1).to_string());
        }
        let send = |replica: &Replica| {
            let (answer, outcome) = mpsc::sync_channel(1);
            replica.step_loop.send(Command::Control(control.clone(), answer));
            outcome
        };
        let sending = lock(&self.sending);
        let outcomes: Vec<_> = self.iter().map(send).collect();
        drop(sending);
        let gone = |_| self.health().err().unwrap_or(Error::ShuttingDown);
        let outcomes: Vec<_> = outcomes.into_iter().map(|outcome| outcome.recv().map_err(gone).flatten()).collect();
        if matches!(control, Control::Update { .. }) && outcomes.iter().any(Result::is_ok) {
            self.have_other_weights.store(outcomes.iter().any(Result::is_err), Relaxed);
        }
        Ok(outcomes.into_iter().collect::<Result<Vec<_>, _>>()?.swap_remove(0))
    }
}

impl Deref for Replicas {
    type Target = [Replica];

    fn deref(&self) -> &[Replica] {
        &self.all
    }
}
