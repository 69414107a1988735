//! Runs a program without KV, on its caller's thread and a pool of others.

use anyhow::{Result, ensure};
use tokmill_program::{Extent, Program, Value};
use tokmill_runtime::{Encoder, Fusion, PageId, Precision, Tensor};

use super::batch::{Batch, ItemBatch};
use super::cache::{Cache, PageLayout};
use super::machine::Machine;
use super::profiler::Profiler;
use crate::compile::lower::{Lowered, lower};
use crate::compile::weights::Weights;
use crate::kernels::paths::Kernels;
use crate::ops::workers::Workers;

/// An encoder that has no memory yet.
pub struct LoweredEncoder {
    lowered: Lowered,
    page: PageLayout,
    pages: usize,
    largest: Extent,
    output: Value,
    fusion: Fusion,
}

impl LoweredEncoder {
    pub fn new(program: &Program, largest: &Extent, fusion: Fusion, kernels: Kernels) -> Self {
        let lowered =
            lower(program, Weights::new(program, Precision::Auto, kernels), fusion, &[], |origin| largest.rows(origin));
        let (page, pages) = PageLayout::of_encoder(program, largest);
        Self { lowered, page, pages, largest: largest.clone(), output: program.output(), fusion }
    }

    pub fn bytes(&self) -> u64 {
        (Machine::bytes(&self.lowered) + self.pages * self.page.bytes()) as u64
    }

    pub fn load(self, mut workers: Workers) -> Result<CpuEncoder> {
        Ok(CpuEncoder {
            machine: Machine::load(self.lowered, Cache::new(self.page, self.pages)?, &mut workers)?,
            workers,
            pages: (0..self.pages as u32).map(PageId).collect(),
            largest: self.largest,
            output: self.output,
            fusion: self.fusion,
        })
    }
}

pub struct CpuEncoder {
    machine: Machine,
    workers: Workers,
    pages: Vec<PageId>,
    largest: Extent,
    output: Value,
    fusion: Fusion,
}

impl Encoder for CpuEncoder {
    fn run(&mut self, items: &[Vec<Tensor>]) -> Result<Vec<Vec<f32>>> {
        let extent = Tensor::extent(items, &self.largest);
        ensure!(self.largest.holds(&extent), "a batch is past the limits");
        let batch = Batch::Items(ItemBatch { items, extent: &extent, pages: &self.pages });
        self.machine.run(&mut self.workers, &batch, &mut Profiler::default(), None)?;

        let output = self.machine.output();
        let items = batch.items().ranges(self.output).into_iter();
        Ok(items.map(|rows| rows.flat_map(|row| output.row(row)).copied().collect()).collect())
    }

    fn load_weights(&mut self, program: &Program) -> Result<()> {
        let new = LoweredEncoder::new(program, &self.largest, self.fusion, self.workers.kernels);
        self.machine.replace_weights(new.lowered, &mut self.workers)
    }
}
