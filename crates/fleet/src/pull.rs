//! The decode worker's part: it finds the lender among its peers, and fetches the pages that its engine asks for.

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, channel};
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use tokmill_engine::Fetch;

use crate::peers::Peers;
use crate::wire::{Greeting, Wire};

impl Peers {
    /// On any failure the fetches are dropped, and the engine computes the rest.
    pub(crate) fn pull(self: &Arc<Self>, lender: &str, lease: String, prompt: String, fetches: &Receiver<Fetch>) {
        // The engine asks once the request has room. If it needs nothing, the lender is still told, to end the lease.
        let (first, began) = (fetches.recv().ok(), Instant::now());
        let is_needed = first.is_some();
        let identity = self.identity().parts().into_iter().map(|(name, value)| (name.into(), value)).collect();
        let pulled = self.find(lender).and_then(|mut wire| {
            wire.say(&Greeting { lease, prompt, identity })?;
            wire.answer()?;
            let (mut pages, mut took) = (0, began.elapsed());
            for fetch in first.into_iter().chain(fetches) {
                pages += fetch.pages.len();
                self.fetch(fetch, &mut wire)?;
                took = began.elapsed();
            }
            Ok((pages, took))
        });
        match pulled {
            _ if !is_needed => {}
            Ok((pages, took)) => {
                let (bytes, ms) = (pages * self.identity().page_bytes, took.as_millis() as u64);
                tracing::info!(pages, bytes, ms, "pages fetched");
            }
            Err(error) => {
                self.failures.fetch_add(1, Relaxed);
                tracing::warn!("a prompt is computed here, as its pages did not come: {error:#}");
            }
        }
    }

    fn fetch(&self, mut fetch: Fetch, wire: &mut Wire) -> Result<()> {
        let mut room = vec![0; self.identity().page_bytes];
        while !fetch.pages.is_empty() {
            wire.say(&fetch.pages)?;
            let count = wire.answer()?;
            ensure!((1..=fetch.pages.len()).contains(&count), "the peer offered {count} pages");
            for _ in 0..count {
                ensure!(wire.receive(&mut room)?.len() == room.len(), "the peer sent a short page");
                fetch.push(&room);
            }
        }
        Ok(())
    }

    /// Calls the address where that worker was last met, or else all of them at once. A name may have many.
    fn find(self: &Arc<Self>, lender: &str) -> Result<Wire> {
        let mut errors = Vec::new();
        let resolve =
            |peer: &String| peer.to_socket_addrs().map_err(|error| errors.push(format!("{peer}: {error}"))).ok();
        let addresses: Vec<SocketAddr> = self.settings.peers.iter().filter_map(resolve).flatten().collect();
        let mut known = self.known.lock().expect("no holder panics");
        known.retain(|address, _| addresses.contains(address));
        let last_met = known.iter().find(|(_, id)| *id == lender).map(|(&address, _)| vec![address]);
        drop(known);

        let (answer, answers) = channel();
        for address in last_met.unwrap_or(addresses) {
            let answer = answer.clone();
            self.spawn("kv-find", move |peers| _ = answer.send((address, peers.call(address))));
        }
        drop(answer);
        for (address, called) in answers {
            match called {
                Ok((id, wire)) if id == lender => return Ok(wire),
                Ok(_) => errors.push(format!("{address} is another worker")),
                Err(error) => errors.push(format!("{address}: {error:#}")),
            }
        }
        Err(anyhow!("no configured peer is the worker that computed them ({})", errors.join("; ")))
    }

    fn call(&self, address: SocketAddr) -> Result<(String, Wire)> {
        let stream = TcpStream::connect_timeout(&address, self.settings.timeout)?;
        let mut wire = Wire::open(stream, &self.settings.key, false, self.settings.timeout)?;
        let id: String = wire.hear()?;
        self.known.lock().expect("no holder panics").insert(address, id.clone());
        Ok((id, wire))
    }
}
