//! What the server and a rank say to each other.
//!
//! The server opens with its [`Terms`], and the rank answers with a [`Hello`]. Both are JSON, so that any release can read
//! them. After that, [`Order`]s go one way and [`Reply`]s the other, in MessagePack.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokmill_fleet::connection::{Receiver, Sender};
use tokmill_program::{Adapter, Head, Program, TokenId};
use tokmill_runtime::{AdapterSlot, Mask, Moves, Options, Parts, Pick, Slot, Step, Verdict};

use crate::layout::Layout;

/// How often each side shows that it lives.
const HEARTBEAT: Duration = Duration::from_millis(250);

/// What the server and each rank must have alike, by name.
#[derive(Serialize, Deserialize)]
pub struct Terms(Vec<(String, String)>);

impl Terms {
    pub fn new(layout: &Layout, platform: &str) -> Self {
        let terms = [("release", env!("CARGO_PKG_VERSION")), ("platform", platform), ("layout", &layout.to_string())];
        Self(terms.map(|(name, value)| (name.into(), value.into())).into())
    }

    /// These are the server's.
    pub fn check(&self, of_rank: &Self, rank: &str) -> Result<()> {
        for ((name, own), (_, theirs)) in self.0.iter().zip(&of_rank.0) {
            ensure!(own == theirs, "the server's {name} is {own:?}, but that of {rank} is {theirs:?}; make them alike");
        }
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub terms: Terms,
    pub number: usize,
    /// Where it waits for the other ranks of its replica.
    pub address: SocketAddr,
    /// Where it has the model and any drafter.
    pub folders: Vec<PathBuf>,
}

/// Most are a call of the rank's runner. The rank carries them out in order.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Heartbeat,
    /// The address of each rank of its replica. The answer is [`Answer::Kernels`].
    Meet(Vec<SocketAddr>),
    /// One comes for each weight of the next order that has programs, before it.
    Weight(Source),
    Compile(Program, Box<Options>),
    Forward(Step),
    Drafts,
    Sample(Vec<Mask>),
    Wait,
    Profile(bool),
    AddSlots(usize),
    StartMoves(Moves),
    HasMoved,
    StartAdapterLoad(AdapterSlot, Arc<Adapter>),
    HasLoadedAdapter,
    Sleep {
        park: bool,
    },
    Wake(Parts),
    CheckWeights(Program),
    LoadWeights(Program),
    LoadHead(Box<Head>, Program),
    MemoryInUse,
    /// These two do not wait for earlier orders.
    ReadSlot(Slot),
    WriteSlot(Slot, ByteBuf),
    Stop,
}

/// Where a rank gets a weight's bytes.
#[derive(Serialize, Deserialize)]
pub enum Source {
    /// From a file on its own node. If that is not the server's, they must have this hash.
    File(PathBuf, Option<[u8; 32]>),
    /// They were worked out, and are in no file.
    Bytes(ByteBuf),
    /// They are those of an earlier weight, by its index.
    Earlier(usize),
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// With the number of gathers that it has begun.
    Heartbeat(u64),
    /// To the latest order that has an answer. After an error, the runner is as its trait says.
    Answer(Result<Answer, String>),
    Slot(ByteBuf),
    /// Its last word.
    Failed(String),
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Done,
    Kernels(String),
    Count(u64),
    Ended(bool),
    Drafts(Vec<Vec<TokenId>>),
    /// Each kernel has its name, start and duration.
    Step {
        picks: Vec<Pick>,
        verdicts: Vec<Verdict>,
        kernels: Vec<(String, Duration, Duration)>,
    },
    Slots {
        count: usize,
        page_bytes: usize,
    },
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec(message).expect("a message is plain data")
}

pub fn receive<T: DeserializeOwned>(receiver: &mut Receiver) -> Result<T> {
    Ok(rmp_serde::from_slice(&receiver.receive()?)?)
}

/// The sending half of a connection, for any thread.
#[derive(Clone)]
pub struct Outbox(Arc<Mutex<Sender>>);

impl Outbox {
    /// For as long as it lives, it also sends what `heartbeat` gives.
    pub fn new<T: Serialize>(sender: Sender, heartbeat: impl Fn() -> T + Send + 'static) -> Result<Self> {
        let outbox = Self(Arc::new(Mutex::new(sender)));
        let weak = Arc::downgrade(&outbox.0);
        thread::Builder::new().name("heartbeat".into()).spawn(move || {
            while weak.upgrade().is_some_and(|sender| Self(sender).send(&heartbeat()).is_ok()) {
                thread::sleep(HEARTBEAT);
            }
        })?;
        Ok(outbox)
    }

    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        self.send_encoded(&encode(message))
    }

    pub fn send_encoded(&self, message: &[u8]) -> Result<()> {
        self.0.lock().expect("no send panics").send(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_of_another_release_is_refused_with_both_releases() {
        let [server, mut rank] = [(); 2].map(|()| Terms::new(&Layout::default(), "cpu"));
        assert!(server.check(&rank, "rank 3").is_ok());
        rank.0[0].1 = "0.0.1".into();
        let error = server.check(&rank, "rank 3").unwrap_err().to_string();
        assert!(
            ["release", env!("CARGO_PKG_VERSION"), "rank 3", "0.0.1"].iter().all(|it| error.contains(it)),
            "{error}"
        );
    }
}
