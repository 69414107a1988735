//! Stages that do not fit on their device together take turns there. The others' weights wait in host memory.
//!
//! Turns are given in the order of asking, so a busy stage is drained for one that waits. Nobody may ask for a turn while
//! holding one.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use anyhow::{Context, Result};
use tokio::sync::oneshot;
use tokmill_engine::{Engine, Error};
use tokmill_runtime::Encoder;

use crate::lock;

pub trait Occupant: Send {
    fn park(&self) -> Result<()>;
    fn wake(&self) -> Result<()>;
}

impl Occupant for Engine {
    fn park(&self) -> Result<()> {
        Ok(Engine::park(self)?)
    }

    fn wake(&self) -> Result<()> {
        Ok(Engine::wake(self)?)
    }
}

impl Occupant for Arc<Mutex<Box<dyn Encoder>>> {
    fn park(&self) -> Result<()> {
        lock(self).park()
    }

    fn wake(&self) -> Result<()> {
        lock(self).wake()
    }
}

/// A stage's claim on its device. By default it always has its memory.
#[derive(Clone, Debug, Default)]
pub struct Seat(Option<Link>);

#[derive(Clone, Debug)]
struct Link {
    index: usize,
    /// Bounded by the limits on open requests: each has one turn at most.
    usher: mpsc::Sender<Message>,
    is_awaited: Arc<AtomicBool>,
}

/// While it lives, its stage stays on the device.
#[derive(Debug)]
pub struct Turn(Option<Link>);

type Answer = oneshot::Sender<Result<Turn, Error>>;

/// A place in the line. Those behind it may go in as soon as it is dropped.
struct Ticket<'a> {
    link: &'a Link,
    answer: oneshot::Receiver<Result<Turn, Error>>,
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.answer.close();
        drop(self.link.usher.send(Message::Look));
    }
}

enum Message {
    Occupy(usize, Box<dyn Occupant>),
    Ask(Link, Answer),
    Leave(usize),
    /// The line may have changed.
    Look,
}

impl Seat {
    /// Parks a stage that has just been loaded, which makes room to load the next.
    pub fn occupy(&self, occupant: Box<dyn Occupant>) -> Result<()> {
        let Some(link) = &self.0 else { return Ok(()) };
        occupant.park().context("cannot park a stage in host memory")?;
        link.usher.send(Message::Occupy(link.index, occupant)).ok().context("the usher has stopped")
    }

    /// Whether its stage may be parked.
    pub fn is_shared(&self) -> bool {
        self.0.is_some()
    }

    pub async fn turn(&self) -> Result<Turn, Error> {
        let Some(link) = &self.0 else { return Ok(Turn(None)) };
        let (own, answer) = oneshot::channel();
        let mut ticket = Ticket { link, answer };
        drop(link.usher.send(Message::Ask(link.clone(), own)));
        (&mut ticket.answer).await.unwrap_or_else(|_| Err(Error::Dead("its stages no longer get turns".into())))
    }
}

impl Turn {
    /// Whether another stage waits for room.
    pub fn is_awaited(&self) -> bool {
        self.0.as_ref().is_some_and(|link| link.is_awaited.load(Relaxed))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.iter().for_each(|link| drop(link.usher.send(Message::Leave(link.index))));
    }
}

/// A seat for each stage of these sizes.
pub fn start(bytes: &[u64], budget: u64) -> Result<Vec<Seat>> {
    let ((usher, messages), is_awaited) = (mpsc::channel(), Arc::<AtomicBool>::default());
    let seat = |index| Seat(Some(Link { index, usher: usher.clone(), is_awaited: is_awaited.clone() }));
    let seats = (0..bytes.len()).map(seat).collect();
    let places = bytes.iter().map(|&bytes| Place { bytes, occupant: None, turns: 0 }).collect();
    let mut usher = Usher { budget, places, resident: Vec::new(), line: VecDeque::new() };
    thread::Builder::new().name("turns".into()).spawn(move || {
        for message in messages {
            usher.hear(message);
            is_awaited.store(!usher.line.is_empty(), Relaxed);
        }
    })?;
    Ok(seats)
}

struct Place {
    bytes: u64,
    occupant: Option<Box<dyn Occupant>>,
    turns: usize,
}

struct Usher {
    budget: u64,
    places: Vec<Place>,
    /// Those on the device, the least recently used first.
    resident: Vec<usize>,
    line: VecDeque<(Link, Answer)>,
}

