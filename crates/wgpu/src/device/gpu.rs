//! The open device, and the calls on it that the rest shares.

use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use bytemuck::Pod;
use wgpu::{Adapter, Buffer, BufferUsages, CommandEncoder, ErrorFilter, Features, PollType, SubmissionIndex};

/// What profiles need.
pub const TIMESTAMPS: Features = Features::TIMESTAMP_QUERY.union(Features::TIMESTAMP_QUERY_INSIDE_PASSES);

pub struct Gpu {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
}

impl Gpu {
    /// All of a process's models share it, and so its compiled kernels.
    pub fn get(adapter: &Adapter) -> Result<&'static Self> {
        static OPENED: OnceLock<Result<Gpu, wgpu::RequestDeviceError>> = OnceLock::new();
        let open = || {
            let required_features = Features::IMMEDIATES | adapter.features() & TIMESTAMPS;
            let required_limits = adapter.limits();
            let descriptor = wgpu::DeviceDescriptor { required_features, required_limits, ..Default::default() };
            let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))?;
            Ok(Self { device, queue })
        };
        OPENED.get_or_init(open).as_ref().map_err(|error| anyhow!("cannot open {}: {error}", adapter.get_info().name))
    }

    /// Turns the first error of this thread's wgpu calls into a result. Outside of this, they panic.
    pub fn checked<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
        let scopes = filters.map(|filter| self.device.push_error_scope(filter));
        let result = work();
        let errors: Vec<_> = scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
        match errors.first() {
            None => result,
            Some(wgpu::Error::OutOfMemory { .. }) => {
                Err(anyhow!("the GPU is out of memory; lower --gpu-memory-utilization or --max-model-len"))
            }
            Some(error) => Err(anyhow!("{error}")),
        }
    }

    /// It starts as zeros.
    pub fn buffer(&self, bytes: usize, usage: BufferUsages) -> Buffer {
        let size = bytes as u64;
        let usage = usage | BufferUsages::COPY_DST;
        self.device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false })
    }

    /// Writes from the element at `index` on, after all that has been submitted and before what is submitted next.
    pub fn write<T: Pod>(&self, buffer: &Buffer, index: usize, values: &[T]) {
        if !values.is_empty() {
            self.queue.write_buffer(buffer, (index * size_of::<T>()) as u64, bytemuck::cast_slice(values));
        }
    }

    pub fn encoder(&self) -> CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }

    /// Starts the writes so far, and then the commands.
    pub fn submit(&self, commands: Option<CommandEncoder>) -> Result<SubmissionIndex> {
        self.queue.submit(commands.map(CommandEncoder::finish)).context("the GPU took no more work")
    }

    pub fn wait(&self, submission: SubmissionIndex) -> Result<()> {
        let until = PollType::Wait { submission_index: Some(submission), timeout: None };
        self.device.poll(until).map(drop).context("the GPU failed")
    }
}
