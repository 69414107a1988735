//! The tilings of `packed_hopper.cu` and `packed_plain.cu`, whose weights are slabs.

use super::{MEMORY_RATE, MatmulShape, Tiling};
use crate::abi::*;
use crate::lower::{Operands, SLAB_CHANNELS, SlabFormat};

const SLAB_PLANES: u32 = 2 * SLAB_INPUTS / LINE;
/// Each height of a tile is a kernel to compile.
const HOPPER_HEIGHTS: [u32; 7] = [8, 16, 32, 64, 128, 192, 256];
const PLAIN_HEIGHTS: [u32; 4] = [8, 16, 32, 64];
/// A shorter sum gains less from being halved than the halves take to meet. Changes the bits.
const LEAST_HALVED_SLABS: u32 = 8;
/// Deeper stages mean fewer barriers; shallower ones are refilled sooner.
const MOST_STAGE_SLABS: u32 = 8;

/// The parts of each sum. It may not depend on the rows. Lossless weights sum as unpacked ones do.
fn halves(shape: &MatmulShape) -> u32 {
    let is_low_bit = shape.operands != Operands::Packed(SlabFormat::Lossless);
    if is_low_bit && shape.epilogue == ADD_TO_RESIDUAL && slabs(shape) >= LEAST_HALVED_SLABS { 2 } else { 1 }
}

fn slabs(shape: &MatmulShape) -> u32 {
    shape.planes.div_ceil(SLAB_PLANES)
}

/// Real text favours some experts, so there is room for twice the likely rows.
pub fn routed_tile_m(shape: &MatmulShape, target: Target) -> u32 {
    (2 * shape.likely_rows).min(shape.rows).next_power_of_two().clamp(8, if target.hopper { 128 } else { 64 })
}

pub fn tilings(shape: &MatmulShape, format: SlabFormat, target: Target) -> Vec<Tiling> {
    let heights: &[u32] = if target.hopper { &HOPPER_HEIGHTS } else { &PLAIN_HEIGHTS };
    let highest = heights.iter().copied().find(|&height| height >= shape.rows).unwrap_or(u32::MAX);
    let is_wanted = |height| if shape.routed { height == routed_tile_m(shape, target) } else { height <= highest };
    let mut all = Vec::new();
    for &tile_m in heights.iter().filter(|&&height| is_wanted(height)) {
        // As many warps as have registers.
        let widths: &[u32] = match (target.hopper, tile_m) {
            (true, ..=64) => &[64, 128, 192],
            (true, _) => &[64, 128],
            (false, ..=32) => &[32, 64, 128],
            (false, _) => &[64, 128, 256],
        };
        for &tile_n in widths {
            let alone = Tiling { tile_m, tile_n, cluster_m: 1, cluster_n: 1, is_paired: false };
            all.push(alone);
            if target.hopper && tile_m >= 32 {
                all.push(Tiling { cluster_n: 2, ..alone });
            }
            // On Hopper, a pair of blocks computes only one tile.
            let may_pair = if target.hopper {
                tile_m <= 64 && tile_n <= 128 && 2 * alone.tiles(shape) <= target.multiprocessors
            } else {
                tile_m <= 32 && tile_n <= 64
            };
            if may_pair && halves(shape) == 2 {
                all.push(Tiling { is_paired: true, ..alone });
            }
        }
    }
    all.retain(|t| Memory::new(t, format, target).bytes(1, PLAIN_STAGES) <= target.shared_bytes);
    all
}

/// What a block's shared memory must hold, in bytes.
struct Memory {
    /// For each slab of inputs in a ring: the tile's weights, and its rows of x.
    weight: u32,
    x: u32,
    rings: u32,
    others: u32,
}

impl Memory {
    fn new(t: &Tiling, format: SlabFormat, target: Target) -> Self {
        let of_channels = |channels: u32| channels / SLAB_CHANNELS as u32 * format.bytes() as u32;
        // Warps read one slab past the last of a stripe.
        let mut others = of_channels(STRIPE_CHANNELS);
        if target.hopper {
            let first_half = if t.is_paired { t.tile_m * t.tile_n * size_of::<f32>() as u32 } else { 0 };
            others = BARRIER_BYTES + others.max(first_half);
        }
        let rings = if t.is_paired && !target.hopper { 2 } else { 1 };
        Self { weight: of_channels(t.tile_n), x: SLAB_PLANES * t.tile_m * LINE, rings, others }
    }

    fn bytes(&self, depth: u32, stages: u32) -> u32 {
        self.rings * stages * depth * (self.weight + self.x) + self.others
    }
}

