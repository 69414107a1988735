//! What other threads send the step loop.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::mpsc::{Sender, SyncSender};
use std::time::Instant;

use tokio::sync::oneshot;
use tokmill_scheduler::Job;

use super::trace::Trace;
use crate::error::Error;
use crate::guided::Guide;
use crate::state::{Control, Status, Ticket};
use crate::transfer::{Fetch, Transfer};

/// A request that is ready to be scheduled.
pub(crate) struct Submission {
    pub ticket: Ticket,
    pub job: Arc<Job>,
    pub priority: i64,
    pub n: usize,
    pub prompt_len: usize,
    pub prefix_caching: bool,
    /// One for each choice, or none.
    pub guides: Vec<Guide>,
    pub arrived: Instant,
    /// Where to ask for the prompt's pages, until its first step.
    pub source: Option<Sender<Fetch>>,
    pub hold: Option<Arc<dyn Debug + Send + Sync>>,
}

pub(super) type Answer = SyncSender<Result<Status, Error>>;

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
