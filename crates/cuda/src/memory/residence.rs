//! The runner's ranges of device memory: giving them back, and taking them again.

use anyhow::{Context, Result};
use tokmill_runtime::{Parts, gib};

use super::WideBits;
use crate::abi::Ptr;
use crate::driver::{Pinned, Reserved, Stream};
use crate::launch::Addresses;

/// The weights that kernels read from host memory. They stay there during a sleep.
pub struct Offloaded(Pinned<u8>);

impl Offloaded {
    /// It starts as zeros.
    pub fn new(stream: &Stream, bytes: u64) -> Result<Self> {
        let memory = Pinned::new(stream.gpu(), bytes as usize)
            .with_context(|| format!("the host cannot pin {} of weights; lower --cpu-offload-gb", gib(bytes)))?;
        stream.zero(memory.ptr(), memory.len())?;
        stream.wait()?;
        tracing::info!("host memory: weights {}", gib(bytes));
        Ok(Self(memory))
    }
}

/// A range that may be parked in host memory during a sleep.
struct Range {
    memory: Reserved,
    /// Kept for good, since pinning it and freeing it each take far longer than the copy.
    parking: Option<Pinned<u8>>,
    /// That holds its present contents.
    is_parked: bool,
}

impl Range {
    fn new(stream: &Stream, bytes: u64) -> Result<Self> {
        Ok(Self { memory: Reserved::new(stream.gpu(), bytes)?, parking: None, is_parked: false })
    }

    fn park(&mut self, stream: &Stream) -> Result<()> {
        if !self.is_parked {
            let (from, bytes) = (Ptr::new(self.memory.address()), self.memory.bytes());
            let pin = || Pinned::new(stream.gpu(), bytes).context("the host has no room to park the weights");
            let parking = self.parking.take().map_or_else(pin, Ok)?;
            stream.copy(self.parking.insert(parking).ptr(), from, bytes)?;
            self.is_parked = true;
        }
        Ok(())
    }

    /// With what was parked, or else zeros.
    fn fill(&self, stream: &Stream) -> Result<()> {
        let (to, bytes) = (Ptr::new(self.memory.address()), self.memory.bytes());
        match self.parking.as_ref().filter(|_| self.is_parked) {
            Some(parking) => stream.copy(to, parking.ptr(), bytes),
            None => stream.zero(to, bytes),
        }
    }
}

pub struct Residence {
    weights: Range,
    scratch: Range,
    pool: Range,
    /// The weights of a draft head. No checkpoint brings them back, so every sleep parks them.
    head: Option<Range>,
    wide_bits: WideBits,
}

impl Residence {
    /// With the bytes of the weights, the scratch and the KV pool, and of any draft head.
    pub fn new(stream: &Stream, bytes: [u64; 3], head: Option<u64>) -> Result<Self> {
        let [weights, scratch, pool] = bytes.map(|bytes| Range::new(stream, bytes));
        let head = head.map(|bytes| Range::new(stream, bytes)).transpose()?;
        let wide_bits = WideBits::default();
        let mut residence = Self { weights: weights?, scratch: scratch?, pool: pool?, head, wide_bits };
        residence.wake(Parts { weights: true, kv: true }, stream).map(|()| residence)
    }

    pub fn addresses(&self) -> [u64; 3] {
        [&self.weights, &self.scratch, &self.pool].map(|range| range.memory.address())
    }

    /// As a decoder's layout takes them.
    pub fn addresses_with(&self, offloaded: Option<&Offloaded>) -> Addresses {
        let [weights, scratch, pool] = self.addresses();
        let head = self.head.as_ref().map_or(0, |head| head.memory.address());
        Addresses { weights, scratch, pool, offloaded: offloaded.map_or(0, |memory| memory.0.ptr().0), head }
    }

    pub fn weights_changed(&mut self) {
        self.weights.is_parked = false;
    }

    pub fn head_changed(&mut self) {
        self.head.iter_mut().for_each(|head| head.is_parked = false);
    }

    /// Those of the present weights, in place of any earlier ones.
    pub fn keep(&mut self, wide_bits: WideBits) {
        self.wide_bits = wide_bits;
    }

    pub fn sleep(&mut self, park: bool, stream: &Stream) -> Result<()> {
        self.head.iter_mut().try_for_each(|head| head.park(stream))?;
        if park {
            self.weights.park(stream)?;
        } else {
            self.weights.is_parked = false;
        }
        stream.wait()?;
        self.ranges(Parts { weights: true, kv: true }).try_for_each(|range| range.memory.release())
    }

    /// Takes all that is asked for, or nothing. What it takes is zero, or what was parked.
    pub fn wake(&mut self, parts: Parts, stream: &Stream) -> Result<()> {
        let mut missing: Vec<_> = self.ranges(parts).filter(|range| !range.memory.is_backed()).collect();
        if let Err(error) = missing.iter_mut().try_for_each(|range| range.memory.back()) {
            missing.iter_mut().try_for_each(|range| range.memory.release())?;
            let needed: usize = missing.iter().map(|range| range.memory.bytes()).sum();
            let (needed, free) = (gib(needed as u64), gib(stream.gpu().memory()?.0));
            return Err(error.context(format!("it needs {needed} of device memory, and {free} is free")));
        }
        missing.iter().try_for_each(|range| range.fill(stream))?;
        stream.wait()
    }

    fn ranges(&mut self, parts: Parts) -> impl Iterator<Item = &mut Range> {
        let weights = [&mut self.weights].into_iter().chain(&mut self.head).filter(move |_| parts.weights);
        weights.chain([&mut self.scratch, &mut self.pool].into_iter().filter(move |_| parts.kv))
    }
}