/// Slabs in a stage, and stages.
fn ring(t: &Tiling, shape: &MatmulShape, memory: &Memory, target: Target) -> (u32, u32) {
    let capacity = if target.hopper { target.shared_bytes } else { t.plain_capacity(shape, target) };
    let fitting = capacity.saturating_sub(memory.others) / (memory.rings * (memory.weight + memory.x));
    let of_pass = slabs(shape).div_ceil(halves(shape));
    let depth = 1 << (fitting / PLAIN_STAGES).min(of_pass.div_ceil(2)).clamp(1, MOST_STAGE_SLABS).ilog2();
    if !target.hopper {
        return (depth, PLAIN_STAGES);
    }
    // Unless a matmul is short, that leaves no room for another block. Two of one launch on a multiprocessor would
    // slow each other, while others stood idle.
    let needed = slabs(shape).div_ceil(depth) * t.tiles(shape).div_ceil(t.blocks(shape, target));
    (depth, (fitting / depth).min(needed.max(3)).min(32))
}

/// From rates measured on an H100. A slab takes as long as the slowest of one warp's chain of sums, its scheduler, the
/// tensor cores, the block's own intake, and L2; and the weights cannot come faster than memory gives them.
pub fn cycles(t: &Tiling, shape: &MatmulShape, format: SlabFormat, target: Target) -> f32 {
    let blocks = t.blocks(shape, target);
    let waves = t.tiles(shape).div_ceil(blocks) as f32;
    let (rows, warpgroups) = (t.tile_m as f32, t.tile_n as f32 / 64.0);
    let Memory { weight, x, .. } = Memory::new(t, format, target);
    let (weight, x) = (weight as f32, x as f32);
    let sides = if t.is_paired { 2.0 } else { 1.0 };
    let slabs = slabs(shape) as f32 / sides;
    let finish = rows * t.tile_n as f32 * if shape.epilogue == ADD_TO_RESIDUAL { 0.4 } else { 0.13 };
    let on_chip = if target.hopper {
        let multiply = (warpgroups * (4.1 * rows + 40.0).max(205.0)).max(2.6 * rows + 270.0);
        let from_l2 = sides * blocks as f32 * (weight + x / t.cluster_n as f32) / 3900.0;
        let slab = multiply.max((weight + x) / 43.0).max(from_l2) + 0.1 * from_l2;
        let meeting = if t.cluster() > 1 || t.is_paired { 500.0 } else { 0.0 };
        // On the multiprocessors that it leaves free, the next matmul starts to fetch its weights meanwhile.
        let in_the_way = 6000.0 * sides * blocks as f32 / target.multiprocessors as f32;
        waves * (slabs * slab + finish) + meeting + in_the_way
    } else {
        // The blocks of a multiprocessor run side by side, and share its four schedulers.
        let alone = (6.0 * rows + 240.0) * warp_groups(t) as f32;
        let together = sides * waves * (warpgroups * (7.0 * rows + 140.0) + (weight + x) / 60.0);
        slabs * (alone.max(together) + 0.1 * alone.min(together)) + waves * finish
    };
    let unused = 1.0 - t.tiles(shape) as f32 / (waves * target.multiprocessors as f32);
    let memory = shape.weight_bytes() / MEMORY_RATE as f32 * (1.0 + 0.1 * unused);
    on_chip.max(memory) + 0.1 * on_chip.min(memory)
}

/// The groups of 16 channels that a warp of the plain kernel has. With two, it reads x half as often.
fn warp_groups(t: &Tiling) -> u32 {
    if t.tile_m > 32 { 2 } else { 1 }
}

pub fn launch(t: &Tiling, shape: &MatmulShape, format: SlabFormat, target: Target, args: GemmArgs) -> Launch {
    let Tiling { tile_m, tile_n, is_paired, .. } = *t;
    let memory = Memory::new(t, format, target);
    let (depth, stages) = ring(t, shape, &memory, target);
    let sides = if is_paired { 2 } else { 1 };
    let blocks = sides * t.blocks(shape, target);
    let args = GemmArgs { x_rows: tile_m, depth: depth * SLAB_PLANES, stages, tile_channels: tile_n, ..args };
    let mut args = t.with_fetching(shape, blocks * memory.weight / SLAB_PLANES, args);
    // Each block fetches early from one half alone.
    args.early_planes = args.early_planes.min(slabs(shape) / halves(shape) * SLAB_PLANES);
    let mut constants = vec![
        ("TILE_M", tile_m),
        ("EPILOGUE", shape.epilogue),
        ("ACTIVATION", shape.activation),
        ("BIAS", u32::from(args.bias.0 != 0)),
        ("HALVES", halves(shape)),
        ("PAIRED", is_paired.into()),
    ];
    constants.extend(format.constants());
    let launch = if target.hopper {
        constants.push(("ROUTED", shape.routed.into()));
        let threads = 2 * tile_n + if tile_m > 128 { 128 } else { 32 };
        let launch = Launch::new(Variant::with("packed_hopper.cu", constants), "gemm", blocks as usize, threads, args);
        Launch { cluster: sides * t.cluster(), ..launch }
    } else {
        constants.push(("WARP_GROUPS", warp_groups(t)));
        let threads = sides * (2 * tile_n / warp_groups(t) + PACKED_LOADERS);
        Launch::new(Variant::with("packed_plain.cu", constants), "gemm", t.tiles(shape) as usize, threads, args)
    };
    Launch { shared_bytes: memory.bytes(depth, stages), ..launch }
}
