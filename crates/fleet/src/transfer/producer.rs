//! The prefill worker's part: it keeps leases until they are used or expire, and serves their pages.

use std::collections::HashMap;
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use tokmill_engine::Lease;

use super::messages::{Answer, Greeting};
use super::worker::{Worker, random_name};
use crate::connection::Connection;

/// How often leases are checked for their age.
const TICK: Duration = Duration::from_millis(250);

/// A lease serves the connections of one consumer, and ends with the last of them.
struct Granted {
    /// Until the first connection takes it.
    unclaimed: Option<Arc<Lease>>,
    lease: Weak<Lease>,
    /// A hash of the prompt and its salt.
    prompt: String,
    expires: Instant,
}

pub(super) struct Producer {
    worker: Arc<Worker>,
    /// By name.
    leases: Mutex<HashMap<String, Granted>>,
}

impl Producer {
    pub fn new(worker: Arc<Worker>) -> Self {
        Self { worker, leases: Mutex::default() }
    }

    /// Its threads last as long as the process.
    pub fn start(self: &Arc<Self>, listener: TcpListener) {
        let producer = self.clone();
        self.worker.spawn("kv-listen", move || producer.listen(&listener));
        let producer = self.clone();
        self.worker.spawn("kv-leases", move || producer.expire_leases());
    }

    /// Returns the lease's name.
    pub fn grant(&self, lease: Lease, prompt: String) -> String {
        let name = random_name();
        let expires = Instant::now() + self.worker.settings.lease;
        let lease = Arc::new(lease);
        let granted = Granted { lease: Arc::downgrade(&lease), unclaimed: Some(lease), prompt, expires };
        self.leases().insert(name.clone(), granted);
        name
    }

    fn leases(&self) -> MutexGuard<'_, HashMap<String, Granted>> {
        self.leases.lock().expect("no holder panics")
    }

    fn expire_leases(&self) {
        loop {
            std::thread::sleep(TICK);
            self.leases().retain(|_, granted| Instant::now() < granted.expires);
        }
    }

    fn listen(self: &Arc<Self>, listener: &TcpListener) {
        loop {
            let Ok((stream, _)) = listener.accept() else {
                // The process is out of files for now.
                std::thread::sleep(TICK);
                continue;
            };
            let producer = self.clone();
            self.worker.spawn("kv-lend", move || {
                if let Err(error) = producer.serve(stream) {
                    tracing::warn!("pages were not lent: {error:#}");
                }
            });
        }
    }

    fn serve(&self, stream: TcpStream) -> Result<()> {
        let mut connection =
            Connection::open(stream, &self.worker.settings.secret, true, self.worker.settings.timeout)?;
        connection.sender.send_message(&self.worker.id)?;
        // A consumer that was looking for another worker hangs up here.
        let Ok(greeting) = connection.receiver.receive_message() else { return Ok(()) };
        let lent = self.claim(&greeting).and_then(|lease| self.lend(&lease, &mut connection));
        if let Err(error) = &lent {
            connection.sender.send_message(&Answer::Err(format!("{error:#}"))).ok();
        }
        lent
    }

    fn claim(&self, greeting: &Greeting) -> Result<Arc<Lease>> {
        let take = |granted: &mut Granted| {
            let lease = granted.unclaimed.take().or_else(|| granted.lease.upgrade());
            lease.map(|lease| (lease, granted.prompt.clone()))
        };
        let claimed = self.leases().get_mut(&greeting.lease).and_then(take);
        let (lease, prompt) = claimed.context("the lease has expired or been used")?;
        for (name, own) in lease.identity().parts() {
            let theirs = greeting.identity.iter().find(|(other, _)| *other == name).map_or("", |(_, value)| value);
            ensure!(theirs == own, "its {name} is {own:?}, and the borrower's {theirs:?}");
        }
        ensure!(prompt == greeting.prompt, "the lease is for another prompt or cache_salt");
        Ok(lease)
    }

    fn lend(&self, lease: &Lease, connection: &mut Connection) -> Result<()> {
        connection.sender.send_message(&Answer::Ok(0))?;
        let mut page = vec![0; self.worker.identity().page_bytes];
        // The consumer hangs up when it has what it needs.
        while let Ok(pages) = connection.receiver.receive_message::<Range<usize>>() {
            let loan = lease
                .borrow(pages, self.worker.settings.timeout)
                .ok_or_else(|| anyhow!("it no longer has the pages"))?;
            connection.sender.send_message(&Answer::Ok(loan.pages()))?;
            for index in 0..loan.pages() {
                loan.read(index, &mut page);
                connection.sender.send(&page)?;
            }
        }
        Ok(())
    }
}
