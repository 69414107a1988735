//! Carries back the logits themselves, for the rows that ask.

use anyhow::Result;
use tokmill_runtime::{Pick, Rows, Span};

use super::rows::HostRow;
use crate::abi::SampleArgs;
use crate::driver::{Pinned, Stream};

#[derive(Default)]
pub struct LogitReports {
    /// It only grows, since freeing pinned memory waits for the device.
    memory: Option<Pinned<f32>>,
    /// The draws whose logits lie there, in order.
    draws: Vec<usize>,
    vocab: usize,
}

impl LogitReports {
    /// Starts the copies that follow a step's forward pass.
    pub fn copy(&mut self, spans: &[Span], rows: &[HostRow], sampler: &SampleArgs, stream: &Stream) -> Result<()> {
        let asking = Rows::picks(spans).enumerate().filter(|(_, (row, _))| rows[row.0 as usize].wants_logits);
        self.draws = asking.map(|(draw, _)| draw).collect();
        self.vocab = sampler.vocab as usize;
        let len = self.draws.len() * self.vocab;
        if len == 0 {
            return Ok(());
        }
        let large_enough = self.memory.take().filter(|memory| memory.len() >= len);
        let memory = large_enough.map_or_else(|| Pinned::new(stream.gpu(), len.next_power_of_two()), Ok)?;
        let to = self.memory.insert(memory).ptr();
        for (index, draw) in self.draws.iter().enumerate() {
            stream.copy(to.at(index * self.vocab), sampler.logits.at(draw * sampler.stride as usize), self.vocab)?;
        }
        Ok(())
    }

    /// Adds them to the picks of their step, which has ended.
    pub fn read(&self, picks: &mut [Pick]) {
        let Some(memory) = &self.memory else { return };
        for (index, &draw) in self.draws.iter().enumerate() {
            if let Some(pick) = picks.get_mut(draw).filter(|pick| !pick.corrupted) {
                pick.logits = memory.read(index * self.vocab..(index + 1) * self.vocab);
            }
        }
    }
}
