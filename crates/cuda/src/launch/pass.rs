//! Lists the launches of the steps that decoders and encoders share.

use tokmill_program::{Attention, Value};

use super::tiling::{MatmulShape, Tiling};
use crate::abi::*;
use crate::lower::steps::{self, Experts, Matmul, MatmulInput, MatmulOutput, ResidualOutput, Rotate};
use crate::lower::{BufferId, Chain, HeadLayout, Matrix, PLANE_CHANNELS, Plan, Source, WIDEST_FAST_KEY};

/// What differs between a decoder's step and an encoder's batch. Each method takes the origin of some rows.
pub trait Batch {
    /// How many rows kernels are launched for.
    fn rows(&self, origin: Value) -> usize;

    /// Where a kernel reads how many of those there really are.
    fn live(&mut self, origin: Value) -> Ptr<u32>;

    /// The arguments that tell a row-wise kernel what its rows are.
    fn describe_rows(&mut self, origin: Value) -> RowwiseArgs;

    fn tiling(&mut self, shape: &MatmulShape, has_bias: bool) -> Tiling;

    /// Where the launch with this index notes the time.
    fn stamp(&self, launch: usize) -> Ptr<u64>;
}

/// Where a layer records its tokens' experts.
#[derive(Clone, Copy, Default)]
pub struct RouteRecord {
    pub tokens: Ptr<Token>,
    /// `[slot][layer][rank]`, or null.
    pub experts: Ptr<u16>,
    /// How many a slot has.
    pub width: usize,
}

/// The tiles that `gather` has cut the experts' queues into: the list, its length, and the rows that it spans.
#[derive(Clone, Copy)]
struct Queued {
    tiles: Ptr<ExpertTile>,
    tile_count: Ptr<u32>,
    row_count: Ptr<u32>,
}

pub struct Pass<'a, B> {
    pub plan: &'a Plan,
    pub batch: B,
    pub launches: Vec<Launch>,
}

/// As the kernels take it: a key is seen if it is fewer than this many positions before the query.
pub fn window(shape: &Attention) -> u32 {
    shape.window.unwrap_or(usize::MAX).min(NO_WINDOW as usize) as u32
}

impl<'a, B: Batch> Pass<'a, B> {
    pub fn new(plan: &'a Plan, batch: B) -> Self {
        Self { plan, batch, launches: Vec::new() }
    }

    /// That of the next launch.
    pub fn stamp(&self) -> Ptr<u64> {
        self.batch.stamp(self.launches.len())
    }

    pub fn push(&mut self, launch: Launch) {
        if !launch.grid.contains(&0) {
            self.launches.push(launch);
        }
    }

    pub fn rows(&self, buffer: BufferId) -> usize {
        let rows = self.plan[buffer].rows;
        rows.count(self.batch.rows(rows.origin))
    }

    pub fn planes(&self, buffer: BufferId) -> Planes {
        self.plan[buffer].planes(self.rows(buffer))
    }

    pub fn normed(&self, input: MatmulInput) -> Normed {
        let values = self.planes(input.planes);
        let squares =
            |squares: steps::Squares| self.plan[squares.buffer].ptr().at(squares.index * values.rows as usize);
        Normed { values, squares: input.norm.map_or(Ptr::default(), |norm| squares(norm.squares)) }
    }

    pub fn residual(&self, output: ResidualOutput) -> Residual {
        let values = self.plan[output.values].ptr();
        let Some((normed, gain)) = output.norm else {
            return Residual { values, normed: self.planes(output.values), ..Residual::default() };
        };
        let Normed { values: normed, squares } = self.normed(normed);
        Residual { values, normed, gain, squares }
    }

    pub fn operand(&mut self, id: BufferId) -> Operand {
        let buffer = &self.plan[id];
        let starts = self.batch.describe_rows(buffer.rows.origin).starts;
        Operand { planes: self.planes(id), plain: buffer.ptr(), stride: buffer.width as u32, starts }
    }

