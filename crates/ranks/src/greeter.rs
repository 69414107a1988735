//! Lets in the callers that have the secret. Each is greeted on a thread of its own, so one that is no rank holds up nothing.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use tokmill_fleet::connection::{Connection, Secret};

use crate::processes::POLL;

/// The most greetings under way. Each holds a thread and three files. A rank's is quick, so the oldest makes room.
const MAX_GREETINGS: usize = 128;

/// What a caller with the secret has said, its connection, and a second handle on that.
pub type Caller<T> = (T, Connection, TcpStream);

type Greet<T> = dyn Fn(TcpStream) -> Result<(T, Connection)> + Send + Sync;

pub struct Greeter<'a, T> {
    listener: &'a TcpListener,
    greet: Arc<Greet<T>>,
    /// The streams of the greetings under way, oldest first.
    pending: VecDeque<Weak<TcpStream>>,
    post: Sender<Caller<T>>,
    callers: Receiver<Caller<T>>,
}

impl<'a, T: Send + 'static> Greeter<'a, T> {
    /// `exchange` must receive a message, which is what shows that the caller has the secret.
    pub fn new(
        listener: &'a TcpListener,
        secret: Secret,
        timeout: Duration,
        exchange: impl Fn(&mut Connection) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Self> {
        listener.set_nonblocking(true)?;
        let greet = move |stream: TcpStream| -> Result<(T, Connection)> {
            stream.set_nonblocking(false)?;
            let mut connection = Connection::open(stream, &secret, true, timeout)?;
            Ok((exchange(&mut connection)?, connection))
        };
        let (post, callers) = channel();
        Ok(Self { listener, greet: Arc::new(greet), pending: VecDeque::new(), post, callers })
    }

    /// The next caller, if one comes within [`POLL`].
    pub fn poll(&mut self) -> Option<Caller<T>> {
        if let Err(error) = self.accept() {
            tracing::warn!("a caller could not be greeted: {error}");
        }
        self.callers.recv_timeout(POLL).ok()
    }

    fn accept(&mut self) -> std::io::Result<()> {
        for _ in 0..MAX_GREETINGS {
            let (stream, address) = match self.listener.accept() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                accepted => accepted?,
            };
            self.make_room();
            let stream = Arc::new(stream);
            self.pending.push_back(Arc::downgrade(&stream));
            let (greet, post) = (self.greet.clone(), self.post.clone());
            let greet = move || {
                let (said, connection) = greet(stream.try_clone()?)?;
                anyhow::Ok((said, connection, stream.try_clone()?))
            };
            thread::Builder::new().name("greeting".into()).spawn(move || match greet() {
                Ok(caller) => drop(post.send(caller)),
                Err(error) => tracing::warn!("{address} called, but is no rank with this secret: {error:#}"),
            })?;
        }
        Ok(())
    }

    fn make_room(&mut self) {
        self.pending.retain(|stream| stream.strong_count() > 0);
        if self.pending.len() == MAX_GREETINGS
            && let Some(oldest) = self.pending.pop_front().and_then(|stream| stream.upgrade())
        {
            oldest.shutdown(Shutdown::Both).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn idle_callers_hold_up_no_rank_and_the_oldest_makes_room() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let (secret, timeout) = (Secret::random(), Duration::from_secs(600));
        let exchange = |connection: &mut Connection| connection.receiver.receive_message::<usize>();
        let mut greeter = Greeter::new(&listener, secret.clone(), timeout, exchange).unwrap();
        let mut idle = Vec::new();
        for _ in 0..MAX_GREETINGS {
            idle.push(TcpStream::connect(address).unwrap());
            greeter.accept().unwrap();
        }
        let rank = thread::spawn(move || {
            let mut connection = Connection::open(TcpStream::connect(address)?, &secret, false, timeout)?;
            connection.sender.send_message(&7).map(|()| connection)
        });
        assert_eq!((0..1000).find_map(|_| greeter.poll()).unwrap().0, 7);
        rank.join().unwrap().unwrap();
        idle[0].set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        idle[0].read_to_end(&mut Vec::new()).expect("it has been hung up on");
    }
}