impl Usher {
    fn hear(&mut self, message: Message) {
        match message {
            Message::Occupy(index, occupant) => self.places[index].occupant = Some(occupant),
            Message::Ask(link, answer) => self.line.push_back((link, answer)),
            Message::Leave(index) => self.places[index].turns -= 1,
            Message::Look => {}
        }
        self.line.retain(|(_, answer)| !answer.is_closed());
        while let Some(index) = self.line.front().map(|(link, _)| link.index).filter(|&index| self.has_room(index)) {
            let woken = self.bring(index).map_err(|error| Error::NoMemory(format!("{error:#}")));
            woken.as_ref().inspect_err(|error| tracing::error!("{error}")).ok();
            // All who wait for this stage go in together, so that one swap serves them.
            let (served, rest) = self.line.drain(..).partition(|(link, _)| link.index == index);
            self.line = rest;
            for (link, answer) in served {
                self.places[index].turns += usize::from(woken.is_ok());
                drop(answer.send(woken.clone().map(|()| Turn(Some(link)))));
            }
        }
    }

    /// Once the idle stages are parked.
    fn has_room(&self, index: usize) -> bool {
        let staying = self.places.iter().enumerate().filter(|(other, place)| *other == index || place.turns > 0);
        staying.map(|(_, place)| place.bytes).sum::<u64>() <= self.budget
    }

    fn bring(&mut self, index: usize) -> Result<()> {
        let (places, resident) = (&self.places, &mut self.resident);
        let occupant = |index: usize| places[index].occupant.as_ref().expect("only a loaded stage asks");
        if !resident.contains(&index) {
            while resident.iter().chain([&index]).map(|&index| places[index].bytes).sum::<u64>() > self.budget {
                let idle = resident.iter().position(|&other| places[other].turns == 0).expect("there is room");
                occupant(resident[idle]).park()?;
                resident.remove(idle);
            }
            occupant(index).wake()?;
        }
        resident.retain(|&other| other != index);
        resident.push(index);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use pollster::block_on;

    use super::*;

    /// It writes its name when it wakes, and the same in capitals when it is parked.
    struct Diarist(char, Arc<Mutex<String>>);

    impl Occupant for Diarist {
        fn park(&self) -> Result<()> {
            lock(&self.1).push(self.0.to_ascii_uppercase());
            Ok(())
        }

        fn wake(&self) -> Result<()> {
            anyhow::ensure!(self.0 != 'x', "the memory is taken");
            lock(&self.1).push(self.0);
            Ok(())
        }
    }

    fn seats(bytes: [u64; 4]) -> ([Seat; 4], Arc<Mutex<String>>) {
        let (seats, log) = (start(&bytes, 10).unwrap(), Arc::<Mutex<String>>::default());
        seats
            .iter()
            .zip("abcx".chars())
            .for_each(|(seat, name)| seat.occupy(Box::new(Diarist(name, log.clone()))).unwrap());
        assert_eq!(std::mem::take(&mut *lock(&log)), "ABCX");
        (seats.try_into().unwrap(), log)
    }

    /// It has joined the line.
    fn ask(seat: &Seat) -> impl Future<Output = Result<Turn, Error>> + Unpin {
        let mut turn = Box::pin(seat.turn());
        assert!(turn.as_mut().now_or_never().is_none());
        turn
    }

    #[test]
    fn the_stage_that_has_been_idle_longest_is_parked() {
        let ([a, b, c, _], log) = seats([4, 4, 4, 1]);
        [&a, &b, &a, &c, &a, &b].iter().for_each(|seat| drop(block_on(seat.turn()).unwrap()));
        assert_eq!(*lock(&log), "abBcCb");
    }

    #[test]
    fn a_busy_stage_drains_for_one_that_waits_and_one_swap_serves_all_who_wait() {
        let ([a, b, ..], log) = seats([6, 6, 1, 1]);
        let first = block_on(a.turn()).unwrap();
        let [other, mut later, another] = [&b, &a, &b].map(ask);
        while !first.is_awaited() {
            thread::yield_now();
        }
        assert_eq!(*lock(&log), "a");
        drop(first);
        let turns = [other, another].map(|turn| block_on(turn).unwrap());
        assert!((&mut later).now_or_never().is_none());
        drop(turns);
        block_on(later).unwrap();
        assert_eq!(*lock(&log), "aAbBa");
    }

    #[test]
    fn a_request_that_leaves_the_line_lets_in_those_behind_it() {
        let ([a, b, ..], _) = seats([6, 6, 1, 1]);
        let _running = block_on(a.turn()).unwrap();
        let [gone, behind] = [&b, &a].map(ask);
        drop(gone);
        assert!(block_on(behind).is_ok());
    }

    #[test]
    fn nothing_is_swapped_for_a_request_that_has_gone_and_a_failed_wake_fails_only_its_own() {
        let ([a, b, _, x], log) = seats([6, 6, 1, 1]);
        let first = block_on(a.turn()).unwrap();
        drop(ask(&b));
        drop(first);
        assert_eq!(block_on(x.turn()).unwrap_err(), Error::NoMemory("the memory is taken".into()));
        block_on(a.turn()).unwrap();
        assert_eq!(*lock(&log), "a");
    }
}
