//! Chooses how a product is cut into tiles. Every choice gives the same bits, so this is about speed alone.

use crate::abi::{ADD_TO_STREAM, BARRIER_BYTES, FP8_BLOCKS, GemmArgs, LINE, PLAIN_STAGES, SWIGLU};
use crate::launch::{Launch, Target, Variant};
use crate::wgmma::WIDTHS;

pub fn knob(name: &str, default: u32) -> u32 {
    std::env::var(name).map_or(default, |v| v.parse().unwrap())
}

/// Shared memory for a block that has a multiprocessor to itself, and for one that leaves room for the next kernel's.
const WHOLE: u32 = 227 << 10;
const HALF: u32 = 112 << 10;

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
    /// The most shared memory to take.
    pub room: u32,
}

impl Product {
    /// The two products of a layer of experts share their row tiles, so the height depends on the rows alone.
    pub fn routed_tile_m(&self, target: Target) -> u32 {
        if target.hopper && self.likely_rows > 56 { 128 } else { 64 }
    }

    pub fn tilings(&self, target: Target) -> Vec<Tiling> {
        let mut all = Vec::new();
        if !target.hopper {
            let shapes = [(64, 32), (64, 64), (64, 128), (128, 128)];
            all.extend(shapes.map(|(tile_m, tile_n)| Tiling {
                tile_m,
                tile_n,
                cluster_m: 1,
                cluster_n: 1,
                room: 96 << 10,
            }));
        }
        for tile_m in [64, 128].into_iter().filter(|_| target.hopper) {
            for tile_n in WIDTHS {
                for (cluster_m, cluster_n) in [(1, 1), (1, 2), (2, 1), (2, 2), (1, 4)] {
                    all.extend([HALF, WHOLE].map(|room| Tiling { tile_m, tile_n, cluster_m, cluster_n, room }));
                }
            }
        }
        all.retain(|t| {
            let height = if self.routed {
                t.tile_m == self.routed_tile_m(target) && t.cluster_m == 1
            } else {
                t.tile_m * t.cluster_m < self.rows + t.tile_m && (t.tile_m == 64 || self.rows > 64)
            };
            let width = (self.epilogue != SWIGLU || t.tile_n.is_multiple_of(32))
                && (self.operands != FP8_BLOCKS || t.tile_n <= 128);
            height && width && t.ring(self, target).1 >= 3.min(self.planes)
        });
        all
    }

    pub fn best_tiling(&self, target: Target) -> Tiling {
        let best =
            self.tilings(target).into_iter().min_by(|a, b| a.cycles(self, target).total_cmp(&b.cycles(self, target)));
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
        let fitting = (self.room - BARRIER_BYTES) / self.plane_bytes(product);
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
        // A cluster lies within one group of multiprocessors, and groups are not all multiples of four.
        let usable = if self.cluster() > 2 && self.room == WHOLE {
            target.multiprocessors * 10 / 11
        } else {
            target.multiprocessors
        };
        self.tiles(product).min(usable / self.cluster() * self.cluster())
    }

    /// An estimate of the product's time.
    fn cycles(&self, product: &Product, target: Target) -> f32 {
        let blocks = self.blocks(product, target);
        let waves = self.tiles(product).div_ceil(blocks) as f32;
        let (n, rows) = (self.tile_n as f32, self.x_rows(product).min(product.likely_rows.next_multiple_of(8)) as f32);
        let line = LINE as f32;
        let multiply = 4.0 * (self.tile_m / 64) as f32 * (n / 2.0).max(16.0 + n / 4.0);
        let receive = (rows + n) * line / 40.0;
        let from_l2 = blocks as f32 * (rows / self.cluster_n as f32 + n / self.cluster_m as f32) * line / 2800.0;
        let in_flight = self.ring(product, target);
        let latency = 1500.0 / (in_flight.0 * (in_flight.1 - 1)) as f32;
        let finish = rows * n * if product.epilogue == ADD_TO_STREAM { 0.25 } else { 0.08 };
        let stream = (product.experts * product.channels * product.planes) as f32 * line / 1800.0;
        let on_chip = waves * (product.planes as f32 * multiply.max(receive).max(from_l2).max(latency) + finish);
        let start = if self.room == WHOLE { 3000.0 } else { 0.0 } + 300.0 * (self.cluster() - 1) as f32;
        on_chip.max(stream) + 0.1 * on_chip.min(stream) + start
    }

    pub fn launch(&self, name: &'static str, product: &Product, target: Target, args: GemmArgs) -> Launch {
        let Self { tile_m, tile_n, cluster_m, cluster_n, .. } = *self;
        let ((depth, stages), blocks, x_rows) =
            (self.ring(product, target), self.blocks(product, target), self.x_rows(product));
        let read_once = product.likely_rows <= tile_m * cluster_m;
        let prefetch =
            if read_once { (knob("TM_PREFETCH", 8) << 20) / (blocks * tile_n / cluster_m * LINE) } else { 0 };
        let args =
            GemmArgs { x_rows, depth, stages, cluster_m, cluster_n, prefetch, read_once: read_once.into(), ..args };
        let constants = vec![
            ("TILE_M", tile_m),
            ("TILE_N", tile_n),
            ("EPILOGUE", product.epilogue),
            ("OPERANDS", product.operands),
            ("BIAS", u32::from(args.bias.0 != 0)),
        ];
        let ring_bytes = stages * depth * self.plane_bytes(product);
        if !target.hopper {
            let variant = Variant { file: "gemm_plain.cu", constants };
            let launch = Launch::new(variant, "gemm", self.tiles(product) as usize, 2 * tile_m, args);
            return Launch { name, shared_bytes: ring_bytes, ..launch };
        }
        let borrows_registers = tile_m == 128 && tile_n * if product.operands == FP8_BLOCKS { 2 } else { 1 } > 128;
        let threads = 2 * tile_m + if borrows_registers { 128 } else { 32 };
        // The last stage's warpgroups read a whole tile of x, however few rows it holds.
        let overhang = ((tile_m - x_rows) * LINE).saturating_sub(stages * depth * tile_n * LINE);
        let launch = Launch::new(Variant { file: "gemm_hopper.cu", constants }, "gemm", blocks as usize, threads, args);
        Launch { name, shared_bytes: BARRIER_BYTES + ring_bytes + overhang, cluster: self.cluster(), ..launch }
    }
}

#[cfg(test)]
mod tests;
