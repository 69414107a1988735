//! Ends every rank when one fails. No step can finish without all of a replica's, and a server that has lost a replica is
//! better started again than left short.

use std::net::{Shutdown, TcpStream};
use std::sync::{Mutex, MutexGuard};

use anyhow::{Error, Result, anyhow};

use crate::processes::Processes;

pub type Report = Box<dyn FnOnce(String) + Send>;

/// Over the ranks of all replicas. Those of this node are killed when it is dropped.
pub struct Watch(Mutex<State>);

struct State {
    processes: Processes,
    streams: Vec<TcpStream>,
    reports: Vec<Report>,
    failure: Option<String>,
}

impl Watch {
    pub fn new(processes: Processes) -> Self {
        Self(Mutex::new(State { processes, streams: Vec::new(), reports: Vec::new(), failure: None }))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no holder panics")
    }

    pub fn add(&self, stream: TcpStream) {
        self.lock().streams.push(stream);
    }

    pub fn on_failure(&self, report: Report) {
        let mut state = self.lock();
        match state.failure.clone() {
            Some(failure) => report(failure),
            None => state.reports.push(report),
        }
    }

    /// Returns the first failure, of which later ones are the effects.
    pub fn fail(&self, failure: String) -> Error {
        let mut state = self.lock();
        let failure = state.failure.get_or_insert(failure).clone();
        state.processes.kill();
        // A rank on another node ends when its connection does.
        state.streams.drain(..).for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
        state.reports.drain(..).for_each(|report| report(failure.clone()));
        anyhow!(failure)
    }

    pub fn check(&self) -> Result<()> {
        self.lock().failure.clone().map_or(Ok(()), |failure| Err(anyhow!(failure)))
    }

    /// The same, and also for a process that has ended before it called.
    pub fn check_processes(&self) -> Result<()> {
        self.check()?;
        self.lock().processes.are_running().map(drop)
    }
}
