//! The platform: what this processor offers, and how a program is compiled for it.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::{env, thread};

use anyhow::{Context, Result, anyhow};
use tokmill_program::{Extent, Program};
use tokmill_runtime::{
    Batching, Device, Encoder, Feature, Fusion, Host, Options, Peers, Platform, PoolBudget, Runner, StatePages,
    Unavailable,
};

use crate::host::memory::total_and_free;
use crate::host::threads::ThreadPool;
use crate::kernels::paths::Kernels;
use crate::ops::workers::Workers;
use crate::run::cache::PageLayout;
use crate::run::decoder::LoweredDecoders;
use crate::run::encoder::LoweredEncoder;
use crate::run::runner::CpuRunner;

const KERNELS_VARIABLE: &str = "TOKMILL_CPU_KERNELS";
const THREADS_VARIABLE: &str = "TOKMILL_CPU_THREADS";
const MAX_THREADS: usize = 1024;
/// More cores bring more bandwidth as well as more arithmetic, so this changes little with their number.
const BREAK_EVEN: f32 = 8.0;

/// The fastest kernels on every core that the process may use, unless the environment says otherwise.
pub struct Cpu;

impl Platform for Cpu {
    fn name(&self) -> &'static str {
        "cpu"
    }

    fn features(&self) -> Vec<Feature> {
        [Feature::all(), vec![Feature::Ranks]].concat()
    }

    fn probe(&self) -> Result<Device, Unavailable> {
        CpuWith::from_environment()?.probe()
    }

    fn compile(&self, program: &Program, options: &Options) -> Result<Box<dyn Runner>> {
        Self::chosen()?.compile(program, options)
    }

    fn compile_shard(&self, shard: &Program, options: &Options, peers: Arc<dyn Peers>) -> Result<Box<dyn Runner>> {
        Self::chosen()?.compile_shard(shard, options, peers)
    }

    fn compile_encoder(&self, program: &Program, largest: &Extent, fusion: Fusion) -> Result<Box<dyn Encoder>> {
        Self::chosen()?.compile_encoder(program, largest, fusion)
    }

    fn state_pages(&self, program: &Program, options: &Options) -> Result<StatePages> {
        Ok(PageLayout::of_decoder(program, options).state_pages())
    }

    fn runner_bytes(&self, program: &Program, options: &Options, pages: usize) -> Result<u64> {
        Self::chosen()?.runner_bytes(program, options, pages)
    }

    fn encoder_bytes(&self, program: &Program, largest: &Extent) -> Result<u64> {
        Self::chosen()?.encoder_bytes(program, largest)
    }

    fn uses_host_memory(&self) -> bool {
        true
    }
}

impl Cpu {
    fn chosen() -> Result<CpuWith> {
        CpuWith::from_environment().map_err(|why| anyhow!("{}; {}", why.reason, why.remedy))
    }
}

/// The platform with a chosen kernel path and thread count.
#[derive(Clone, Copy, Debug)]
pub struct CpuWith {
    pub kernels: Kernels,
    pub threads: NonZeroUsize,
}

impl CpuWith {
    fn from_environment() -> Result<Self, Unavailable> {
        let paths = Kernels::available();
        let names: Vec<_> = paths.iter().map(|path| path.name()).collect();
        let kernels =
            variable(KERNELS_VARIABLE, &format!("a path that this processor has: {}", names.join(", ")), |text| {
                paths.iter().copied().find(|path| path.name().eq_ignore_ascii_case(text))
            })?;
        let threads = variable(THREADS_VARIABLE, &format!("a number from 1 to {MAX_THREADS}"), |text| {
            text.parse().ok().filter(|threads: &NonZeroUsize| threads.get() <= MAX_THREADS)
        })?;
        let threads = threads.or(thread::available_parallelism().ok()).unwrap_or(NonZeroUsize::MIN);
        Ok(Self { kernels: kernels.unwrap_or(paths[0]), threads })
    }

