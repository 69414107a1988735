//! The prefill worker's part: it keeps leases until they are used or expire, and serves their pages.

use std::collections::HashMap;
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use tokmill_engine::Lease;

use crate::peers::{Peers, fresh_name};
use crate::wire::{Answer, Greeting, Wire};

/// How often leases are checked for their age.
const TICK: Duration = Duration::from_millis(250);

/// By name: each with the digest of its prompt, and when it expires.
#[derive(Default)]
pub(crate) struct Leases(Mutex<HashMap<String, (Lease, String, Instant)>>);

impl Leases {
    fn all(&self) -> MutexGuard<'_, HashMap<String, (Lease, String, Instant)>> {
        self.0.lock().expect("no holder panics")
    }

    pub fn add(&self, lease: Lease, prompt: String, lasts: Duration) -> String {
        let name = fresh_name();
        self.all().insert(name.clone(), (lease, prompt, Instant::now() + lasts));
        name
    }

    pub fn expire(&self) {
        loop {
            std::thread::sleep(TICK);
            self.all().retain(|_, (.., expires)| Instant::now() < *expires);
        }
    }
}

impl Peers {
    pub(crate) fn listen(self: &Arc<Self>, listener: &TcpListener) {
        loop {
            let Ok((stream, _)) = listener.accept() else {
                // The process is out of files for now.
                std::thread::sleep(TICK);
                continue;
            };
            self.spawn("kv-lend", |peers| {
                if let Err(error) = peers.serve(stream) {
                    tracing::warn!("pages were not lent: {error:#}");
                }
            });
        }
    }

    fn serve(&self, stream: TcpStream) -> Result<()> {
        let mut wire = Wire::open(stream, &self.settings.key, true, self.settings.timeout)?;
        wire.say(&self.id)?;
        // A borrower that was looking for another worker hangs up here.
        let Ok(greeting) = wire.hear() else { return Ok(()) };
        let lent = self.claim(&greeting).and_then(|lease| self.lend(&lease, &mut wire));
        lent.inspect_err(|error| _ = wire.say(&Answer::Err(format!("{error:#}"))))
    }

    /// A lease serves one connection, and ends with it.
    fn claim(&self, greeting: &Greeting) -> Result<Lease> {
        let (lease, prompt, _) =
            self.leases.all().remove(&greeting.lease).context("the lease has expired or been used")?;
        for (name, own) in self.identity().parts() {
            let theirs = greeting.identity.iter().find(|(other, _)| *other == name).map_or("", |(_, value)| value);
            ensure!(theirs == own, "its {name} is {own:?}, and the borrower's {theirs:?}");
        }
        ensure!(prompt == greeting.prompt, "the lease is for another prompt or cache_salt");
        Ok(lease)
    }

    fn lend(&self, lease: &Lease, wire: &mut Wire) -> Result<()> {
        wire.say(&Answer::Ok(0))?;
        let mut page = vec![0; self.identity().page_bytes];
        // The borrower hangs up when it has what it needs.
        while let Ok(pages) = wire.hear::<Range<usize>>() {
            let loan =
                lease.borrow(pages, self.settings.timeout).ok_or_else(|| anyhow!("it no longer has the pages"))?;
            wire.say(&Answer::Ok(loan.pages()))?;
            for index in 0..loan.pages() {
                loan.read(index, &mut page);
                wire.send(&page)?;
            }
        }
        Ok(())
    }
}
