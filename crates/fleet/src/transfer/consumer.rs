//! The decode worker's part: it finds the producer among its peers, and fetches the pages that its engine asks for.

use std::collections::HashMap;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use tokmill_engine::Fetch;

use super::messages::{Answer, Greeting};
use super::worker::Worker;
use crate::connection::Connection;

/// One TCP stream keeps one core busy at each end, and no more. So a large transfer has up to this many, its *lanes*.
const MAX_LANES: usize = 8;
/// The least that is worth opening another for.
const LANE_BYTES: usize = 4 << 20;

pub(super) struct Consumer {
    worker: Arc<Worker>,
    /// The worker that last answered at each address.
    known: Mutex<HashMap<SocketAddr, String>>,
    failures: AtomicU64,
}

impl Consumer {
    pub fn new(worker: Arc<Worker>) -> Self {
        Self { worker, known: Mutex::default(), failures: AtomicU64::new(0) }
    }

    pub fn failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }

    /// On any failure the fetches are dropped, and the engine computes the rest.
    pub fn pull(self: &Arc<Self>, producer: &str, lease: String, prompt: String, fetches: &Receiver<Fetch>) {
        // The engine asks once the request has buffer. If it needs nothing, the producer is still told, to end the lease.
        let first = fetches.recv().ok();
        let began = Instant::now();
        let is_needed = first.is_some();
        // Replicas take new weights one by one, so it is the identity of the one that asks which counts.
        let identity = first.as_ref().map_or(self.worker.identity(), Fetch::identity);
        let identity = identity.parts().into_iter().map(|(name, value)| (name.into(), value)).collect();
        let greeting = Greeting { lease, prompt, identity };
        let pulled = self.find(producer).and_then(|(address, connection)| {
            let mut lanes = vec![greet(connection, &greeting)?];
            let mut pages = 0;
            let mut took = began.elapsed();
            for fetch in first.into_iter().chain(fetches) {
                let wanted = self.lanes_for(fetch.pages.len()).saturating_sub(lanes.len());
                let another = |_| self.call(address).and_then(|(_, connection)| greet(connection, &greeting)).ok();
                lanes.extend((0..wanted).map_while(another));
                pages += fetch.pages.len();
                self.fetch(fetch, &mut lanes)?;
                took = began.elapsed();
            }
            Ok((pages, took))
        });
        match pulled {
            _ if !is_needed => {}
            Ok((pages, took)) => {
                let bytes = pages * self.worker.identity().page_bytes;
                let ms = took.as_millis() as u64;
                tracing::info!(pages, bytes, ms, "pages fetched");
            }
            Err(error) => {
                self.failures.fetch_add(1, Relaxed);
                tracing::warn!("a prompt is computed here, as its pages did not come: {error:#}");
            }
        }
    }

    fn lanes_for(&self, pages: usize) -> usize {
        (pages * self.worker.identity().page_bytes / LANE_BYTES).clamp(1, MAX_LANES.min(pages))
    }

    /// Each lane brings one run of the pages, on a thread of its own.
    fn fetch(&self, fetch: Fetch, lanes: &mut [Connection]) -> Result<()> {
        let count = lanes.len();
        let start = |lane: usize| fetch.pages.start + lane * fetch.pages.len() / count;
        thread::scope(|scope| {
            let mut threads = Vec::new();
            for (index, lane) in lanes.iter_mut().enumerate() {
                let (fetch, run) = (&fetch, start(index)..start(index + 1));
                let builder = thread::Builder::new().name("kv-lane".into());
                threads.push(builder.spawn_scoped(scope, move || self.fetch_run(fetch, run, lane))?);
            }
            threads.into_iter().try_for_each(|thread| thread.join().expect("no lane panics"))
        })
    }

    fn fetch_run(&self, fetch: &Fetch, mut pages: Range<usize>, lane: &mut Connection) -> Result<()> {
        let mut buffer = vec![0; self.worker.identity().page_bytes];
        while !pages.is_empty() {
            lane.sender.send_message(&pages)?;
            let count = receive_answer(lane)?;
            ensure!((1..=pages.len()).contains(&count), "the peer offered {count} pages");
            for number in pages.by_ref().take(count) {
                ensure!(lane.receiver.receive_into(&mut buffer)? == buffer.len(), "the peer sent a short page");
                fetch.write(number, &buffer);
            }
        }
        Ok(())
    }

    /// Calls the address where that worker was last met, or else all of them at once. A name may have many.
    fn find(self: &Arc<Self>, producer: &str) -> Result<(SocketAddr, Connection)> {
        let mut errors = Vec::new();
        let resolve =
            |peer: &String| peer.to_socket_addrs().map_err(|error| errors.push(format!("{peer}: {error}"))).ok();
        let addresses: Vec<SocketAddr> = self.worker.settings.peers.iter().filter_map(resolve).flatten().collect();
        let mut known = self.known.lock().expect("no holder panics");
        known.retain(|address, _| addresses.contains(address));
        let last_met = known.iter().find(|(_, id)| *id == producer).map(|(&address, _)| vec![address]);
        drop(known);

        let (answer, answers) = channel();
        for address in last_met.unwrap_or(addresses) {
            let answer = answer.clone();
            let consumer = self.clone();
            self.worker.spawn("kv-find", move || drop(answer.send((address, consumer.call(address)))));
        }
        drop(answer);
        for (address, called) in answers {
            match called {
                Ok((id, connection)) if id == producer => return Ok((address, connection)),
                Ok(_) => errors.push(format!("{address} is another worker")),
                Err(error) => errors.push(format!("{address}: {error:#}")),
            }
        }
        Err(anyhow!("no configured peer is the worker that computed them ({})", errors.join("; ")))
    }

    fn call(&self, address: SocketAddr) -> Result<(String, Connection)> {
        let stream = TcpStream::connect_timeout(&address, self.worker.settings.timeout)?;
        let mut connection =
            Connection::open(stream, &self.worker.settings.secret, false, self.worker.settings.timeout)?;
        let id: String = connection.receiver.receive_message()?;
        self.known.lock().expect("no holder panics").insert(address, id.clone());
        Ok((id, connection))
    }
}

fn greet(mut connection: Connection, greeting: &Greeting) -> Result<Connection> {
    connection.sender.send_message(greeting)?;
    receive_answer(&mut connection).map(|_| connection)
}

fn receive_answer(connection: &mut Connection) -> Result<usize> {
    connection.receiver.receive_message::<Answer>()?.map_err(|why| anyhow!("the peer refused: {why}"))
}
