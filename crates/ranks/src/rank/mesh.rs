//! A connection between every two ranks of a replica.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Context, Result};
use tokmill_fleet::connection::{Connection, Sender};
use tokmill_runtime::Peers;

use super::Shared;
use crate::greeter::Greeter;
use crate::layout::Assignment;

pub(super) struct Mesh {
    /// By rank, without its own.
    others: Mutex<Vec<Link>>,
    rank: usize,
    shared: Arc<Shared>,
}

struct Link {
    name: String,
    sender: Sender,
    /// A thread fills it, so that two ranks can send each other more than their sockets hold.
    inbox: Receiver<Result<Vec<u8>>>,
}

impl Mesh {
    /// It calls the ranks before its own, and is called by those after.
    pub fn connect(
        Assignment { number, layout, secret, .. }: &Assignment,
        listener: &TcpListener,
        addresses: &[SocketAddr],
        shared: Arc<Shared>,
    ) -> Result<Self> {
        let rank = number % layout.ranks;
        let name = |other: usize| layout.name(number - rank + other);
        let mut connections = Vec::new();
        for (other, address) in addresses[..rank].iter().enumerate() {
            let call = || {
                let stream = TcpStream::connect_timeout(address, layout.timeout)?;
                let mut connection = Connection::open(stream, secret, false, layout.timeout)?;
                connection.sender.send_message(&rank).map(|()| connection)
            };
            connections.push((other, call().with_context(|| format!("cannot reach {} at {address}", name(other)))?));
        }
        let mut greeter = Greeter::new(listener, secret.clone(), layout.timeout, |it| it.receiver.receive_message())?;
        while connections.len() < layout.ranks - 1 {
            connections.extend(greeter.poll().map(|(other, connection, _)| (other, connection)));
        }
        connections.sort_by_key(|(other, _)| *other);
        let others = connections.into_iter().map(|(other, connection)| Link::new(name(other), connection));
        Ok(Self { others: Mutex::new(others.collect::<Result<_>>()?), rank, shared })
    }
}

impl Link {
    fn new(name: String, Connection { sender, mut receiver }: Connection) -> Result<Self> {
        // It is silent between steps. The server tells whether it has hung.
        receiver.timeout = None;
        let (post, inbox) = channel();
        thread::Builder::new().name("mesh".into()).spawn(move || {
            loop {
                let received = receiver.receive();
                let has_failed = received.is_err();
                if post.send(received).is_err() || has_failed {
                    return;
                }
            }
        })?;
        Ok(Self { name, sender, inbox })
    }
}

impl Peers for Mesh {
    fn all_gather(&self, own: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.shared.gathers.fetch_add(1, Relaxed);
        let mut others = self.others.lock().expect("no gather panics");
        for Link { name, sender, .. } in others.iter_mut() {
            sender.send(&own).with_context(|| format!("it has lost {name}"))?;
        }
        let mut all = Vec::new();
        for Link { name, inbox, .. } in others.iter() {
            all.push(inbox.recv().map_err(Into::into).flatten().with_context(|| format!("it has lost {name}"))?);
        }
        all.insert(self.rank, own);
        Ok(all)
    }
}
