//! Chooses how a product is cut into tiles. Every choice gives the same bits, so this is about speed alone.

use crate::abi::{ADD_TO_STREAM, BARRIER_BYTES, FP8_BLOCKS, GemmArgs, LINE, PLAIN_STAGES, SWIGLU};
use crate::launch::{Launch, Target, Variant};
use crate::wgmma::WIDTHS;

/// The most shared memory that a block can have on Hopper.
pub const SHARED_BYTES: u32 = 227 << 10;
/// Bytes from memory in a cycle.
const MEMORY_RATE: u32 = 1800;
/// Weights that wait in L2 for a product to start. More would push out what the running kernel needs.
const EARLY_L2_BYTES: u32 = 12 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub epilogue: u32,
    pub operands: u32,
    pub channels: u32,
    pub planes: u32,
    /// The most rows; for experts, of any one.
    pub rows: u32,
    /// How many experts are likely to have rows, and how many each; 1 and `rows` for a dense product.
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

impl Product {
    fn weight_bytes(&self) -> f32 {
        (self.experts * self.channels) as f32 * (self.planes * LINE) as f32
    }

    /// The two products of a layer of experts share their row tiles, so the height depends on the rows alone.
    pub fn routed_tile_m(&self, target: Target) -> u32 {
        if target.hopper && self.likely_rows > 56 { 128 } else { 64 }
    }

