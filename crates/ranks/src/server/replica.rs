//! Sends orders to the ranks of one replica, and waits for their answers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use serde_bytes::ByteBuf;
use tokmill_fleet::connection::{self, Connection};

use super::watch::Watch;
use crate::messages::{Answer, Order, Outbox, Reply, encode, receive};
use crate::weights::OtherNode;

/// How often a wait for answers looks for a failure.
const TICK: Duration = Duration::from_millis(50);

/// A rank in its replica, and its answer.
pub type Answered = (usize, Result<Answer, String>);

/// The server's end of one rank.
pub struct Member {
    pub name: String,
    pub node: Option<OtherNode>,
    /// Locked from a `ReadSlot` until its reply.
    pub slots: Mutex<Receiver<ByteBuf>>,
    outbox: Outbox,
    heard: Arc<Heard>,
    watch: Weak<Watch>,
}

/// What its reading thread keeps up to date, and whether that is to expect the end.
#[derive(Default)]
struct Heard {
    gathers: AtomicU64,
    is_stopped: AtomicBool,
}

impl Member {
    /// Its answers go to `answers`, under its `rank`.
    pub fn new(
        name: String,
        node: Option<OtherNode>,
        Connection { sender, mut receiver }: Connection,
        (rank, answers): (usize, Sender<Answered>),
        watch: &Arc<Watch>,
    ) -> Result<Self> {
        let (post_slot, slots) = channel();
        let outbox = Outbox::new(sender, || Order::Heartbeat)?;
        let member =
            Self { name, node, slots: slots.into(), outbox, heard: Arc::default(), watch: Arc::downgrade(watch) };
        let (name, heard, watch) = (member.name.clone(), member.heard.clone(), member.watch.clone());
        thread::Builder::new().name("ranks".into()).spawn(move || {
            let failure = read_replies(&mut receiver, &heard, |answer| drop(answers.send((rank, answer))), &post_slot);
            if let Some(watch) = watch.upgrade().filter(|_| !heard.is_stopped.load(Relaxed)) {
                watch.fail(format!("{name} {failure}"));
            }
        })?;
        Ok(member)
    }

    pub fn send(&self, order: &Order) -> Result<()> {
        self.send_encoded(&encode(order))
    }

    fn send_encoded(&self, order: &[u8]) -> Result<()> {
        self.outbox.send_encoded(order).map_err(|error| match self.watch.upgrade() {
            Some(watch) => watch.fail(format!("{} has ended or hangs: {error:#}", self.name)),
            None => error,
        })
    }
}

/// Returns what has become of the rank.
fn read_replies(
    receiver: &mut connection::Receiver,
    heard: &Heard,
    post_answer: impl Fn(Result<Answer, String>),
    slots: &Sender<ByteBuf>,
) -> String {
    loop {
        match receive(receiver) {
            Ok(Reply::Heartbeat(gathers)) => heard.gathers.store(gathers, Relaxed),
            Ok(Reply::Answer(answer)) => post_answer(answer),
            Ok(Reply::Slot(page)) => drop(slots.send(page)),
            Ok(Reply::Failed(why)) => return format!("has failed: {why}"),
            Err(error) => return format!("has ended or hangs: {error:#}"),
        }
    }
}

/// Its ranks stop when it is dropped.
pub struct Replica {
    pub members: Vec<Arc<Member>>,
    pub watch: Arc<Watch>,
    pub answers: Receiver<Answered>,
    pub timeout: Duration,
}

impl Replica {
    /// To all its ranks.
    pub fn send(&self, order: &Order) -> Result<()> {
        let order = encode(order);
        self.members.iter().try_for_each(|member| member.send_encoded(&order))
    }

    /// Sends an order, and waits for each rank's answer for as long as that lives.
    pub fn ask(&mut self, order: &Order) -> Result<Vec<Answer>> {
        self.send(order)?;
        self.answers(&self.all(), false)
    }

    /// The same for an order that waits for a step.
    pub fn ask_of_step(&mut self, order: &Order) -> Result<Vec<Answer>> {
        self.send(order)?;
        self.answers(&self.all(), true)
    }

    pub fn all(&self) -> Vec<usize> {
        (0..self.members.len()).collect()
    }

    /// Those of these ranks, in their order. In a step, ranks that stop gathering have hung, even if their processes live.
    /// A rank that is alone gathers nothing, and has only the engine's deadline.
    pub fn answers(&mut self, ranks: &[usize], is_step: bool) -> Result<Vec<Answer>> {
        let mut answers: Vec<Option<Result<Answer, String>>> = self.members.iter().map(|_| None).collect();
        let gathers = |rank: usize| self.members[rank].heard.gathers.load(Relaxed);
        let mut progress = (0, Instant::now());
        // The one that has begun the fewest gathers is the one that the others wait for.
        while let Some(last) =
            ranks.iter().copied().filter(|&rank| answers[rank].is_none()).min_by_key(|&it| gathers(it))
        {
            if let Ok((rank, answer)) = self.answers.recv_timeout(TICK) {
                answers[rank] = Some(answer);
                continue;
            }
            self.watch.check()?;
            if gathers(last) != progress.0 {
                progress = (gathers(last), Instant::now());
            } else if is_step && self.members.len() > 1 && progress.1.elapsed() > self.timeout {
                let name = &self.members[last].name;
                return Err(self.watch.fail(format!("{name} hangs: it has held a step up for {:?}", self.timeout)));
            }
        }
        let of_rank = |&rank: &usize| {
            let answer = answers[rank].take().expect("all have answered");
            answer.map_err(|why| anyhow!(why)).with_context(|| self.members[rank].name.clone())
        };
        ranks.iter().map(of_rank).collect()
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.members.iter().for_each(|member| member.heard.is_stopped.store(true, Relaxed));
        self.members.iter().for_each(|member| drop(member.outbox.send(&Order::Stop)));
    }
}