    fn runner(&self, program: &Program, options: &Options, peers: Option<Arc<dyn Peers>>) -> Result<Box<dyn Runner>> {
        let lowered = LoweredDecoders::new(program, options, self.kernels);
        let groups = options.caches(program).groups.len();
        let (total_memory, _) = total_and_free();
        let budget = PoolBudget {
            // The pool takes memory only as it fills, so what is free at the start does not limit it.
            memory: Some((total_memory, total_memory)),
            is_shared: true,
            fixed_bytes: lowered.fixed_bytes(),
            page_bytes: lowered.page_bytes(),
            most_pages: u32::MAX as usize,
            groups,
            remedy: "add --quantization int8 if its weights are not quantised, or serve a smaller model",
        };
        let pages = budget.pages(options)?;
        let decoders = lowered.load(pages, Workers { peers, ..self.workers()? })?;
        let host =
            Host::new(options.batching.rows, options.drafter.as_ref()).with_groups(groups).with_head(options, pages)?;
        Ok(Box::new(CpuRunner::start(host, decoders, pages)?))
    }

    fn workers(&self) -> Result<Workers> {
        let count = self.threads.get();
        let threads = ThreadPool::new(count).with_context(|| format!("cannot start {count} threads"))?;
        Ok(Workers { threads, kernels: self.kernels, rounded: Default::default(), peers: None })
    }
}

/// The value of an environment variable, unless it is unset or empty.
fn variable<T>(name: &str, wanted: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>, Unavailable> {
    let Some(text) = env::var_os(name).filter(|text| !text.is_empty()) else { return Ok(None) };
    parse(text.to_string_lossy().trim()).map(Some).ok_or_else(|| {
        Unavailable::new(format!("{name} is {text:?}"), format!("unset it, or set it to {wanted}"), true)
    })
}

impl Platform for CpuWith {
    fn name(&self) -> &'static str {
        Cpu.name()
    }

    fn features(&self) -> Vec<Feature> {
        Cpu.features()
    }

    fn probe(&self) -> Result<Device, Unavailable> {
        let (total_memory, free_memory) = total_and_free();
        let description =
            format!("{} CPU, {} kernels, threads: {}", env::consts::ARCH, self.kernels.name(), self.threads);
        // Prefill is at full speed from about a hundred tokens a step. Past that, a longer step only makes the other
        // streams wait, so the budget follows the threads.
        let step_tokens = (32 * self.threads.get()).clamp(256, 1024);
        let batching = Batching::new(64, 64, step_tokens);
        Ok(Device {
            total_memory,
            free_memory,
            break_even: BREAK_EVEN,
            ..Device::new(description, self.kernels.name(), batching)
        })
    }

    fn compile(&self, program: &Program, options: &Options) -> Result<Box<dyn Runner>> {
        self.runner(program, options, None)
    }

    fn compile_shard(&self, shard: &Program, options: &Options, peers: Arc<dyn Peers>) -> Result<Box<dyn Runner>> {
        self.runner(shard, options, Some(peers))
    }

    fn compile_encoder(&self, program: &Program, largest: &Extent, fusion: Fusion) -> Result<Box<dyn Encoder>> {
        Ok(Box::new(LoweredEncoder::new(program, largest, fusion, self.kernels).load(self.workers()?)?))
    }

    fn state_pages(&self, program: &Program, options: &Options) -> Result<StatePages> {
        Cpu.state_pages(program, options)
    }

    fn runner_bytes(&self, program: &Program, options: &Options, pages: usize) -> Result<u64> {
        let lowered = LoweredDecoders::new(program, options, self.kernels);
        Ok(lowered.fixed_bytes() + pages as u64 * lowered.page_bytes())
    }

    fn encoder_bytes(&self, program: &Program, largest: &Extent) -> Result<u64> {
        Ok(LoweredEncoder::new(program, largest, Fusion::On, self.kernels).bytes())
    }

    fn uses_host_memory(&self) -> bool {
        true
    }
}
