//! Lists the launches of a matmul, and of what prepares its input.

use super::pass::{Batch, Pass};
use super::tiling::MatmulShape;
use crate::abi::*;
use crate::lower::steps::{Matmul, MatmulOutput};
use crate::lower::{Matrix, PLANE_CHANNELS};

/// Low tiles of `shrink` keep more multiprocessors at work, and high ones read the factors less often.
const MOST_ROWS_IN_LOW_TILES: usize = 256;
/// The shared memory of a block with a low tile. The matmuls leave it that, so that it can start beside them.
const LOW_TILE_BYTES: u32 = 11 << 10;
/// While `shrink` has fewer blocks than this for each multiprocessor, more of them share the adapters in a tile.
const SHRINK_BLOCKS: usize = 2;

/// The tiles that `gather` has cut the experts' queues into: the list, its length, and the rows that it spans.
#[derive(Clone, Copy)]
pub struct Queued {
    pub tiles: Ptr<ExpertTile>,
    pub tile_count: Ptr<u32>,
    pub row_count: Ptr<u32>,
    /// There are no more than this many.
    pub most_tiles: usize,
    /// Each row's adapter slot, or null.
    pub adapters: Ptr<u32>,
    /// No matmul has waited for them yet.
    pub are_new: bool,
}

impl<B: Batch> Pass<'_, B> {
    pub fn matmul(&mut self, step: &Matmul) {
        self.queued_matmul(step, None);
    }

    pub fn queued_matmul(&mut self, step: &Matmul, queued: Option<Queued>) {
        let (plan, matrix) = (self.plan, &step.matrix);
        let rows = plan[step.input.planes].rows;
        let live = self.batch.live(rows.origin);
        let Normed { values: x, squares } = self.normed(step.input);
        let mut args = GemmArgs {
            live: queued.map_or(live, |queued| queued.tile_count),
            expert_tiles: queued.map_or(Ptr::default(), |queued| queued.tiles),
            awaits_tiles: queued.is_some_and(|queued| queued.are_new).into(),
            x,
            squares,
            inverse_width: 1.0 / matrix.inputs as f32,
            eps: step.input.norm.map_or(0.0, |norm| norm.eps),
            ..GemmArgs::default()
        };
        if let Some([values, uses]) = step.shrunk {
            args.updates = matrix.updates;
            args.shrunk = Shrunk { values: plan[values].ptr(), rows: self.rows(values) as u32, uses: plan[uses].ptr() };
            self.shrink(step, queued, &args);
        }
        if let Some([to, scales]) = step.quantized {
            (args.x, args.row_scales) = (self.planes(to), plan[scales].ptr());
            let width = matrix.inputs.next_multiple_of(8) as u32;
            let live = queued.map_or(live, |queued| queued.row_count);
            let quantize =
                QuantizeArgs { stamp: self.stamp(), live, from: x, to: args.x, scales: args.row_scales, width };
            self.quantize(self.rows(to), quantize);
        }
        if let Some(to) = step.reordered {
            args.x = self.planes(to);
            let width = matrix.inputs.next_multiple_of(PLANE_CHANNELS) as u32;
            let GemmArgs { live, expert_tiles, .. } = args;
            let reorder = ReorderArgs {
                stamp: self.stamp(),
                live,
                expert_tiles,
                from: x,
                to: args.x,
                width,
                orders: matrix.order,
            };
            let launch = Launch::new(Variant::of("rows.cu"), "reorder", self.rows(to), 256, reorder);
            self.push(Launch { shared_bytes: 2 * width, ..launch });
        }
        let mut function = 0;
        let epilogue = match step.output {
            MatmulOutput::Planes { to, activation } => {
                (args.out, args.clamp, function) = (self.planes(to), activation.clamp, activation.function);
                if activation.is_gated { GATED } else { STORE_BF16 }
            }
            MatmulOutput::Plain { to, factor } => {
                (args.logits, args.logits_stride, args.factor) = (plan[to].ptr(), plan[to].width as u32, factor);
                STORE_F32
            }
            MatmulOutput::AddTo { residual, factor } => {
                (args.residual, args.factor) = (self.residual(residual), factor);
                ADD_TO_RESIDUAL
            }
        };
        let shape = MatmulShape::new(matrix, epilogue, self.batch.rows(rows.origin), rows.routing);
        self.gemm(step.name, matrix, MatmulShape { activation: function, ..shape }, args);
    }

    fn shrink(&mut self, step: &Matmul, queued: Option<Queued>, of_matmul: &GemmArgs) {
        let GemmArgs { live, expert_tiles, x, updates, shrunk, .. } = *of_matmul;
        let origin = self.plan[step.input.planes].rows.origin;
        let rows = self.batch.rows(origin);
        let tile_rows = if rows <= MOST_ROWS_IN_LOW_TILES { 8 } else { 32 };
        let tiles = queued.map_or(rows.div_ceil(tile_rows), |queued| queued.most_tiles);
        let Target { hopper, multiprocessors, .. } = self.plan.target;
        // Experts have tiles enough to keep the card busy. This changes the bits, so it may not depend on the rows.
        let team = if hopper && !step.is_of_expert { CLUSTER_BLOCKS } else { 1 };
        let pieces = updates.parts * updates.chunks;
        let room = SHRINK_BLOCKS * multiprocessors as usize / (tiles * (team * pieces) as usize).max(1);
        let sharers = room.min(rows).clamp(1, tile_rows);
        let args = ShrinkArgs {
            stamp: self.stamp(),
            live,
            expert_tiles,
            x,
            has_heads: (step.matrix.head_channels > 0).into(),
            slots: queued.map_or(self.batch.adapters(origin), |queued| queued.adapters),
            sharers: sharers as u32,
            updates,
            to: shrunk,
        };
        let variant = Variant::with("shrink.cu", vec![("OCTETS", tile_rows as u32 / 8), ("BLOCKS", team)]);
        let grid = [(tiles * sharers) as u32 * team, pieces];
        self.push(Launch { grid, cluster: team, ..Launch::new(variant, "shrink", 0, 256, args) });
    }

    fn quantize(&mut self, rows: usize, args: QuantizeArgs) {
        // A few rows want many threads each; many rows want many blocks on a multiprocessor.
        let threads = (args.width / 8).next_multiple_of(32).min(if rows <= 256 { 768 } else { 256 });
        let launch = Launch::new(Variant::of("rows.cu"), "quantize", rows, threads, args);
        self.push(Launch { shared_bytes: 2 * args.width, ..launch });
    }

    /// `args` says where the input is, and where the result goes.
    pub fn gemm(&mut self, name: &'static str, matrix: &Matrix, shape: MatmulShape, args: GemmArgs) {
        if shape.rows == 0 {
            return;
        }
        let args = GemmArgs {
            stamp: self.stamp(),
            weight: matrix.values,
            planes: shape.planes,
            channels: shape.channels,
            head_channels: shape.head_channels,
            weight_scales: matrix.scales,
            bias: matrix.bias,
            ..args
        };
        let tiling = self.batch.tiling(&shape, !matrix.bias.is_null());
        let mut target = self.plan.target;
        let has_low_tiles = args.updates.exist() && target.hopper && shape.rows as usize <= MOST_ROWS_IN_LOW_TILES;
        target.shared_bytes -= self.spared_bytes + if has_low_tiles { LOW_TILE_BYTES } else { 0 };
        self.push(tiling.launch(name, &shape, target, args));
    }
}
