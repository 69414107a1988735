//! Runs a program without KV, a batch at a time.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use tokmill_program::{Extent, Grid, Program};
use tokmill_runtime::{Encoder, Fusion, Parts, Tensor};

use crate::abi::Target;
use crate::driver::{Gpu, Graph, Kernels, Pinned, Stream};
use crate::launch::EncoderLayout;
use crate::lower::Transfers;
use crate::memory::{Residence, load, load_with_kernels};

/// A lone item of up to this many rows has kernels that take less time than their launches, so it gets a graph.
const GRAPHED_ROWS: usize = 128;
const MOST_GRAPHS: usize = 128;
/// Items of up to this many values are copied all at once. For larger ones, a call each costs less than joining them.
const SMALL_ITEM: usize = 16 << 10;

pub struct CudaEncoder {
    stream: Stream,
    kernels: Kernels,
    layout: EncoderLayout,
    largest: Extent,
    fusion: Fusion,
    tables: Pinned<u32>,
    /// By the grids of a lone item's inputs, and with the tables that each reads.
    graphs: HashMap<Vec<Grid>, (Graph, Vec<u32>)>,
    /// The channels of the result, without the padding of its buffer.
    output_width: usize,
    memory: Residence,
}

impl CudaEncoder {
    pub fn new(gpu: &Arc<Gpu>, target: Target, program: &Program, largest: &Extent, fusion: Fusion) -> Result<Self> {
        let lay_out = |starts| EncoderLayout::new(program, largest, fusion, target, starts);
        let stream = Stream::new(gpu)?;
        let mut memory = Residence::new(&stream, lay_out([0; 3])?.0.ends, None)?;
        let (layout, transfers) = lay_out(memory.addresses())?;
        let (wide_bits, kernels) = load_with_kernels(gpu, target, &transfers.matrices, layout.every_launch(largest))?;
        memory.keep(wide_bits);
        transfers.vectors.iter().try_for_each(|(to, values)| stream.upload(*to, values))?;
        stream.wait()?;
        let tables = Pinned::new(gpu, layout.table_words)?;
        let output_width = program.width(program.output());
        let graphs = HashMap::new();
        Ok(Self { stream, kernels, layout, largest: largest.clone(), fusion, tables, graphs, output_width, memory })
    }

    fn upload(&self, items: &[Vec<Tensor>]) -> Result<()> {
        let plan = &self.layout.plan;
        for (index, &input) in plan.inputs.iter().enumerate() {
            let parts: Vec<&[f32]> = items.iter().map(|item| &item[index].values[..]).collect();
            let joined = parts.iter().all(|part| part.len() <= SMALL_ITEM).then(|| parts.concat());
            let mut to = plan[input].ptr();
            for values in joined.as_deref().map_or(parts, |all| vec![all]).iter().filter(|values| !values.is_empty()) {
                self.stream.upload(to, values)?;
                to = to.at(values.len());
            }
        }
        Ok(())
    }

    fn launch(&mut self, items: &[Vec<Tensor>], extent: &Extent) -> Result<()> {
        let Self { stream, kernels, layout, tables, graphs, .. } = self;
        let is_short = |item: &[Tensor]| item.iter().all(|input| input.grid.rows() <= GRAPHED_ROWS);
        let key = if let [item] = items { is_short(item).then(|| Tensor::grids(item)) } else { None };
        if let Some((graph, words)) = key.as_ref().and_then(|key| graphs.get(key)) {
            tables.write(0, words);
            stream.copy(layout.tables, tables.ptr(), words.len())?;
            return stream.replay(graph);
        }
        let pass = layout.pass(extent);
        let words = pass.batch.write_tables(tables);
        stream.copy(layout.tables, tables.ptr(), words)?;
        let Some(key) = key.filter(|_| graphs.len() < MOST_GRAPHS) else { return kernels.run(stream, &pass.launches) };
        let graph = stream.capture(|| kernels.run(stream, &pass.launches))?;
        stream.replay(&graph)?;
        graphs.insert(key, (graph, tables.read(0..words)));
        Ok(())
    }

    fn download(&self, extent: &Extent) -> Result<Vec<Vec<f32>>> {
        let output = &self.layout.plan[self.layout.plan.output];
        let stride = output.width;
        let starts: Vec<usize> = extent.starts(output.rows.origin).iter().map(|row| row * stride).collect();
        let items = || starts.windows(2).map(|starts| starts[0]..starts[1]);
        if stride == self.output_width && items().any(|item| item.len() > SMALL_ITEM) {
            return items().map(|item| self.stream.download(output.ptr().at(item.start), item.len())).collect();
        }
        let all = self.stream.download(output.ptr(), starts[starts.len() - 1])?;
        let unpadded = |rows: &[f32]| Vec::from_iter(rows.chunks(stride).map(|row| &row[..self.output_width])).concat();
        Ok(items().map(|item| unpadded(&all[item])).collect())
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
        let extent = Tensor::extent(items, &self.largest);
        ensure!(self.largest.holds(&extent), "a batch is past the limits");
        self.stream.gpu().bind()?;
        self.upload(items)?;
        self.launch(items, &extent)?;
        self.download(&extent)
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
