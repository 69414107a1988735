//! Times a step's kernels on the device's clock.

use std::time::Duration;

use anyhow::Result;
use tokmill_runtime::KernelTime;
use wgpu::{Buffer, BufferUsages, CommandEncoder, ComputePass, QuerySet};

use crate::device::{Download, Gpu};

/// Kernels after this many go untimed.
const STAMPS: u32 = wgpu::QUERY_SET_MAX_QUERIES;

/// The times of one step.
pub struct Stamps {
    queries: QuerySet,
    resolved: Buffer,
    download: Download,
    /// The kernel that starts at each stamp, if one does.
    names: Vec<Option<&'static str>>,
}

impl Stamps {
    pub fn new(gpu: &Gpu) -> Self {
        let descriptor = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: STAMPS };
        let resolved =
            gpu.buffer(STAMPS as usize * size_of::<u64>(), BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC);
        let download = Download::new(gpu, resolved.size());
        Self { queries: gpu.device.create_query_set(&descriptor), resolved, download, names: Vec::new() }
    }

    pub fn stamp(&mut self, pass: &mut ComputePass, name: Option<&'static str>) {
        if self.names.len() < STAMPS as usize {
            pass.write_timestamp(&self.queries, self.names.len() as u32);
            self.names.push(name);
        }
    }

    pub fn download(&mut self, encoder: &mut CommandEncoder) {
        encoder.resolve_query_set(&self.queries, 0..self.names.len() as u32, &self.resolved, 0);
        self.download.start(encoder, &self.resolved);
    }

    /// `origin` is the profile's first stamp. The step must have been waited for.
    pub fn times(&mut self, gpu: &Gpu, origin: &mut Option<u64>) -> Result<Vec<KernelTime>> {
        let stamps = self.download.finish::<u64>(self.names.len())?;
        let tick = gpu.queue.get_timestamp_period();
        let since =
            |from: u64, to: u64| Duration::from_secs_f64(to.saturating_sub(from) as f64 * f64::from(tick) / 1e9);
        let time = |(name, pair): (Option<_>, &[u64])| {
            let start = since(*origin.get_or_insert(pair[0]), pair[0]);
            Some(KernelTime { name: name?, start, duration: since(pair[0], pair[1]) })
        };
        Ok(self.names.drain(..).zip(stamps.windows(2)).filter_map(time).collect())
    }
}
