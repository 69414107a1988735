//! Runs a program without KV. A batch takes as many passes as the limit on a buffer requires.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokmill_program::{Extent, Program, Value};
use tokmill_runtime::{Encoder, Tensor};

use super::load::{self, Loaded};
use super::pass::Sizes;
use crate::device::{Download, Gpu};
use crate::kernels::abi::Size;
use crate::plan::{Buffer, Capacity, Content, Pairing, Plan, Queries};

pub struct WgpuEncoder {
    gpu: &'static Gpu,
    plan: Arc<Plan>,
    /// The plan's constants, once they have been parked. They are kept, so that parking again copies nothing.
    parked: Vec<Content>,
    /// `None` while it is parked.
    loaded: Option<Loaded>,
    largest: Extent,
    capacity: Capacity,
    output: Value,
    output_width: usize,
}

impl WgpuEncoder {
    pub fn new(
        gpu: &'static Gpu,
        program: &Program,
        largest: &Extent,
        mut plan: Plan,
        capacity: Capacity,
    ) -> Result<Self> {
        let constants = std::mem::take(&mut plan.constants);
        let plan = Arc::new(plan);
        Ok(Self {
            gpu,
            loaded: Some(load::load(gpu, plan.clone(), &constants)?),
            plan,
            parked: Vec::new(),
            largest: largest.clone(),
            capacity,
            output: program.output(),
            output_width: program.width(program.output()),
        })
    }

    /// Each item's result, if the capacity holds them all.
    fn pass(&self, items: &[Vec<Tensor>]) -> Result<Vec<Vec<f32>>> {
        let gpu = self.gpu;
        let loaded = self.loaded.as_ref().context("the encoder is parked")?;
        let extent = Tensor::extent(items, &self.largest);
        let sizes = self.write(items, &extent, loaded)?;
        // Systems reset a GPU whose submission takes seconds, and an engine's steps can run in between.
        for launch in loaded.forward.iter().filter(|launch| sizes.needs(launch)) {
            let mut encoder = gpu.encoder();
            loaded.dispatch(&mut encoder.begin_compute_pass(&Default::default()), launch, &sizes);
            gpu.submit(Some(encoder))?;
        }

        let width = self.output_width;
        let values = Download::now::<f32>(gpu, &loaded.buffers[&Buffer::Output], extent.rows(self.output) * width)?;
        Ok(extent
            .starts(self.output)
            .windows(2)
            .map(|rows| values[rows[0] * width..rows[1] * width].to_vec())
            .collect())
    }

    /// Writes a pass's inputs, indices and tiles.
    fn write(&self, items: &[Vec<Tensor>], extent: &Extent, loaded: &Loaded) -> Result<Sizes> {
        for (&buffer, &width) in &self.plan.inputs {
            let Buffer::Input(number) = buffer else { unreachable!("only decoders have {buffer:?}") };
            let tensors = || items.iter().map(|inputs| &inputs[number]);
            let fills_its_grid = |tensor: &Tensor| tensor.values.len() == tensor.grid.rows() * width;
            ensure!(tensors().all(fills_its_grid), "input {number} must have {width} values for each row of its grid");
            loaded.write_rows(buffer, tensors().flat_map(|tensor| tensor.values.chunks(width)).map(Some))?;
        }
        for (number, index) in self.plan.indices.iter().enumerate() {
            loaded.write(Buffer::Index(number), 0, &index.words(extent));
        }
        let mut sizes = Sizes::new(Size { spans: items.len() as u32, ..Size::default() });
        sizes.rows.extend(self.capacity.values().map(|value| (value, extent.rows(value))));
        let queries = self.plan.tilings.iter().map(|tiling| queries(tiling.pairing, extent));
        loaded.write_tiles(&queries.collect::<Result<Vec<_>>>()?, &mut sizes);
        Ok(sizes)
    }
}

fn queries(pairing: Pairing, extent: &Extent) -> Result<Vec<Queries>> {
    let of_item = |item: usize| {
        let [len, keys] = [pairing.queries, pairing.keys].map(|value| extent.grid(item, value).rows() as u32);
        let least_keys = if pairing.causal { len } else { len.min(1) };
        ensure!(keys >= least_keys, "an item has {len} queries, and only {keys} keys");
        Ok(Queries { row: item as u32, len, keys })
    };
    (0..extent.items()).map(of_item).collect()
}

impl Encoder for WgpuEncoder {
    fn run(&mut self, mut items: &[Vec<Tensor>]) -> Result<Vec<Vec<f32>>> {
        ensure!(self.largest.holds(&Tensor::extent(items, &self.largest)), "a batch is past the limits");
        let mut results = Vec::new();
        while !items.is_empty() {
            let fits = |count: &usize| self.capacity.holds(&Tensor::extent(&items[..*count], &self.largest));
            let count = (1..=items.len()).take_while(fits).last();
            let (first, rest) = items.split_at(count.context("an item is too large for this GPU's buffers")?);
            results.extend(self.gpu.checked(|| self.pass(first))?);
            items = rest;
        }
        Ok(results)
    }

    fn park(&mut self) -> Result<()> {
        if let Some(loaded) = self.loaded.as_ref().filter(|_| self.parked.is_empty()) {
            let constants = loaded.buffers.iter().filter(|(buffer, _)| matches!(buffer, Buffer::Constant(_)));
            let read = |(_, from): (_, &wgpu::Buffer)| {
                Download::now(self.gpu, from, from.size() as usize / size_of::<u32>()).map(Content::Parked)
            };
            self.parked = self.gpu.checked(|| constants.map(read).collect())?;
        }
        self.loaded = None;
        Ok(())
    }

    fn wake(&mut self) -> Result<()> {
        if self.loaded.is_none() {
            self.loaded = Some(self.gpu.checked(|| load::load(self.gpu, self.plan.clone(), &self.parked))?);
        }
        Ok(())
    }
}
