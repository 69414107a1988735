//! Chooses how a matmul is cut into tiles. Every choice gives the same bits, so this is about speed alone.
//!
//! `planes` has the choices, estimates and launches for weights in bf16 and FP8, and `packed` those for packed ones.

mod packed;
mod planes;
#[cfg(test)]
mod tests;

use crate::abi::{BARRIER_BYTES, GemmArgs, Launch, Target};
use crate::lower::{Matrix, Operands, Routing};

/// Bytes from memory in a cycle.
const MEMORY_RATE: u32 = 1800;
/// Weights that wait in L2 for a matmul to start. More would push out what the running kernel needs.
const EARLY_L2_BYTES: u32 = 12 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatmulShape {
    pub epilogue: u32,
    pub activation: u32,
    pub operands: Operands,
    pub channels: u32,
    /// As in [`Matrix`].
    pub head_channels: u32,
    pub planes: u32,
    /// Of one expert's weight.
    pub bytes: u64,
    pub is_offloaded: bool,
    /// The most rows; for experts, of any one.
    pub rows: u32,
    /// How many experts are likely to have rows, and how many each; 1 and `rows` for a dense matmul.
    pub experts: u32,
    pub likely_rows: u32,
    pub routed: bool,
}

/// A tile has `tile_m` rows and `tile_n` channels, and a cluster has so many tiles each way.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    pub tile_m: u32,
    pub tile_n: u32,
    pub cluster_m: u32,
    pub cluster_n: u32,
    /// The two halves of its sums are computed side by side; see `packed.cuh`.
    pub is_paired: bool,
}

impl MatmulShape {
    /// Of `rows` tokens, which go to the experts of a routing if there is one.
    pub fn new(matrix: &Matrix, epilogue: u32, rows: usize, routing: Option<Routing>) -> Self {
        let (experts, likely_rows) = routing.map_or((1, rows), |Routing { experts, top_k }| {
            let chance = top_k as f64 / experts as f64;
            let busy = experts as f64 * (1.0 - (1.0 - chance).powi(rows as i32));
            (busy.round() as usize, ((rows * top_k) as f64 / busy).round() as usize)
        });
        Self {
            epilogue,
            activation: 0,
            operands: matrix.operands,
            channels: matrix.channels() as u32,
            head_channels: matrix.head_channels as u32,
            planes: matrix.planes() as u32,
            bytes: matrix.bytes() as u64,
            is_offloaded: matrix.is_offloaded,
            rows: rows as u32,
            experts: experts as u32,
            likely_rows: likely_rows as u32,
            routed: routing.is_some(),
        }
    }

    fn weight_bytes(&self) -> f32 {
        self.experts as f32 * self.bytes as f32
    }

    /// The matmuls of a layer of experts share their row tiles, so the height depends on the rows alone.
    pub fn routed_tile_m(&self, target: Target) -> u32 {
        match self.operands {
            Operands::Packed(_) => packed::routed_tile_m(self, target),
            _ => planes::routed_tile_m(self, target),
        }
    }

    pub fn tilings(&self, target: Target) -> Vec<Tiling> {
        let mut all = match self.operands {
            Operands::Packed(format) => packed::tilings(self, format, target),
            _ => planes::tilings(self, target),
        };
        // A cluster shares its input, so it stays within a head.
        all.retain(|tiling| self.head_channels.is_multiple_of(tiling.tile_n * tiling.cluster_n));
        all
    }

    pub fn best_tiling(&self, target: Target) -> Tiling {
        self.best_of(self.tilings(target).into_iter(), target)
    }

    pub fn best_of(&self, tilings: impl Iterator<Item = Tiling>, target: Target) -> Tiling {
        let best = tilings.min_by(|a, b| a.cycles(self, target).total_cmp(&b.cycles(self, target)));
        best.expect("a narrow tile fits every matmul")
    }
}

impl Tiling {
    fn cluster(&self) -> u32 {
        self.cluster_m * self.cluster_n
    }

    fn row_tiles(&self, shape: &MatmulShape) -> u32 {
        shape.experts * shape.likely_rows.div_ceil(self.tile_m).next_multiple_of(self.cluster_m)
    }

    fn tiles(&self, shape: &MatmulShape) -> u32 {
        self.row_tiles(shape) * shape.channels.div_ceil(self.tile_n).next_multiple_of(self.cluster_n)
    }

    fn blocks(&self, shape: &MatmulShape, target: Target) -> u32 {
        self.tiles(shape).min(target.multiprocessors / self.cluster() * self.cluster())
    }

    /// The plain kernels have a block for each tile. This is the shared memory for one, if a few run side by side.
    fn plain_capacity(&self, shape: &MatmulShape, target: Target) -> u32 {
        let sharers = self.tiles(shape).div_ceil(target.multiprocessors).min(3);
        (target.shared_bytes + BARRIER_BYTES) / sharers - BARRIER_BYTES
    }

    /// An estimate of the matmul's time.
    fn cycles(&self, shape: &MatmulShape, target: Target) -> f32 {
        match shape.operands {
            Operands::Packed(format) => packed::cycles(self, shape, format, target),
            _ => planes::cycles(self, shape, target),
        }
    }

    /// Adds to the arguments how the kernel gets its weights, given its ring and what all its blocks read of a plane.
    fn with_fetching(&self, shape: &MatmulShape, plane_of_all: u32, args: GemmArgs) -> GemmArgs {
        // What comes over the bus is not sure to wait in L2.
        let in_l2 = if shape.is_offloaded { 0 } else { EARLY_L2_BYTES / plane_of_all };
        GemmArgs {
            early_planes: shape.planes.min(args.stages * args.depth + in_l2),
            plane_cycles: plane_of_all / MEMORY_RATE,
            cluster_m: self.cluster_m,
            cluster_n: self.cluster_n,
            read_once: (shape.likely_rows <= self.tile_m * self.cluster_m).into(),
            ..args
        }
    }

    pub fn launch(&self, name: &'static str, shape: &MatmulShape, target: Target, args: GemmArgs) -> Launch {
        let mut launch = match shape.operands {
            Operands::Packed(format) => packed::launch(self, shape, format, target, args),
            _ => planes::launch(self, shape, target, args),
        };
        launch.name = name;
        launch.variant.constants.extend(args.updates.exist().then_some(("ADAPTERS", 1)));
        launch
    }
}
