//! A kernel launch as plain data, so that a step can be planned, and its kernels compiled, without a device.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use super::collective::Collective;
use super::shared::Shared;

/// The card that kernels are built for.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// 90 for compute capability 9.0.
    pub capability: u32,
    pub multiprocessors: u32,
    /// The most shared memory that a block can have. All but 1 KiB of its multiprocessor's.
    pub shared_bytes: u32,
    /// Whether to use Hopper's own instructions. Without them, kernels need only compute capability 8.0.
    pub hopper: bool,
}

impl Target {
    pub const H100: Self = Self { capability: 90, multiprocessors: 132, shared_bytes: 227 << 10, hopper: true };
}

/// A source file and the constants that it is compiled with.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Variant {
    pub file: &'static str,
    pub constants: Vec<(&'static str, u32)>,
    /// What it finds in `generated.cuh`.
    pub generated: Arc<str>,
}

impl Variant {
    pub fn of(file: &'static str) -> Self {
        Self::with(file, Vec::new())
    }

    pub fn with(file: &'static str, constants: Vec<(&'static str, u32)>) -> Self {
        Self { file, constants, generated: Arc::default() }
    }
}

pub struct Launch {
    /// What a profile calls it.
    pub name: &'static str,
    pub variant: Variant,
    pub entry: &'static str,
    pub grid: [u32; 2],
    pub threads: u32,
    pub shared_bytes: u32,
    pub cluster: u32,
    /// It starts only when all before it have ended, since it reads what they wrote ahead of `await_inputs`.
    pub waits: bool,
    /// The kernel's one parameter: its struct from `abi`. An exchange between ranks has its collectives here instead.
    pub args: Box<dyn Any + Send>,
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { name, variant, entry, grid: [across, down], threads, shared_bytes, cluster, .. } = self;
        if let Some(collectives) = self.collectives() {
            write!(f, "{name:<12}")?;
            return collectives.iter().try_for_each(|collective| write!(f, " {collective}"));
        }
        write!(f, "{name:<12} {}:{entry} grid={across}x{down} threads={threads}", variant.file)?;
        if *shared_bytes > 0 {
            write!(f, " shared={shared_bytes}")?;
        }
        if *cluster > 1 {
            write!(f, " cluster={cluster}")?;
        }
        variant.constants.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}

impl Launch {
    pub fn new(variant: Variant, entry: &'static str, blocks: usize, threads: u32, args: impl Shared) -> Self {
        let grid = [blocks as u32, 1];
        Self {
            name: entry,
            variant,
            entry,
            grid,
            threads,
            shared_bytes: 0,
            cluster: 1,
            waits: false,
            args: Box::new(args),
        }
    }

    /// It starts these together, and no kernel of ours.
    pub fn exchange(collectives: Vec<Collective>) -> Self {
        Self { args: Box::new(collectives), ..Self::new(Variant::of(""), "exchange", 1, 0, 0u32) }
    }

    pub fn collectives(&self) -> Option<&[Collective]> {
        self.args.downcast_ref::<Vec<Collective>>().map(Vec::as_slice)
    }
}
