//! Runs a program without KV, a batch at a time.

use std::sync::Arc;

use anyhow::{Result, ensure};
use tokmill_program::{Extent, Program};
use tokmill_runtime::{Encoder, Fusion, Parts, Tensor};

use crate::abi::Target;
use crate::driver::{Gpu, Kernels, Pinned, Stream};
use crate::launch::EncoderLayout;
use crate::lower::Transfers;
use crate::memory::{Residence, load, load_with_kernels};

pub struct CudaEncoder {
    stream: Stream,
    kernels: Kernels,
    layout: EncoderLayout,
    largest: Extent,
    fusion: Fusion,
    tables: Pinned<u32>,
    memory: Residence,
}

impl CudaEncoder {
    pub fn new(gpu: &Arc<Gpu>, target: Target, program: &Program, largest: &Extent, fusion: Fusion) -> Result<Self> {
        let lay_out = |starts| EncoderLayout::new(program, largest, fusion, target, starts);
        let stream = Stream::new(gpu)?;
        let mut memory = Residence::new(&stream, lay_out([0; 3])?.0.ends)?;
        let (layout, transfers) = lay_out(memory.addresses())?;
        let (wide_bits, kernels) = load_with_kernels(gpu, target, &transfers.matrices, layout.every_launch(largest))?;
        memory.keep(wide_bits);
        transfers.vectors.iter().try_for_each(|(to, values)| stream.upload(*to, values))?;
        stream.wait()?;
        let tables = Pinned::new(gpu, layout.table_words)?;
        Ok(Self { stream, kernels, layout, largest: largest.clone(), fusion, tables, memory })
    }

    /// What fills its memory with other weights, if they are placed like its own.
    fn transfers(&self, program: &Program) -> Result<Transfers> {
        let plan = &self.layout.plan;
        let (new, transfers) =
            EncoderLayout::new(program, &self.largest, self.fusion, plan.target, self.memory.addresses())?;
        ensure!(
            new.plan.matrices == plan.matrices,
            "the encoder's weights are stored in another way than the served ones"
        );
        Ok(transfers)
    }
}

impl Encoder for CudaEncoder {
    fn run(&mut self, items: &[Vec<Tensor>]) -> Result<Vec<Vec<f32>>> {
        let Self { stream, layout, largest, .. } = self;
        let plan = &layout.plan;
        let extent = Tensor::extent(items, largest);
        ensure!(largest.holds(&extent), "a batch is past the limits");
        stream.gpu().bind()?;
        for (index, &input) in plan.inputs.iter().enumerate() {
            let mut to = plan[input].ptr();
            for values in items.iter().map(|item| &item[index].values).filter(|values| !values.is_empty()) {
                stream.upload(to, values)?;
                to = to.at(values.len());
            }
        }
        let pass = layout.pass(&extent);
        stream.copy(layout.tables, self.tables.ptr(), pass.batch.write_tables(&mut self.tables))?;
        self.kernels.run(stream, &pass.launches)?;

        let output = &plan[plan.output];
        let item = |rows: &[usize]| {
            stream.download(output.ptr().at(rows[0] * output.width), (rows[1] - rows[0]) * output.width)
        };
        extent.starts(output.rows.origin).windows(2).map(item).collect()
    }

    fn park(&mut self) -> Result<()> {
        self.stream.gpu().bind()?;
        self.memory.sleep(true, &self.stream)
    }

    fn wake(&mut self) -> Result<()> {
        self.stream.gpu().bind()?;
        self.memory.wake(Parts { weights: true, kv: true }, &self.stream)
    }

    fn check_weights(&mut self, program: &Program) -> Result<()> {
        self.transfers(program).map(drop)
    }

    fn load_weights(&mut self, program: &Program) -> Result<()> {
        let transfers = self.transfers(program)?;
        self.stream.gpu().bind()?;
        self.memory.weights_changed();
        self.memory.keep(load(self.stream.gpu(), self.layout.plan.target, &transfers.matrices)?);
        transfers.vectors.iter().try_for_each(|(to, values)| self.stream.upload(*to, values))?;
        self.stream.wait()
    }
}
