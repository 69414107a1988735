//! Carries a buffer's contents to the host.

use std::sync::mpsc::{Receiver, sync_channel};

use anyhow::{Context, Result};
use bytemuck::Pod;
use wgpu::{Buffer, BufferAsyncError, BufferUsages, CommandEncoder, MapMode};

use super::gpu::Gpu;

pub struct Download {
    buffer: Buffer,
    mapped: Option<Receiver<Result<(), BufferAsyncError>>>,
}

impl Download {
    pub fn new(gpu: &Gpu, bytes: u64) -> Self {
        Self { buffer: gpu.buffer(bytes as usize, BufferUsages::MAP_READ), mapped: None }
    }

    /// The first values of a buffer, after all that has been submitted. It waits for them.
    pub fn now<T: Pod>(gpu: &Gpu, from: &Buffer, count: usize) -> Result<Vec<T>> {
        let mut download = Self::new(gpu, (count.max(1) * size_of::<T>()) as u64);
        let mut encoder = gpu.encoder();
        download.start(&mut encoder, from);
        gpu.wait(gpu.submit(Some(encoder))?)?;
        download.finish(count)
    }

    pub fn start(&mut self, encoder: &mut CommandEncoder, from: &Buffer) {
        let (done, mapped) = sync_channel(1);
        encoder.copy_buffer_to_buffer(from, 0, &self.buffer, 0, self.buffer.size());
        encoder.map_buffer_on_submit(&self.buffer, MapMode::Read, .., move |outcome| drop(done.send(outcome)));
        self.mapped = Some(mapped);
    }

    /// The first values, once their submission has been waited for.
    pub fn finish<T: Pod>(&mut self, count: usize) -> Result<Vec<T>> {
        self.mapped.take().context("nothing is on its way")?.recv()?.context("the GPU failed")?;
        let view = self.buffer.get_mapped_range(..)?;
        let values = view.chunks(size_of::<T>()).take(count).map(bytemuck::pod_read_unaligned).collect();
        drop(view);
        self.buffer.unmap();
        Ok(values)
    }
}
