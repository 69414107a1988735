//! What a rank's process does. One thread reads the server's orders, and so notices at once when that has gone. Another,
//! the `worker`, carries them out. The `mesh` links it to the other ranks of its replica.

mod mesh;
mod worker;

use std::net::{TcpListener, TcpStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use serde_bytes::ByteBuf;
use tokmill_fleet::connection::{Connection, Receiver};
use tokmill_runtime::{Platform, Slots};

use self::worker::Worker;
use crate::layout::{Assignment, JOIN_TIMEOUT};
use crate::messages::{Hello, Order, Outbox, Reply, Terms, receive};

/// How often it calls a server that is not there yet.
const RETRY: Duration = Duration::from_millis(200);

/// What the threads have in common.
#[derive(Default)]
struct Shared {
    gathers: AtomicU64,
    slots: OnceLock<Arc<dyn Slots>>,
    /// The worker's.
    failure: OnceLock<String>,
}

/// Serves until the server stops it, or has gone. The worker may still be stuck then, so the process should exit.
pub fn run_rank(platform: &'static dyn Platform, assignment: Assignment) -> Result<()> {
    let name = assignment.layout.name(assignment.number);
    let (Connection { sender, mut receiver }, listener) =
        join(&assignment).with_context(|| format!("{name} cannot join"))?;
    let shared = Arc::new(Shared::default());
    let counted = shared.clone();
    let outbox = Outbox::new(sender, move || Reply::Heartbeat(counted.gathers.load(Relaxed)))?;

    let (orders, inbox) = channel();
    let mut worker = Worker::new(platform, assignment, outbox.clone(), shared.clone());
    let (last_word, failed) = (outbox.clone(), shared.clone());
    thread::Builder::new().name("rank".into()).spawn(move || {
        let outcome = catch_unwind(AssertUnwindSafe(|| worker.run(&listener, &inbox)));
        if let Err(error) = outcome.unwrap_or_else(|_| Err(anyhow!("it panicked"))) {
            last_word.send(&Reply::Failed(failed.failure.get_or_init(|| format!("{error:#}")).clone())).ok();
            // Its links stay open until the server hangs up, so that no other rank takes it for the one that is lost.
            inbox.iter().for_each(drop);
        }
    })?;

    read_orders(&mut receiver, &orders, &outbox, &shared).map_err(|error| match shared.failure.get() {
        Some(failure) => anyhow!("{name} has failed: {failure}"),
        None => error.context(format!("{name} has lost the server, whose log says why")),
    })
}

/// Returns its connection to the server, and where the other ranks will call.
fn join(Assignment { number, layout, platform, secret, folders }: &Assignment) -> Result<(Connection, TcpListener)> {
    let (host, port) = &layout.nodes.master;
    let began = Instant::now();
    let stream = loop {
        match TcpStream::connect((host.as_str(), *port)) {
            // The first node listens before it starts its own ranks.
            Err(_) if layout.nodes.own > 0 && began.elapsed() < JOIN_TIMEOUT => thread::sleep(RETRY),
            outcome => break outcome.with_context(|| format!("no server answers at {host}:{port}"))?,
        }
    };
    let listener = TcpListener::bind((stream.local_addr()?.ip(), 0))?;
    let mut connection = Connection::open(stream, secret, false, layout.timeout)?;
    let of_server: Terms = connection.receiver.receive_message()?;
    let terms = Terms::new(layout, platform);
    let hello = Hello { terms, number: *number, address: listener.local_addr()?, folders: folders.clone() };
    connection.sender.send_message(&hello)?;
    of_server.check(&hello.terms, &layout.name(*number))?;
    Ok((connection, listener))
}

fn read_orders(receiver: &mut Receiver, worker: &Sender<Order>, outbox: &Outbox, shared: &Shared) -> Result<()> {
    let slots = || shared.slots.get().context("there are no slots");
    loop {
        match receive(receiver)? {
            Order::Heartbeat => {}
            Order::Stop => return Ok(()),
            Order::ReadSlot(slot) => {
                let mut page = vec![0; slots()?.page_bytes()];
                slots()?.read(slot, &mut page);
                outbox.send(&Reply::Slot(ByteBuf::from(page)))?;
            }
            Order::WriteSlot(slot, page) => slots()?.write(slot, &page),
            // A worker that has ended has told the server.
            order => drop(worker.send(order)),
        }
    }
}
