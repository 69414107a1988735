//! Puts a plan on the device: takes its memory, fills its constants, and binds its launches.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use bytemuck::Pod;
use rayon::prelude::*;
use tokmill_program::Rope;
use wgpu::{BindGroup, BufferUsages, ComputePipeline, SubmissionIndex};

use crate::device::{Gpu, pipelines};
use crate::kernels::{ARGS_BYTES, Arg, SIZE_BYTES};
use crate::plan::{Buffer, Content, Grid, Launch, Piece, Plan};

/// The weights that one thread packs at a time.
const TASK_BYTES: usize = 1 << 20;
/// The weights in one submission. Two are in flight, so that packing overlaps copying.
const BATCH_BYTES: usize = 24 << 20;
const BATCH_WORDS: usize = BATCH_BYTES / size_of::<u32>();

/// A launch that is ready to be encoded.
pub struct Bound {
    pub name: &'static str,
    pub pipeline: ComputePipeline,
    pub group: BindGroup,
    /// With room for the pass's size at the start.
    pub args: [u32; ARGS_BYTES / 4],
    pub grid: Grid,
}

pub struct Loaded {
    gpu: &'static Gpu,
    pub plan: Arc<Plan>,
    pub buffers: BTreeMap<Buffer, wgpu::Buffer>,
    pub forward: Vec<Bound>,
    pub sample: Vec<Bound>,
}

impl Loaded {
    /// As [`Gpu::write`].
    pub fn write<T: Pod>(&self, buffer: Buffer, index: usize, values: &[T]) {
        self.gpu.write(&self.buffers[&buffer], index, values);
    }
}

impl Drop for Loaded {
    /// wgpu frees buffers only when it is next polled.
    fn drop(&mut self) {
        self.buffers.values().for_each(wgpu::Buffer::destroy);
        // A device that has failed has nothing left to free.
        let _ = self.gpu.device.poll(wgpu::PollType::wait_indefinitely());
    }
}

/// `constants` have been taken out of the plan, which is kept, because they refer to the checkpoint.
pub fn load(gpu: &'static Gpu, plan: Arc<Plan>, constants: &[Content]) -> Result<Loaded> {
    let take = |(&buffer, &bytes)| (buffer, gpu.buffer(bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC));
    let buffers: BTreeMap<_, _> = gpu.checked(|| Ok(plan.bytes.iter().map(take).collect()))?;

    let mut in_flight = None;
    for (index, content) in constants.iter().enumerate() {
        let buffer = &buffers[&Buffer::Constant(index)];
        match content {
            Content::Floats(values) => gpu.write(buffer, 0, values),
            Content::Weights(piece) => fill(gpu, buffer, piece, &mut in_flight)?,
            Content::CosSin(rope, positions) => gpu.write(buffer, 0, &cos_sin(rope, *positions)),
            Content::Parked(words) => {
                for (batch, words) in words.chunks(BATCH_WORDS).enumerate() {
                    gpu.write(buffer, batch * BATCH_WORDS, words);
                    submit_batch(gpu, &mut in_flight)?;
                }
            }
        }
    }

    let bind = |launch| gpu.checked(|| bind(gpu, launch, &buffers));
    let [forward, sample] = [&plan.forward, &plan.sample].map(|all| all.par_iter().map(bind).collect::<Result<_>>());
    gpu.wait(gpu.submit(None)?)?;
    Ok(Loaded { gpu, plan, buffers, forward: forward?, sample: sample? })
}

fn fill(gpu: &Gpu, buffer: &wgpu::Buffer, piece: &Piece, in_flight: &mut Option<SubmissionIndex>) -> Result<()> {
    let tile_bytes = piece.layout.tile_bytes();
    let tiles = piece.tables_at() / tile_bytes;
    let task_tiles = TASK_BYTES.div_ceil(tile_bytes);
    let tasks: Vec<_> = (0..tiles).step_by(task_tiles).collect();
    for batch in tasks.chunks(BATCH_BYTES.div_ceil(task_tiles * tile_bytes)) {
        batch.par_iter().try_for_each(|&first| {
            let mut bytes = vec![0; task_tiles.min(tiles - first) * tile_bytes];
            (first..).zip(bytes.chunks_mut(tile_bytes)).for_each(|(index, tile)| piece.pack(index, tile));
            gpu.checked(|| {
                gpu.write(buffer, first * tile_bytes, &bytes);
                Ok(())
            })
        })?;
        submit_batch(gpu, in_flight)?;
    }
    gpu.write(buffer, piece.tables_at() / size_of::<u32>(), &piece.tables());
    piece.evict();
    Ok(())
}

/// Starts the writes so far, and waits for the batch before them.
fn submit_batch(gpu: &Gpu, in_flight: &mut Option<SubmissionIndex>) -> Result<()> {
    in_flight.replace(gpu.submit(None)?).map_or(Ok(()), |earlier| gpu.wait(earlier))
}

/// For each position, the cosines and then the sines.
fn cos_sin(rope: &Rope, positions: usize) -> Vec<f32> {
    let row = |position| {
        let (cosines, sines): (Vec<_>, Vec<_>) =
            (0..rope.frequencies.len()).map(|pair| rope.turn(position, pair)).unzip();
        [cosines, sines].concat()
    };
    (0..positions).into_par_iter().flat_map_iter(row).collect()
}

fn bind(gpu: &Gpu, launch: &Launch, buffers: &BTreeMap<Buffer, wgpu::Buffer>) -> Result<Bound> {
    let pipeline = pipelines::get(gpu, &launch.kernel, &launch.constants, &launch.args)?;
    let mut args = [0; ARGS_BYTES / 4];
    for (index, &(_, arg)) in launch.args.iter().enumerate() {
        args[SIZE_BYTES / 4 + index] = match arg {
            Arg::Count(count) => count.try_into().unwrap_or(u32::MAX),
            Arg::Float(float) => float.to_bits(),
        };
    }
    let entry = |(binding, buffer)| wgpu::BindGroupEntry { binding, resource: buffers[buffer].as_entire_binding() };
    let entries: Vec<_> = (0..).zip(&launch.buffers).map(entry).collect();
    let descriptor =
        wgpu::BindGroupDescriptor { label: Some(launch.name), layout: &pipeline.layout, entries: &entries };
    let group = gpu.device.create_bind_group(&descriptor);
    Ok(Bound { name: launch.name, pipeline: pipeline.compiled, group, args, grid: launch.grid.clone() })
}