    pub fn rowwise(&mut self, chain: &Chain) {
        let runs = chain.runs();
        let live = self.batch.live(chain.origin);
        let mut args = RowwiseArgs { stamp: self.stamp(), live, ..self.batch.describe_rows(chain.origin) };
        for (index, source) in chain.operands.iter().enumerate() {
            args.operands[index] = match *source {
                Source::Buffer(buffer) => self.operand(buffer),
                Source::Weight(plain) => Operand { plain, stride: runs.width as u32, ..Operand::default() },
            };
        }
        self.push(Launch::new(chain.variant(), "rowwise", runs.blocks(self.batch.rows(chain.origin)), 256, args));
    }

    pub fn matmul(&mut self, step: &Matmul) {
        self.queued_matmul(step, None);
    }

    fn queued_matmul(&mut self, step: &Matmul, queued: Option<Queued>) {
        let (plan, matrix) = (self.plan, &step.matrix);
        let rows = plan[step.input.planes].rows;
        let live = self.batch.live(rows.origin);
        let Normed { values: x, squares } = self.normed(step.input);
        let mut args = GemmArgs {
            live: queued.map_or(live, |queued| queued.tile_count),
            expert_tiles: queued.map_or(Ptr::default(), |queued| queued.tiles),
            x,
            squares,
            inverse_width: 1.0 / matrix.inputs as f32,
            eps: step.input.norm.map_or(0.0, |norm| norm.eps),
            ..GemmArgs::default()
        };
        if let Some([to, scales]) = step.quantized {
            (args.x, args.row_scales) = (self.planes(to), plan[scales].ptr());
            let width = matrix.inputs.next_multiple_of(8) as u32;
            let live = queued.map_or(live, |queued| queued.row_count);
            let quantize =
                QuantizeArgs { stamp: self.stamp(), live, from: x, to: args.x, scales: args.row_scales, width };
            self.quantize(self.rows(to), quantize);
        }
        let epilogue = match step.output {
            MatmulOutput::Planes { to, epilogue } => {
                args.out = self.planes(to);
                epilogue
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
        self.gemm(step.name, matrix, shape, args);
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
            weight_scales: matrix.scales,
            bias: matrix.bias,
            ..args
        };
        let tiling = self.batch.tiling(&shape, !matrix.bias.is_null());
        self.push(tiling.launch(name, &shape, self.plan.target, args));
    }

    pub fn experts(&mut self, step: &Experts, record: RouteRecord) {
        let plan = self.plan;
        let origin = plan[step.logits].rows.origin;
        let (tokens, live) = (self.batch.rows(origin), self.batch.live(origin));
        let shared = u32::from(step.has_shared);
        let [experts, top_k] = [step.routing.experts, step.routing.top_k].map(|count| count as u32 - shared);
        let constants = vec![("EXPERTS", experts), ("TOP_K", top_k), ("SHARED", shared)];
        let variant = Variant::with("experts.cu", constants);
        let queues = Queues { lengths: plan.queue_lengths, choices: plan[step.choices].ptr() };
        let counts = plan[step.counts].ptr();
        let queued = Queued { tiles: plan[step.tiles].ptr(), tile_count: counts, row_count: counts.at(1) };
        let width = plan[step.results].width.next_multiple_of(PLANE_CHANNELS) as u32;

        let args = RouteArgs {
            stamp: self.stamp(),
            live,
            logits: plan[step.logits].ptr(),
            logits_stride: plan[step.logits].width as u32,
            normalize: step.normalize.into(),
            queues,
            tokens: record.tokens,
            record: if record.experts.is_null() { record.experts } else { record.experts.at(step.recorded) },
            record_width: record.width as u32,
        };
        self.push(Launch::new(variant.clone(), "route", tokens.div_ceil(4), 128, args));
        let shape = MatmulShape::new(&step.gate_up.matrix, SWIGLU, tokens, Some(step.routing));
        let args = GatherArgs {
            stamp: self.stamp(),
            live,
            queues,
            from: self.normed(step.input),
            to: Normed { values: self.planes(step.gate_up.input.planes), squares: plan[step.squares].ptr() },
            width,
            tile_rows: shape.routed_tile_m(plan.target),
            tiles: queued.tiles,
            tile_count: queued.tile_count,
            row_count: queued.row_count,
        };
        self.push(Launch::new(variant.clone(), "gather", tokens, 256, args));
        self.queued_matmul(&step.gate_up, Some(queued));
        self.queued_matmul(&step.down, Some(queued));
        let args = CombineArgs {
            stamp: self.stamp(),
            live,
            queues,
            from: self.planes(step.results),
            width,
            factor: step.factor,
            adds: step.adds.into(),
            residual: self.residual(step.output),
        };
        self.push(Launch::new(variant, "combine", tokens, 512, args));
    }

    /// `tokens` has the slots in `kv` of the step's keys.
    pub fn rotate(&mut self, step: &Rotate, kv: Kv, tokens: Ptr<Token>) {
        let (plan, shape) = (self.plan, &step.shape);
        let live = self.batch.live(step.origin);
        let mut args = RotateArgs {
            stamp: self.stamp(),
            live,
            tokens,
            key_width: shape.head_dim as u32,
            value_width: shape.value_dim as u32,
            q_gain: step.gains[0],
            k_gain: step.gains[1],
            eps: step.eps,
            pairs: step.pairs as u32,
            ..RotateArgs::default()
        };
        if let Some(queries) = step.queries {
            (args.heads, args.q) = (shape.heads as u32, self.planes(queries.from));
            (args.queries, args.attended) = (plan[queries.to].ptr(), self.planes(queries.attended));
        }
        if let Some([k, v]) = step.keys_and_values {
            (args.kv, args.k, args.v) = (kv, self.planes(k), self.planes(v));
        }
        if let Some(from) = step.cos_sin {
            let table = &plan[from.buffer];
            args.cos = table.ptr().at(from.first_pair);
            args.sin = args.cos.at(table.width / 2);
            args.cos_sin_stride = table.width as u32;
        }
        let layout = HeadLayout::new(shape, plan.kv);
        let width = shape.heads * shape.value_dim;
        let mut constants = layout.constants();
        constants.push(("ROPE", step.cos_sin.is_some().into()));
        constants.push(("PADDING", (width.next_multiple_of(PLANE_CHANNELS) - width) as u32));
        let heads = self.batch.rows(step.origin) * (args.heads + args.kv.heads) as usize;
        let blocks = (heads * (layout.key_dim / 8).min(32)).div_ceil(256);
        self.push(Launch::new(Variant::with("rotate.cu", constants), "rotate", blocks, 256, args));
    }

    /// `args` has the work, the pages, and where the results go.
    pub fn attention(&mut self, step: &steps::Attend, args: AttentionArgs) {
        let (plan, shape) = (self.plan, &step.shape);
        let args = AttentionArgs {
            stamp: self.stamp(),
            q: plan[step.queries].ptr(),
            scale_log2: shape.scale * std::f32::consts::LOG2_E,
            window: window(shape),
            ..args
        };
        let layout = HeadLayout::new(shape, plan.kv);
        let [key_row, value_row] = [layout.key_dim, layout.part_dim()].map(|channels| 2 * channels as u32);
        let (file, threads, shared_bytes) = if plan.target.hopper && layout.key_dim <= WIDEST_FAST_KEY {
            // The queries, the total over spans in f32, and the stages of keys and values.
            let stage = BLOCK_KEYS / if layout.key_dim > 128 { 2 } else { 1 } * (key_row + value_row);
            let ring = ATTENTION_RING_BYTES / stage * stage;
            ("attention_hopper.cu", 384, BARRIER_BYTES + BLOCK_KEYS * (key_row + 2 * value_row) + ring)
        } else {
            let keys = if layout.key_dim > WIDEST_FAST_KEY { 32 } else { 64 };
            ("attention_plain.cu", 256, 2 * keys * (key_row + value_row))
        };
        let variant = Variant::with(file, layout.constants());
        let launch = Launch::new(variant, "attention", plan.target.multiprocessors as usize, threads, args);
        self.push(Launch { shared_bytes, ..launch });
    }

    /// Where attention's results go.
    pub fn heads(&self, step: &steps::Attend, partials: Ptr<f32>) -> Heads {
        Heads {
            count: step.shape.heads as u32,
            width: step.shape.value_dim as u32,
            out: self.planes(step.out),
            partials,
        }
    }
}
