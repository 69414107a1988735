//! The runner's three ranges of device memory: giving them back, and taking them again.

use anyhow::{Context, Result};
use tokmill_runtime::{Parts, gib};

use super::WideBits;
use crate::abi::Ptr;
use crate::driver::{Pinned, Reserved, Stream};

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

pub struct Residence {
    /// Weights, scratch and the KV pool.
    ranges: [Reserved; 3],
    /// Kept for good, since pinning it and freeing it each take far longer than the copy.
    parking: Option<Pinned<u8>>,
    /// It holds the present weights.
    is_parked: bool,
    wide_bits: WideBits,
}

impl Residence {
    pub fn new(stream: &Stream, bytes: [u64; 3]) -> Result<Self> {
        let [weights, scratch, pool] = bytes.map(|bytes| Reserved::new(stream.gpu(), bytes));
        let mut residence = Self {
            ranges: [weights?, scratch?, pool?],
            parking: None,
            is_parked: false,
            wide_bits: WideBits::default(),
        };
        residence.wake(Parts { weights: true, kv: true }, stream).map(|()| residence)
    }

    pub fn addresses(&self) -> [u64; 3] {
        self.ranges.each_ref().map(Reserved::address)
    }

    /// As a decoder's layout takes them.
    pub fn addresses_with(&self, offloaded: Option<&Offloaded>) -> [u64; 4] {
        let [weights, scratch, pool] = self.addresses();
        [weights, scratch, pool, offloaded.map_or(0, |memory| memory.0.ptr().0)]
    }

    pub fn weights_changed(&mut self) {
        self.is_parked = false;
    }

    /// Those of the present weights, in place of any earlier ones.
    pub fn keep(&mut self, wide_bits: WideBits) {
        self.wide_bits = wide_bits;
    }

    pub fn sleep(&mut self, park: bool, stream: &Stream) -> Result<()> {
        let weights = &self.ranges[0];
        if !park {
            self.is_parked = false;
        } else if !self.is_parked {
            let pin = || Pinned::new(stream.gpu(), weights.bytes()).context("the host has no room to park the weights");
            let parking = self.parking.take().map_or_else(pin, Ok)?;
            stream.copy(self.parking.insert(parking).ptr(), Ptr::new(weights.address()), weights.bytes())?;
            self.is_parked = true;
        }
        stream.wait()?;
        self.ranges.iter_mut().try_for_each(Reserved::release)
    }

    /// Takes all that is asked for, or nothing. What it takes is zero, or the parked weights.
    pub fn wake(&mut self, parts: Parts, stream: &Stream) -> Result<()> {
        let wanted = [parts.weights, parts.kv, parts.kv];
        let missing: Vec<usize> = (0..3).filter(|&index| wanted[index] && !self.ranges[index].is_backed()).collect();
        if let Err(error) = missing.iter().try_for_each(|&index| self.ranges[index].back()) {
            missing.iter().try_for_each(|&index| self.ranges[index].release())?;
            let needed: usize = missing.iter().map(|&index| self.ranges[index].bytes()).sum();
            let (needed, free) = (gib(needed as u64), gib(stream.gpu().memory()?.0));
            return Err(error.context(format!("it needs {needed} of device memory, and {free} is free")));
        }
        for index in missing {
            let (to, bytes) = (Ptr::new(self.ranges[index].address()), self.ranges[index].bytes());
            match self.parking.as_ref().filter(|_| index == 0 && self.is_parked) {
                Some(parking) => stream.copy(to, parking.ptr(), bytes)?,
                None => stream.zero(to, bytes)?,
            }
        }
        stream.wait()
    }
}
