//! What the handles, the step loop and the watchdog all see: which requests are open, and whether the engine lives.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::control::Status;
use super::mailbox::{Mailbox, Message};
use super::stats::Stats;
use crate::error::{Error, lock};

/// A full queue holds this many choices for each request, on average. Each takes memory, and costs its client no bytes.
const CHOICES_PER_REQUEST: usize = 8;

#[derive(Default)]
pub(crate) struct State {
    /// Why new requests are refused.
    pub refusal: Option<Error>,
    /// They are refused while it sleeps too, and from when it is told to.
    pub is_asleep: bool,
    /// Each open request's id and mailbox, which lives as long as its reader.
    pub open: HashMap<u64, (String, Weak<Mailbox>)>,
}

#[derive(Default)]
pub(crate) struct Shared {
    /// Watchers are woken when the refusal changes, and when the last open request closes.
    pub state: watch::Sender<State>,
    pub stats: Mutex<Stats>,
    pub status: Mutex<Status>,
    /// The unfinished choices of all open requests, wherever they are.
    pub choices: AtomicUsize,
    /// When the step loop last came round. `None` while it has nothing to do.
    pub progress: Mutex<Option<Instant>>,
}

impl Shared {
    pub fn new(status: Status) -> Self {
        Self { status: status.into(), ..Self::default() }
    }

    fn has_room(&self, state: &State, limit: usize) -> bool {
        state.open.len() < limit && self.choices.load(Relaxed) / CHOICES_PER_REQUEST < limit
    }

    /// Whether [`Self::open`] would refuse a request for want of room.
    pub fn is_full(&self, limit: usize) -> bool {
        !self.has_room(&self.state.borrow(), limit)
    }

    /// Opens a request, unless `limit` are open already, or [`CHOICES_PER_REQUEST`] times as many choices.
    pub fn open(
        self: &Arc<Self>,
        number: u64,
        id: String,
        mailbox: &Arc<Mailbox>,
        choices: usize,
        limit: usize,
    ) -> Result<Ticket, Error> {
        let mut outcome = Err(Error::Overloaded);
        self.state.send_if_modified(|state| {
            if let Some(refusal) = &state.refusal {
                outcome = Err(refusal.clone());
            } else if state.is_asleep {
                outcome = Err(Error::Asleep);
            } else if self.has_room(state, limit) {
                self.choices.fetch_add(choices, Relaxed);
                state.open.insert(number, (id, Arc::downgrade(mailbox)));
                outcome = Ok(());
            }
            false
        });
        outcome.map(|()| Ticket { number, mailbox: Arc::downgrade(mailbox), choices, shared: self.clone() })
    }

    /// Refuses new requests. Death is final, and outranks any other reason.
    pub fn refuse(&self, error: Error) {
        self.state.send_modify(|state| {
            if !matches!(state.refusal, Some(Error::Dead(_))) {
                state.refusal = Some(error);
            }
        });
    }

    /// Refuses new requests and fails the open ones, without the step loop's help.
    pub fn fail_all(&self, error: Error) {
        self.refuse(error.clone());
        self.state.send_modify(|state| {
            for mailbox in state.open.drain().filter_map(|(_, (_, mailbox))| mailbox.upgrade()) {
                mailbox.fail(error.clone());
            }
        });
    }

    /// Ends the streams of the open requests whose ids are chosen. Returns their numbers, for the step loop to cancel.
    pub fn abort(&self, is_chosen: impl Fn(&str) -> bool) -> Vec<u64> {
        let state = self.state.borrow();
        let chosen = state.open.iter().filter(|(_, (id, _))| is_chosen(id));
        let chosen: Vec<_> = chosen.filter_map(|(&number, (_, mailbox))| Some((number, mailbox.upgrade()?))).collect();
        drop(state);
        for (_, mailbox) in &chosen {
            mailbox.post(Message::Aborted);
            mailbox.accept();
        }
        chosen.into_iter().map(|(number, _)| number).collect()
    }

    /// Why new requests are refused, if they are for good.
    pub fn health(&self) -> Result<(), Error> {
        self.state.borrow().refusal.clone().map_or(Ok(()), Err)
    }

    pub fn die(&self, cause: String) {
        let error = Error::Dead(cause);
        // A runner may report its failure, and also return it.
        if self.health().as_ref() != Err(&error) {
            tracing::error!("{error}");
        }
        self.fail_all(error);
    }

    /// Resolves once it has died, and all open requests have been failed.
    pub async fn dead(&self) -> Error {
        let mut state = self.state.subscribe();
        state.wait_for(|state| matches!(state.refusal, Some(Error::Dead(_))) && state.open.is_empty()).await.ok();
        self.health().expect_err("death is final")
    }

    /// Declares the engine dead if a step outlasts `deadline`. Returns then, or when the step loop drops `alive`.
    pub fn watch(&self, deadline: Duration, alive: &Receiver<()>) {
        loop {
            let busy = lock(&self.progress).map_or(Duration::ZERO, |since| since.elapsed());
            let Some(left) = deadline.checked_sub(busy) else {
                return self.die(format!("a step did not finish within {deadline:?}"));
            };
            if alive.recv_timeout(left) == Err(RecvTimeoutError::Disconnected) {
                return;
            }
        }
    }
}

/// A request is open for as long as its ticket lives.
pub(crate) struct Ticket {
    /// Counts up in order of arrival.
    pub number: u64,
    pub mailbox: Weak<Mailbox>,
    choices: usize,
    shared: Arc<Shared>,
}

impl Ticket {
    /// Returns whether that was the last choice.
    pub fn finish_choice(&mut self) -> bool {
        self.shared.choices.fetch_sub(1, Relaxed);
        self.choices -= 1;
        self.choices == 0
    }

    pub fn is_abandoned(&self) -> bool {
        self.mailbox.strong_count() == 0
    }

    /// Closes the request, and then tells its reader.
    pub fn fail(self, error: Error) {
        let mailbox = self.mailbox.upgrade();
        drop(self);
        if let Some(mailbox) = mailbox {
            mailbox.fail(error);
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.shared.choices.fetch_sub(self.choices, Relaxed);
        self.shared.state.send_if_modified(|state| state.open.remove(&self.number).is_some() && state.open.is_empty());
    }
}
