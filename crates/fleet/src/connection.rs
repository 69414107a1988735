//! A connection between two processes that have the same secret.
//!
//! Each side opens with 32 random bytes, and both derive a key for each direction from those and the secret. Every frame is
//! then a length, and a payload that AES-GCM has sealed under the frame's number. So a frame cannot be read, forged,
//! changed or replayed.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ring::aead::{AES_128_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, Tag, UnboundKey};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const SHORTEST_SECRET: usize = 16;
/// The longest frame of JSON.
const MESSAGE_BYTES: usize = 16 << 10;
/// The frames that longer data is cut into. More makes fewer system calls; fewer is still in the cache when it is sealed.
const FRAME_BYTES: usize = 256 << 10;
/// A key seals 16 GiB at most, which is well within what AES-GCM is good for.
const FRAMES_OF_A_KEY: u64 = 1 << 16;
const LENGTH_BYTES: usize = 4;
const TAG_BYTES: usize = 16;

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
    seed: [u8; 32],
    key: LessSafeKey,
    frames: u64,
}

impl Direction {
    fn new(seed: [u8; 32]) -> Self {
        let key = blake3::derive_key("tokmill frames", &seed);
        let key = UnboundKey::new(&AES_128_GCM, &key[..AES_128_GCM.key_len()]).expect("it has that length");
        Self { seed, key: LessSafeKey::new(key), frames: 0 }
    }

    /// The key and the nonce of the next frame. No two frames have both alike.
    fn next(&mut self) -> (&LessSafeKey, Nonce) {
        if self.frames == FRAMES_OF_A_KEY {
            *self = Self::new(blake3::derive_key("tokmill next seed", &self.seed));
        }
        self.frames += 1;
        let mut nonce = [0; NONCE_LEN];
        nonce[..8].copy_from_slice(&self.frames.to_le_bytes());
        (&self.key, Nonce::assume_unique_for_key(nonce))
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
            Direction::new(key.into())
        };
        let sender = Sender { stream: stream.try_clone()?, direction: from(accepted), frame: Vec::new() };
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
    /// Where each is sealed.
    frame: Vec<u8>,
}

/// The peer learns of it even while the receiving half lives on.
impl Drop for Sender {
    fn drop(&mut self) {
        self.stream.shutdown(Shutdown::Write).ok();
    }
}

impl Sender {
    fn send_frame(&mut self, payload: &[u8]) -> std::io::Result<()> {
        let Self { stream, direction, frame } = self;
        frame.clear();
        frame.extend((payload.len() as u32).to_le_bytes());
        frame.extend_from_slice(payload);
        let (key, nonce) = direction.next();
        let tag = key.seal_in_place_separate_tag(nonce, Aad::empty(), &mut frame[LENGTH_BYTES..]).expect("it is short");
        frame.extend(tag.as_ref());
        stream.write_all(frame)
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
        let mut len = [0; LENGTH_BYTES];
        let mut tag = [0; TAG_BYTES];
        fill(&mut self.stream, &mut len, deadline)?;
        let len = Some(u32::from_le_bytes(len) as usize).filter(|&len| len <= FRAME_BYTES);
        let payload = len.and_then(room).context("the peer speaks another protocol")?;
        fill(&mut self.stream, payload, deadline)?;
        fill(&mut self.stream, &mut tag, deadline)?;
        let (key, nonce) = self.direction.next();
        let opened = key.open_in_place_separate_tag(nonce, Aad::empty(), Tag::from(tag), payload, 0..);
        ensure!(opened.is_ok(), "the peer has another {}, or its data was changed", self.secret_name);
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

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::thread;

    use super::*;

    /// The side that has accepted, and the other.
    fn pair(secrets: [Secret; 2]) -> [Connection; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let calling = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let open = |stream, side: usize| Connection::open(stream, &secrets[side], side == 0, Duration::from_secs(60));
        thread::scope(|scope| {
            let caller = scope.spawn(|| open(calling, 1).unwrap());
            [open(listener.accept().unwrap().0, 0).unwrap(), caller.join().unwrap()]
        })
    }

    #[test]
    fn bytes_of_any_length_arrive_whole_across_a_change_of_key() {
        let secret = Secret::random();
        let [mut near, mut far] = pair([secret.clone(), secret]);
        near.sender.direction.frames = FRAMES_OF_A_KEY - 3;
        far.receiver.direction.frames = FRAMES_OF_A_KEY - 3;
        let messages =
            [0, 1, FRAME_BYTES, 2 * FRAME_BYTES + 7].map(|len| Vec::from_iter((0..len).map(|at| (at % 251) as u8)));
        thread::scope(|scope| {
            scope.spawn(|| messages.iter().for_each(|message| near.sender.send(message).unwrap()));
            assert!(messages.iter().all(|message| far.receiver.receive().unwrap() == *message));
        });
    }

    #[test]
    fn a_frame_is_refused_under_another_secret_or_a_second_time() {
        let [mut near, mut far] = pair([Secret::random(), Secret::random()]);
        near.sender.send(b"hello").unwrap();
        assert!(far.receiver.receive().unwrap_err().to_string().contains("another secret"));

        let secret = Secret::random();
        let [mut near, mut far] = pair([secret.clone(), secret]);
        near.sender.send(b"hello").unwrap();
        assert!(!near.sender.frame.windows(5).any(|bytes| bytes == b"hello"));
        near.sender.stream.write_all(&near.sender.frame).unwrap();
        assert_eq!(far.receiver.receive().unwrap(), b"hello");
        assert!(far.receiver.receive().is_err());
    }
}
