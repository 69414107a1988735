//! Chooses how a matmul is cut into tiles. Every choice gives the same bits, so this is about speed alone.

use crate::abi::{
    ADD_TO_RESIDUAL, BARRIER_BYTES, FP8_BLOCKS, GEGLU, GemmArgs, LINE, Launch, PLAIN_STAGES, SWIGLU, Target, Variant,
};
use crate::driver::wgmma::WIDTHS;
use crate::lower::{Matrix, Routing};

/// The most shared memory that a block can have on Hopper.
pub const SHARED_BYTES: u32 = 227 << 10;
/// Bytes from memory in a cycle.
const MEMORY_RATE: u32 = 1800;
/// Weights that wait in L2 for a matmul to start. More would push out what the running kernel needs.
const EARLY_L2_BYTES: u32 = 12 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatmulShape {
    pub epilogue: u32,
    pub operands: u32,
    pub channels: u32,
    pub planes: u32,
    /// The most rows; for experts, of any one.
    pub rows: u32,
    /// How many experts are likely to have rows, and how many each; 1 and `rows` for a dense matmul.
    pub experts: u32,
    pub likely_rows: u32,
    pub routed: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    pub tile_m: u32,
    pub tile_n: u32,
    pub cluster_m: u32,
    pub cluster_n: u32,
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
            operands: matrix.operands,
            channels: matrix.channels() as u32,
            planes: matrix.planes() as u32,
            rows: rows as u32,
            experts: experts as u32,
            likely_rows: likely_rows as u32,
            routed: routing.is_some(),
        }
    }

    fn weight_bytes(&self) -> f32 {
        (self.experts * self.channels) as f32 * (self.planes * LINE) as f32
    }

    /// The two matmuls of a layer of experts share their row tiles, so the height depends on the rows alone.
    pub fn routed_tile_m(&self, target: Target) -> u32 {
        if target.hopper && self.likely_rows > 56 { 128 } else { 64 }
    }

    pub fn tilings(&self, target: Target) -> Vec<Tiling> {
        let tiling = |(tile_m, tile_n), (cluster_m, cluster_n)| Tiling { tile_m, tile_n, cluster_m, cluster_n };
        let mut all: Vec<Tiling> = if target.hopper {
            let sizes = [64, 128].into_iter().flat_map(|tile_m| WIDTHS.map(|tile_n| (tile_m, tile_n)));
            // Larger clusters cannot use every multiprocessor.
            sizes.flat_map(|size| [(1, 1), (2, 1), (1, 2)].map(|cluster| tiling(size, cluster))).collect()
        } else {
            [(64, 32), (64, 64), (64, 128), (128, 128)].map(|size| tiling(size, (1, 1))).into()
        };
        all.retain(|t| {
            let height = if self.routed {
                t.tile_m == self.routed_tile_m(target) && t.cluster_m == 1
            } else {
                t.tile_m * t.cluster_m < self.rows + t.tile_m && (t.tile_m == 64 || self.rows > 64)
            };
            let width = (![SWIGLU, GEGLU].contains(&self.epilogue) || t.tile_n.is_multiple_of(32))
                && (self.operands != FP8_BLOCKS || t.tile_n <= 128);
            height && width
        });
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
    fn x_rows(&self, shape: &MatmulShape) -> u32 {
        self.tile_m.min(shape.rows.next_multiple_of(8))
    }

    fn cluster(&self) -> u32 {
        self.cluster_m * self.cluster_n
    }

    fn plane_bytes(&self, shape: &MatmulShape) -> u32 {
        (self.x_rows(shape) + self.tile_n) * LINE
    }

    /// Planes in a stage, and stages. Deep stages mean fewer barriers; shallow ones are refilled sooner.
    fn ring(&self, shape: &MatmulShape, target: Target) -> (u32, u32) {
        // A small matmul is all latency, so it leaves room for the next one to fetch its weights meanwhile.
        let half = SHARED_BYTES / 2 - BARRIER_BYTES;
        let small = shape.likely_rows <= 16 && shape.weight_bytes() <= (half * target.multiprocessors) as f32;
        let capacity = if small { half } else { SHARED_BYTES };
        let fitting = ((capacity - BARRIER_BYTES) / self.plane_bytes(shape)).max(3);
        if !target.hopper {
            return (1, PLAIN_STAGES);
        }
        let depth = (fitting / 6).clamp(1, 4).min(shape.planes.div_ceil(3));
        let needed = shape.planes.div_ceil(depth) * self.tiles(shape).div_ceil(self.blocks(shape, target));
        (depth, (fitting / depth).min(needed.max(3)).min(32))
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

    /// An estimate of the matmul's time, from rates measured on an H100: a plane takes as long as the slowest of the
    /// tensor cores, the block's own intake, and L2; and the weights cannot come faster than memory gives them.
    fn cycles(&self, shape: &MatmulShape, target: Target) -> f32 {
        let blocks = self.blocks(shape, target);
        let waves = self.tiles(shape).div_ceil(blocks) as f32;
        let (n, rows) = (self.tile_n as f32, self.x_rows(shape).min(shape.likely_rows.next_multiple_of(8)) as f32);
        let line = LINE as f32;
        let multiply = ((self.tile_m / 64) as f32 * 2.2 * n).max(165.0);
        let intake = (rows + n) * line / 43.0;
        let from_l2 = blocks as f32 * (rows / self.cluster_n as f32 + n / self.cluster_m as f32) * line / 3900.0;
        let finish = rows * n * if shape.epilogue == ADD_TO_RESIDUAL { 0.6 } else { 0.13 };
        let plane = multiply.max(intake).max(from_l2) + 0.03 * from_l2;
        let on_chip = waves * (shape.planes as f32 * plane + finish) + 300.0 * (self.cluster() - 1) as f32;
        // Memory is fastest when every multiprocessor reads, in narrow tiles, and none waits for a neighbour.
        let unused = 1.0 - self.tiles(shape) as f32 / (waves * target.multiprocessors as f32);
        let uneven = 1.0 + 0.3 * unused + 0.03 * (self.cluster() - 1) as f32 + n / 10_000.0;
        let memory = shape.weight_bytes() / MEMORY_RATE as f32 * uneven;
        on_chip.max(memory) + 0.1 * on_chip.min(memory)
    }

    pub fn launch(&self, name: &'static str, shape: &MatmulShape, target: Target, args: GemmArgs) -> Launch {
        let Self { tile_m, tile_n, cluster_m, cluster_n } = *self;
        let ((depth, stages), blocks, x_rows) =
            (self.ring(shape, target), self.blocks(shape, target), self.x_rows(shape));
        let read_once = shape.likely_rows <= tile_m * cluster_m;
        let plane_of_all = blocks * tile_n * LINE / cluster_m;
        let early_planes = shape.planes.min(stages * depth + EARLY_L2_BYTES / plane_of_all);
        let plane_cycles = plane_of_all / MEMORY_RATE;
        let args = GemmArgs {
            early_planes,
            plane_cycles,
            x_rows,
            depth,
            stages,
            cluster_m,
            cluster_n,
            read_once: read_once.into(),
            ..args
        };
        let constants = vec![
            ("TILE_M", tile_m),
            ("TILE_N", tile_n),
            ("EPILOGUE", shape.epilogue),
            ("OPERANDS", shape.operands),
            ("BIAS", u32::from(args.bias.0 != 0)),
        ];
        let ring_bytes = stages * depth * self.plane_bytes(shape);
        if !target.hopper {
            let variant = Variant::with("gemm_plain.cu", constants);
            let launch = Launch::new(variant, "gemm", self.tiles(shape) as usize, 2 * tile_m, args);
            return Launch { name, shared_bytes: ring_bytes, ..launch };
        }
        let borrows_registers = tile_m == 128 && tile_n * if shape.operands == FP8_BLOCKS { 2 } else { 1 } > 128;
        let threads = 2 * tile_m + if borrows_registers { 128 } else { 32 };
        // The last stage's warpgroups read a whole tile of x, however few rows it holds.
        let overhang = ((tile_m - x_rows) * LINE).saturating_sub(stages * depth * tile_n * LINE);
        let launch = Launch::new(Variant::with("gemm_hopper.cu", constants), "gemm", blocks as usize, threads, args);
        Launch { name, shared_bytes: BARRIER_BYTES + ring_bytes + overhang, cluster: self.cluster(), ..launch }
    }
}

#[cfg(test)]
mod tests;