    pub fn tilings(&self, target: Target) -> Vec<Tiling> {
        let tiling = |(tile_m, tile_n), (cluster_m, cluster_n)| Tiling { tile_m, tile_n, cluster_m, cluster_n };
        let mut all: Vec<Tiling> = if target.hopper {
            let shapes = [64, 128].into_iter().flat_map(|tile_m| WIDTHS.map(|tile_n| (tile_m, tile_n)));
            // Larger clusters cannot use every multiprocessor.
            shapes.flat_map(|shape| [(1, 1), (2, 1), (1, 2)].map(|cluster| tiling(shape, cluster))).collect()
        } else {
            [(64, 32), (64, 64), (64, 128), (128, 128)].map(|shape| tiling(shape, (1, 1))).into()
        };
        all.retain(|t| {
            let height = if self.routed {
                t.tile_m == self.routed_tile_m(target) && t.cluster_m == 1
            } else {
                t.tile_m * t.cluster_m < self.rows + t.tile_m && (t.tile_m == 64 || self.rows > 64)
            };
            let width = (self.epilogue != SWIGLU || t.tile_n.is_multiple_of(32))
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
        best.expect("a narrow tile fits every product")
    }
}

impl Tiling {
    fn x_rows(&self, product: &Product) -> u32 {
        self.tile_m.min(product.rows.next_multiple_of(8))
    }

    fn cluster(&self) -> u32 {
        self.cluster_m * self.cluster_n
    }

    fn plane_bytes(&self, product: &Product) -> u32 {
        (self.x_rows(product) + self.tile_n) * LINE
    }

    /// Planes in a stage, and stages. Deep stages mean fewer barriers; shallow ones are refilled sooner.
    fn ring(&self, product: &Product, target: Target) -> (u32, u32) {
        // A small product is all latency, so it leaves room for the next one to fetch its weights meanwhile.
        let half = SHARED_BYTES / 2 - BARRIER_BYTES;
        let small = product.likely_rows <= 16 && product.weight_bytes() <= (half * target.multiprocessors) as f32;
        let room = if small { half } else { SHARED_BYTES };
        let fitting = ((room - BARRIER_BYTES) / self.plane_bytes(product)).max(3);
        if !target.hopper {
            return (1, PLAIN_STAGES);
        }
        let depth = (fitting / 6).clamp(1, 4).min(product.planes.div_ceil(3));
        let needed = product.planes.div_ceil(depth) * self.tiles(product).div_ceil(self.blocks(product, target));
        (depth, (fitting / depth).min(needed.max(3)).min(32))
    }

    fn row_tiles(&self, product: &Product) -> u32 {
        product.experts * product.likely_rows.div_ceil(self.tile_m).next_multiple_of(self.cluster_m)
    }

    fn tiles(&self, product: &Product) -> u32 {
        self.row_tiles(product) * product.channels.div_ceil(self.tile_n).next_multiple_of(self.cluster_n)
    }

    fn blocks(&self, product: &Product, target: Target) -> u32 {
        self.tiles(product).min(target.multiprocessors / self.cluster() * self.cluster())
    }

    /// An estimate of the product's time, from rates measured on an H100: a plane takes as long as the slowest of the
    /// tensor cores, the block's own intake, and L2; and the weights cannot come faster than memory gives them.
    fn cycles(&self, product: &Product, target: Target) -> f32 {
        let blocks = self.blocks(product, target);
        let waves = self.tiles(product).div_ceil(blocks) as f32;
        let (n, rows) = (self.tile_n as f32, self.x_rows(product).min(product.likely_rows.next_multiple_of(8)) as f32);
        let line = LINE as f32;
        let multiply = ((self.tile_m / 64) as f32 * 2.2 * n).max(165.0);
        let intake = (rows + n) * line / 43.0;
        let from_l2 = blocks as f32 * (rows / self.cluster_n as f32 + n / self.cluster_m as f32) * line / 3900.0;
        let finish = rows * n * if product.epilogue == ADD_TO_STREAM { 0.6 } else { 0.13 };
        let plane = multiply.max(intake).max(from_l2) + 0.03 * from_l2;
        let on_chip = waves * (product.planes as f32 * plane + finish) + 300.0 * (self.cluster() - 1) as f32;
        // Memory is fastest when every multiprocessor reads, in narrow tiles, and none waits for a neighbour.
        let unused = 1.0 - self.tiles(product) as f32 / (waves * target.multiprocessors as f32);
        let uneven = 1.0 + 0.3 * unused + 0.03 * (self.cluster() - 1) as f32 + n / 10_000.0;
        let memory = product.weight_bytes() / MEMORY_RATE as f32 * uneven;
        on_chip.max(memory) + 0.1 * on_chip.min(memory)
    }

    pub fn launch(&self, name: &'static str, product: &Product, target: Target, args: GemmArgs) -> Launch {
        let Self { tile_m, tile_n, cluster_m, cluster_n } = *self;
        let ((depth, stages), blocks, x_rows) =
            (self.ring(product, target), self.blocks(product, target), self.x_rows(product));
        let read_once = product.likely_rows <= tile_m * cluster_m;
        let plane_of_all = blocks * tile_n * LINE / cluster_m;
        let early_planes = product.planes.min(stages * depth + EARLY_L2_BYTES / plane_of_all);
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
            ("EPILOGUE", product.epilogue),
            ("OPERANDS", product.operands),
            ("BIAS", u32::from(args.bias.0 != 0)),
        ];
        let ring_bytes = stages * depth * self.plane_bytes(product);
        if !target.hopper {
            let variant = Variant::with("gemm_plain.cu", constants);
            let launch = Launch::new(variant, "gemm", self.tiles(product) as usize, 2 * tile_m, args);
            return Launch { name, shared_bytes: ring_bytes, ..launch };
        }
        let borrows_registers = tile_m == 128 && tile_n * if product.operands == FP8_BLOCKS { 2 } else { 1 } > 128;
        let threads = 2 * tile_m + if borrows_registers { 128 } else { 32 };
        // The last stage's warpgroups read a whole tile of x, however few rows it holds.
        let overhang = ((tile_m - x_rows) * LINE).saturating_sub(stages * depth * tile_n * LINE);
        let launch = Launch::new(Variant::with("gemm_hopper.cu", constants), "gemm", blocks as usize, threads, args);
        Launch { name, shared_bytes: BARRIER_BYTES + ring_bytes + overhang, cluster: self.cluster(), ..launch }
    }
}

#[cfg(test)]
mod tests;
