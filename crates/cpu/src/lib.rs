//! The CPU platform.
//!
//! [`lower`] turns a program into instructions, which a [`machine`] executes on a [`pool`] of threads. Activations are
//! f32 between ops. Nearly all the time goes to two kernels, each written once over the vectors of [`simd`]: [`multiply`] for
//! floats, and [`dots`] for quantised weights. Where there is a matrix unit, it takes over most linear layers from both.

#![allow(unsafe_code, rustdoc::private_intra_doc_links)]

mod attention;
mod blocks;
mod budget;
mod dots;
mod element;
mod encoder;
mod experts;
mod inputs;
mod kv;
mod linear;
mod lower;
mod machine;
mod memory;
mod multiply;
mod plan;
mod pool;
mod rounded;
mod rowwise;
mod runner;
mod segments;
mod simd;
mod summaries;
mod weights;
mod workers;

use std::num::NonZeroUsize;
use std::{env, thread};

use anyhow::{Context, Result, anyhow};
use tokmill_program::{Extent, PAGE_TOKENS, Program};
use tokmill_runtime::{Batching, Device, Encoder, Feature, Fusion, Host, Options, Platform, Runner, Unavailable};

use crate::encoder::Lowered;
use crate::machine::{Machine, Machines};
use crate::plan::Plan;
use crate::pool::Pool;
use crate::runner::CpuRunner;
pub use crate::simd::Kernels;
use crate::weights::Weights;
use crate::workers::Workers;

const _: () = assert!(cfg!(target_endian = "little"), "checkpoint values are used as they are stored");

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
        let lacking = [Feature::PartialRope, Feature::ValueWidth, Feature::CacheGroups];
        Feature::all().into_iter().filter(|feature| !lacking.contains(feature)).collect()
    }

    fn probe(&self) -> Result<Device, Unavailable> {
        CpuWith::from_environment()?.probe()
    }

    fn compile(&self, program: &Program, options: &Options) -> Result<Box<dyn Runner>> {
        Self::chosen()?.compile(program, options)
    }

    fn compile_encoder(&self, program: &Program, largest: &Extent, fusion: Fusion) -> Result<Box<dyn Encoder>> {
        Self::chosen()?.compile_encoder(program, largest, fusion)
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

    fn workers(&self) -> Result<Workers> {
        let pool = Pool::new(self.threads.get()).with_context(|| format!("cannot start {} threads", self.threads))?;
        Ok(Workers { pool, kernels: self.kernels, inputs: Default::default() })
    }

    /// A runner's programs, by role.
    fn lower(&self, program: &Program, options: &Options) -> Vec<((Plan, Weights), Options)> {
        let lower =
            |(program, options): (&Program, Options)| (lower::lower_decoder(program, &options, self.kernels), options);
        options.programs(program).into_iter().map(lower).collect()
    }
}

/// What they take beside their pool, and for each page.
fn bytes(lowered: &[((Plan, Weights), Options)]) -> (usize, usize) {
    let (mut fixed_bytes, mut page_bytes) = (0, 0);
    for ((plan, weights), options) in lowered {
        fixed_bytes += weights.bytes + Machine::scratch_bytes(plan);
        page_bytes += plan.routing.map_or(0, |routing| PAGE_TOKENS * routing.width() * size_of::<u16>());
        for (index, layer) in plan.layers.iter().enumerate() {
            page_bytes += layer.page_bytes() + summaries::page_bytes(&options.sparsity, index, layer);
        }
    }
    (fixed_bytes, page_bytes)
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
        let (total_memory, free_memory) = budget::memory();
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
        let lowered = self.lower(program, options);
        let (fixed_bytes, page_bytes) = bytes(&lowered);
        let pages = budget::pool_pages(options, budget::memory().0, fixed_bytes, page_bytes)?;
        let mut workers = self.workers()?;
        let load = |((plan, weights), options)| Machine::load(plan, weights, pages, &options, &mut workers);
        let by_role = lowered.into_iter().map(load).collect::<Result<_>>()?;
        let host = Host::new(options.batching.rows, options.drafter.as_ref());
        Ok(Box::new(CpuRunner::start(host, Machines { by_role, workers, profiler: Default::default() }, pages)?))
    }

    fn compile_encoder(&self, program: &Program, largest: &Extent, _: Fusion) -> Result<Box<dyn Encoder>> {
        Ok(Box::new(Lowered::new(program, largest, self.kernels).load(largest, self.workers()?)?))
    }

    fn runner_bytes(&self, program: &Program, options: &Options, pages: usize) -> Result<u64> {
        let (fixed_bytes, page_bytes) = bytes(&self.lower(program, options));
        Ok((fixed_bytes + pages * page_bytes) as u64)
    }

    fn encoder_bytes(&self, program: &Program, largest: &Extent) -> Result<u64> {
        Ok(Lowered::new(program, largest, self.kernels).bytes() as u64)
    }

    fn uses_host_memory(&self) -> bool {
        true
    }
}
