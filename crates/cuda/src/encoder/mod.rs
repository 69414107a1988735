//! Programs without KV. `lower` turns one into steps over buffers, and `pass` lists their launches for a batch.
//!
//! Batches differ in size and their kernels are long, so there are no graphs.

mod buffers;
mod chain;
mod lower;
mod pass;

use std::sync::Arc;
use std::thread;

use anyhow::{Result, ensure};
use tokmill_program::{Extent, Program};
use tokmill_runtime::{Encoder, Parts, Tensor};

use self::lower::Plan;
use self::pass::Pass;
use crate::driver::{Gpu, Pinned, Stream};
use crate::kernels::Kernels;
use crate::launch::Target;
use crate::load;
use crate::residence::Residence;

pub struct CudaEncoder {
    stream: Stream,
    kernels: Kernels,
    plan: Plan,
    largest: Extent,
    tables: Pinned<u32>,
    memory: Residence,
}

/// The bytes of the weights, of the buffers, and of attention's pages.
pub fn sizes(target: Target, program: &Program, largest: &Extent) -> Result<[u64; 3]> {
    Ok(Plan::new(program, largest, target, [0; 3])?.0.ends)
}

#[cfg(test)]
pub fn every_launch(target: Target, program: &Program, largest: &Extent) -> Vec<crate::launch::Launch> {
    Pass::new(&Plan::new(program, largest, target, [0; 3]).unwrap().0, largest).every_launch()
}

impl CudaEncoder {
    pub fn new(gpu: &Arc<Gpu>, target: Target, program: &Program, largest: &Extent) -> Result<Self> {
        let stream = Stream::new(gpu)?;
        let memory = Residence::new(&stream, sizes(target, program, largest)?)?;
        let (plan, transfers) = Plan::new(program, largest, target, memory.addresses())?;
        let launches = Pass::new(&plan, largest).every_launch();
        let kernels = thread::scope(|scope| {
            let kernels = scope.spawn(move || Kernels::load(gpu, target, launches));
            load::load(gpu, target, &transfers.matrices)?;
            kernels.join().expect("a start-up thread panicked")
        })?;
        transfers.vectors.iter().try_for_each(|(to, values)| stream.upload(*to, values))?;
        stream.wait()?;
        Ok(Self {
            tables: Pinned::new(gpu, plan.table_words)?,
            stream,
            kernels,
            plan,
            largest: largest.clone(),
            memory,
        })
    }
}

impl Encoder for CudaEncoder {
    fn run(&mut self, items: &[Vec<Tensor>]) -> Result<Vec<Vec<f32>>> {
        let (Self { stream, plan, .. }, extent) = (&*self, Tensor::extent(items, &self.largest));
        ensure!(self.largest.holds(&extent), "a batch is past the limits");
        stream.gpu().bind()?;
        for (index, input) in plan.inputs.iter().enumerate() {
            let Some(mut to) = input.map(|buffer| plan.buffers[buffer].plain()) else { continue };
            for values in items.iter().map(|item| &item[index].values).filter(|values| !values.is_empty()) {
                stream.upload(to, values)?;
                to = to.at(values.len());
            }
        }
        let (stream, plan) = (&self.stream, &self.plan);
        let pass = Pass::new(plan, &extent);
        stream.copy(plan.tables, self.tables.ptr(), pass.write_tables(&mut self.tables))?;
        pass.runs.iter().try_for_each(|launches| self.kernels.run(stream, launches))?;

        let result = &plan.buffers[plan.result];
        let starts = extent.starts(result.rows);
        let item = |rows: &[usize]| {
            stream.download(result.plain().at(rows[0] * result.width), (rows[1] - rows[0]) * result.width)
        };
        starts.windows(2).map(item).collect()
    }

    fn park(&mut self) -> Result<()> {
        self.stream.gpu().bind()?;
        self.memory.sleep(true, &self.stream)
    }

    fn wake(&mut self) -> Result<()> {
        self.stream.gpu().bind()?;
        self.memory.wake(Parts { weights: true, kv: true }, &self.stream)
    }
}
