//! A connection between two workers that have the same secret.
//!
//! Each side opens with 32 random bytes, and both derive the connection's key from those and the secret. Every frame is
//! then a length, a payload, and a keyed BLAKE3 hash of the payload, its sender and its number. So a frame cannot be
//! forged, changed or replayed. It is not hidden.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The longest frame that is not a page.
const MESSAGE_BYTES: usize = 16 << 10;

/// What the consumer says first. The producer answers with an [`Answer`] of 0.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub lease: String,
    /// A hash of the prompt and its salt.
    pub prompt: String,
    /// Everything that decides a page's bytes, by name.
    pub identity: Vec<(String, String)>,
}

/// After that, the consumer sends ranges of pages. The answer to each is how many frames of one page follow.
pub type Answer = Result<usize, String>;

pub fn random_bytes() -> [u8; 32] {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).expect("the system gives random bytes");
    bytes
}

pub struct Connection {
    stream: TcpStream,
    key: [u8; 32],
    is_producer: bool,
    /// Frames so far, both ways. The two sides take turns.
    frames: u64,
    /// How long a frame may take to come.
    timeout: Duration,
}

impl Connection {
    pub fn open(stream: TcpStream, secret: &[u8; 32], is_producer: bool, timeout: Duration) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(timeout))?;
        let mut connection = Self { stream, key: *secret, is_producer, frames: 0, timeout };
        // The producer's opening goes first, so the peer's overwrites one copy of our own.
        let mut openings = [random_bytes(); 2];
        connection.stream.write_all(&openings[0])?;
        connection.fill(&mut openings[usize::from(is_producer)], Instant::now() + timeout)?;
        connection.key = blake3::keyed_hash(secret, openings.as_flattened()).into();
        Ok(connection)
    }

    fn mac(&mut self, from_producer: bool, payload: &[u8]) -> blake3::Hash {
        self.frames += 1;
        let mut hasher = blake3::Hasher::new_keyed(&self.key);
        hasher.update(payload).update(&self.frames.to_le_bytes()).update(&[from_producer.into()]).finalize()
    }

    /// Unlike a timeout for each read, the deadline also ends a trickle.
    fn fill(&mut self, mut bytes: &mut [u8], deadline: Instant) -> Result<()> {
        while !bytes.is_empty() {
            let left = deadline.checked_duration_since(Instant::now()).context("the peer took too long")?;
            self.stream.set_read_timeout(Some(left))?;
            let count = self.stream.read(bytes).context("the peer took too long, or broke off")?;
            ensure!(count > 0, "the peer hung up");
            bytes = &mut bytes[count..];
        }
        Ok(())
    }

    pub fn send(&mut self, payload: &[u8]) -> Result<()> {
        let mac = self.mac(self.is_producer, payload);
        let parts = [&(payload.len() as u32).to_le_bytes(), payload, mac.as_bytes()];
        Ok(parts.iter().try_for_each(|part| self.stream.write_all(part))?)
    }

    /// The next frame, which must fit `buffer`.
    pub fn receive<'a>(&mut self, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
        let deadline = Instant::now() + self.timeout;
        let mut len = [0; 4];
        let mut mac = [0; 32];
        self.fill(&mut len, deadline)?;
        let payload = buffer.get_mut(..u32::from_le_bytes(len) as usize).context("the peer speaks another protocol")?;
        self.fill(payload, deadline)?;
        self.fill(&mut mac, deadline)?;
        ensure!(
            self.mac(!self.is_producer, payload) == mac,
            "the peer has another TOKMILL_KV_SECRET, or its data was changed"
        );
        Ok(payload)
    }

    pub fn send_message(&mut self, message: &impl Serialize) -> Result<()> {
        self.send(&serde_json::to_vec(message)?)
    }

    pub fn receive_message<T: DeserializeOwned>(&mut self) -> Result<T> {
        Ok(serde_json::from_slice(self.receive(&mut [0; MESSAGE_BYTES])?)?)
    }

    pub fn receive_answer(&mut self) -> Result<usize> {
        self.receive_message::<Answer>()?.map_err(|why| anyhow!("the peer refused: {why}"))
    }
}
