//! The tilings of `gemm_hopper.cu` and `gemm_plain.cu`, whose weights are planes.

use super::{MEMORY_RATE, MatmulShape, Tiling};
use crate::abi::*;
use crate::driver::wgmma::WIDTHS;
use crate::lower::Operands;

const LONG_CHAIN_PLANES: u32 = 128;
const LONG_CHAIN_DEPTH: u32 = 12;

pub fn routed_tile_m(shape: &MatmulShape, target: Target) -> u32 {
    if target.hopper && shape.likely_rows > 56 { 128 } else { 64 }
}

pub fn tilings(shape: &MatmulShape, target: Target) -> Vec<Tiling> {
    let tiling =
        |(tile_m, tile_n), (cluster_m, cluster_n)| Tiling { tile_m, tile_n, cluster_m, cluster_n, is_paired: false };
    let mut all: Vec<Tiling> = if target.hopper {
        let sizes = [64, 128].into_iter().flat_map(|tile_m| WIDTHS.map(|tile_n| (tile_m, tile_n)));
        // Larger clusters cannot use every multiprocessor.
        sizes.flat_map(|size| [(1, 1), (2, 1), (1, 2)].map(|cluster| tiling(size, cluster))).collect()
    } else {
        [(64, 32), (64, 64), (64, 128), (128, 128)].map(|size| tiling(size, (1, 1))).into()
    };
    all.retain(|t| {
        let height = if shape.routed {
            t.tile_m == routed_tile_m(shape, target) && t.cluster_m == 1
        } else {
            t.tile_m * t.cluster_m < shape.rows + t.tile_m && (t.tile_m == 64 || shape.rows > 64)
        };
        let width = (shape.epilogue != GATED || t.tile_n.is_multiple_of(32))
            && (shape.operands != Operands::Fp8Blocks || t.tile_n <= 128);
        height && width && t.tile_n >= 16
    });
    all
}

fn x_rows(t: &Tiling, shape: &MatmulShape) -> u32 {
    t.tile_m.min(shape.rows.next_multiple_of(8))
}

fn plane_bytes(t: &Tiling, shape: &MatmulShape) -> u32 {
    (x_rows(t, shape) + t.tile_n) * LINE
}

/// Whether few rows go through a long sum in the narrowest tile, as in a rank's shard. Each barrier then delays the sum.
fn is_one_long_chain(t: &Tiling, shape: &MatmulShape) -> bool {
    t.tile_n == 16
        && x_rows(t, shape) == 8
        && shape.planes >= LONG_CHAIN_PLANES
        && shape.operands != Operands::Fp8Blocks
}

/// Planes in a stage, and stages. Deep stages mean fewer barriers; shallow ones are refilled sooner.
fn ring(t: &Tiling, shape: &MatmulShape, target: Target) -> (u32, u32) {
    if !target.hopper {
        let fitting = t.plain_capacity(shape, target) / (PLAIN_STAGES * plane_bytes(t, shape));
        return (fitting.clamp(1, shape.planes.div_ceil(PLAIN_STAGES)), PLAIN_STAGES);
    }
    // A small matmul is all latency, so it leaves room for the next one to fetch its weights meanwhile.
    let half = target.shared_bytes / 2 - BARRIER_BYTES;
    let small = shape.likely_rows <= 16 && shape.weight_bytes() <= (half * target.multiprocessors) as f32;
    let capacity = if small { half } else { target.shared_bytes };
    let fitting = ((capacity - BARRIER_BYTES) / plane_bytes(t, shape)).max(3);
    let deepest = if is_one_long_chain(t, shape) { LONG_CHAIN_DEPTH } else { 4 };
    let depth = (fitting / 6).clamp(1, deepest).min(shape.planes.div_ceil(3));
    let needed = shape.planes.div_ceil(depth) * t.tiles(shape).div_ceil(t.blocks(shape, target));
    (depth, (fitting / depth).min(needed.max(3)).min(32))
}

/// From rates measured on an H100: a plane takes as long as the slowest of the
/// tensor cores, the block's own intake, and L2; and the weights cannot come faster than memory gives them.
pub fn cycles(t: &Tiling, shape: &MatmulShape, target: Target) -> f32 {
    let blocks = t.blocks(shape, target);
    let waves = t.tiles(shape).div_ceil(blocks) as f32;
    let (n, rows) = (t.tile_n as f32, x_rows(t, shape).min(shape.likely_rows.next_multiple_of(8)) as f32);
    let line = LINE as f32;
    let multiply = ((t.tile_m / 64) as f32 * 2.2 * n).max(165.0);
    let intake = (rows + n) * line / 43.0;
    let from_l2 = blocks as f32 * (rows / t.cluster_n as f32 + n / t.cluster_m as f32) * line / 3900.0;
    let finish = rows * n * if shape.epilogue == ADD_TO_RESIDUAL { 0.6 } else { 0.13 };
    let plane = multiply.max(intake).max(from_l2) + 0.03 * from_l2;
    let on_chip = waves * (shape.planes as f32 * plane + finish) + 300.0 * (t.cluster() - 1) as f32;
    // Memory is fastest when every multiprocessor reads, in narrow tiles, and none waits for a neighbour.
    let unused = 1.0 - t.tiles(shape) as f32 / (waves * target.multiprocessors as f32);
    let uneven = 1.0 + 0.3 * unused + 0.03 * (t.cluster() - 1) as f32 + n / 10_000.0;
    let memory = shape.weight_bytes() / MEMORY_RATE as f32 * uneven;
    on_chip.max(memory) + 0.1 * on_chip.min(memory)
}

pub fn launch(t: &Tiling, shape: &MatmulShape, target: Target, args: GemmArgs) -> Launch {
    let Tiling { tile_m, tile_n, cluster_m, .. } = *t;
    let (depth, stages) = ring(t, shape, target);
    let blocks = t.blocks(shape, target);
    let x_rows = x_rows(t, shape);
    let args = t.with_fetching(shape, blocks * tile_n * LINE / cluster_m, GemmArgs { x_rows, depth, stages, ..args });
    let operands = match shape.operands {
        Operands::Fp8 => FP8,
        Operands::Fp8Blocks => FP8_BLOCKS,
        _ => BF16,
    };
    let mut constants = vec![
        ("TILE_M", tile_m),
        ("TILE_N", tile_n),
        ("EPILOGUE", shape.epilogue),
        ("ACTIVATION", shape.activation),
        ("OPERANDS", operands),
        ("BIAS", u32::from(args.bias.0 != 0)),
    ];
    let ring_bytes = stages * depth * plane_bytes(t, shape);
    if !target.hopper {
        let variant = Variant::with("gemm_plain.cu", constants);
        let launch = Launch::new(variant, "gemm", t.tiles(shape) as usize, 2 * tile_m, args);
        return Launch { shared_bytes: ring_bytes, ..launch };
    }
    constants.extend(is_one_long_chain(t, shape).then_some(("PLANES_AT_ONCE", LONG_CHAIN_DEPTH)));
    let borrows_registers = tile_m == 128 && tile_n * if operands == FP8_BLOCKS { 2 } else { 1 } > 128;
    let threads = 2 * tile_m + if borrows_registers { 128 } else { 32 };
    // The last stage's warpgroups read a whole tile of x, however few rows it holds.
    let overhang = ((tile_m - x_rows) * LINE).saturating_sub(stages * depth * tile_n * LINE);
    let launch = Launch::new(Variant::with("gemm_hopper.cu", constants), "gemm", blocks as usize, threads, args);
    Launch { shared_bytes: BARRIER_BYTES + ring_bytes + overhang, cluster: t.cluster(), ..launch }
}
