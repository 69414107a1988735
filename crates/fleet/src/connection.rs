//! A connection between two processes that have the same secret.
//!
//! Each side opens with 32 random bytes, and both derive the connection's key from those and the secret. Every frame is
//! then a length, a payload, and a keyed BLAKE3 hash of the payload, its sender and its number. So a frame cannot be
//! forged, changed or replayed. It is not hidden.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const SHORTEST_SECRET: usize = 16;
/// The longest frame of JSON.
const MESSAGE_BYTES: usize = 16 << 10;
/// The frames that longer data is cut into. More makes fewer system calls; fewer is still in the cache when it is hashed.
const FRAME_BYTES: usize = 256 << 10;

pub fn random_bytes() -> [u8; 32] {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).expect("the system gives random bytes");
    bytes
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Secret {
    pub(crate) key: [u8; 32],
    /// For messages.
    pub(crate) name: String,
}

impl Secret {
    /// The one in an environment variable, which `flag` needs.
    pub fn read(variable: &str, flag: &str) -> Result<Self> {
        let text = std::env::var(variable).unwrap_or_default();
        // A secret that was read from a file often ends with a newline.
        let text = text.trim();
        ensure!(
            text.len() >= SHORTEST_SECRET,
            "{flag} needs {variable}: the same {SHORTEST_SECRET} or more characters on every worker"
        );
        let key = blake3::derive_key("tokmill connections", &[variable.as_bytes(), b"=", text.as_bytes()].concat());
        Ok(Self { key, name: variable.into() })
    }

    pub fn random() -> Self {
        Self { key: random_bytes(), name: "secret".into() }
    }
}

/// Its halves can go to different threads.
pub struct Connection {
    pub sender: Sender,
    pub receiver: Receiver,
}

/// The frames that go one way.
struct Direction {
    key: [u8; 32],
    frames: u64,
}

impl Direction {
    fn next_mac(&mut self, payload: &[u8]) -> blake3::Hash {
        self.frames += 1;
        blake3::Hasher::new_keyed(&self.key).update(payload).update(&self.frames.to_le_bytes()).finalize()
    }
}

impl Connection {
    /// One side has `accepted` the stream, and the other has not. `timeout` is how long a frame may take.
    pub fn open(mut stream: TcpStream, secret: &Secret, accepted: bool, timeout: Duration) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(timeout))?;
        // The acceptor's opening goes first, so the peer's overwrites one copy of our own.
        let mut openings = [random_bytes(); 2];
        stream.write_all(&openings[0])?;
        fill(&mut stream, &mut openings[usize::from(accepted)], Some(Instant::now() + timeout))?;
        let from = |acceptor: bool| {
            let key = blake3::keyed_hash(&secret.key, &[openings.as_flattened(), &[acceptor.into()]].concat());
            Direction { key: key.into(), frames: 0 }
        };
        let sender = Sender { stream: stream.try_clone()?, direction: from(accepted) };
        let secret_name = secret.name.clone();
        Ok(Self {
            sender,
            receiver: Receiver { stream, direction: from(!accepted), timeout: Some(timeout), secret_name },
        })
    }
}

pub struct Sender {
    stream: TcpStream,
    direction: Direction,
}

/// The peer learns of it even while the receiving half lives on.
impl Drop for Sender {
    fn drop(&mut self) {
        self.stream.shutdown(Shutdown::Write).ok();
    }
}

impl Sender {
    fn send_frame(&mut self, payload: &[u8]) -> io::Result<()> {
        let len = (payload.len() as u32).to_le_bytes();
        let mac = self.direction.next_mac(payload);
        let mut parts = [&len, payload, mac.as_bytes()].map(IoSlice::new);
        let mut rest = &mut parts[..];
        while !rest.is_empty() {
            match self.stream.write_vectored(rest) {
                Ok(written) => IoSlice::advance_slices(&mut rest, written),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Bytes of any length. Only the last of their frames is short.
    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        let (frames, last) = bytes.as_chunks::<FRAME_BYTES>();
        let sent = frames.iter().try_for_each(|frame| self.send_frame(frame)).and_then(|()| self.send_frame(last));
        sent.context("the peer took too long, or broke off")
    }

    /// A short one, in JSON, which any release can read.
    pub fn send_message(&mut self, message: &impl Serialize) -> Result<()> {
        self.send(&serde_json::to_vec(message)?)
    }
}

pub struct Receiver {
    stream: TcpStream,
    direction: Direction,
    /// How long a frame may take to come.
    pub timeout: Option<Duration>,
    secret_name: String,
}

impl Receiver {
    /// `room` gives the place for a payload of so many bytes. Returns whether more frames follow.
    fn receive_frame<'a>(&mut self, room: impl FnOnce(usize) -> Option<&'a mut [u8]>) -> Result<bool> {
        let deadline = self.timeout.map(|timeout| Instant::now() + timeout);
        let mut len = [0; 4];
        let mut mac = [0; 32];
        fill(&mut self.stream, &mut len, deadline)?;
        let len = Some(u32::from_le_bytes(len) as usize).filter(|&len| len <= FRAME_BYTES);
        let payload = len.and_then(room).context("the peer speaks another protocol")?;
        fill(&mut self.stream, payload, deadline)?;
        fill(&mut self.stream, &mut mac, deadline)?;
        let name = &self.secret_name;
        ensure!(self.direction.next_mac(payload) == mac, "the peer has another {name}, or its data was changed");
        Ok(payload.len() == FRAME_BYTES)
    }

    /// What the peer sent next, which must fit `buffer`. Returns its length.
    pub fn receive_into(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let capacity = buffer.len();
        let mut rest = buffer;
        while self.receive_frame(|len| rest.split_off_mut(..len))? {}
        Ok(capacity - rest.len())
    }

    /// The same, of any length.
    pub fn receive(&mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        loop {
            let (start, bytes_so_far) = (bytes.len(), &mut bytes);
            let room = move |len| {
                let bytes = bytes_so_far;
                bytes.resize(start + len, 0);
                Some(&mut bytes[start..])
            };
            if !self.receive_frame(room)? {
                return Ok(bytes);
            }
        }
    }

    pub fn receive_message<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut buffer = [0; MESSAGE_BYTES];
        let len = self.receive_into(&mut buffer)?;
        Ok(serde_json::from_slice(&buffer[..len])?)
    }
}

/// Unlike a timeout for each read, the deadline also ends a trickle.
fn fill(stream: &mut TcpStream, mut bytes: &mut [u8], deadline: Option<Instant>) -> Result<()> {
    const TOO_LONG: &str = "the peer took too long";
    while !bytes.is_empty() {
        let left = deadline.map(|deadline| deadline.checked_duration_since(Instant::now()).context(TOO_LONG));
        stream.set_read_timeout(left.transpose()?)?;
        match stream.read(bytes) {
            Ok(0) => bail!("the peer hung up"),
            Ok(count) => bytes = &mut bytes[count..],
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => bail!(TOO_LONG),
            Err(error) => return Err(error).context("the peer broke off"),
        }
    }
    Ok(())
}
