//! An encoder that few requests need. Its share of the device is set aside at the start, and it loads on first use.

use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};
use tokmill_engine::Error;
use tokmill_program::{Extent, Program};
use tokmill_runtime::{Encoder, Platform, Tensor};

use super::{Allocation, PlannedEncoder, compile};
use crate::execution::{Residency, Stage, Work};
use crate::threads::lock;

/// Gives a deferred stage its encoder.
pub struct Loader {
    name: &'static str,
    platform: &'static dyn Platform,
    capacity: Extent,
    encoder: Arc<Mutex<Box<dyn Encoder>>>,
    residency: Residency,
}

struct NotLoaded;

impl Encoder for NotLoaded {
    fn run(&mut self, _: &[Vec<Tensor>]) -> Result<Vec<Vec<f32>>> {
        bail!("it got work before it was loaded")
    }
}

impl PlannedEncoder<'static> {
    /// The stage must get no work until the loader has succeeded.
    pub fn defer<W: Work>(self, allocation: &Allocation) -> Result<(Stage<W>, Loader)> {
        let Self { index, name, platform, capacity, .. } = self;
        let stage = allocation.start_stage(index, name, Box::new(NotLoaded), capacity.clone())?;
        let residency = allocation.shares[&index].residency.clone();
        let loader = Loader { name, platform, capacity, encoder: stage.encoder.clone(), residency };
        Ok((stage, loader))
    }
}

impl Loader {
    /// `program` has the ops and shapes of the one that was planned. It blocks, and may be tried again after an error.
    pub fn load(&self, program: &Program) -> Result<(), Error> {
        let _on_device = pollster::block_on(self.residency.acquire())?;
        let encoder = compile(self.name, self.platform, program, &self.capacity).map_err(|error| {
            tracing::error!("{error:#}");
            Error::NoMemory(error.to_string())
        })?;
        *lock(&self.encoder) = encoder;
        Ok(())
    }
}
