//! Lists the launches of the steps that decoders and encoders share.

use tokmill_program::{Attention, Value};

use super::clusters::Clusters;
use super::tiling::{MatmulShape, Tiling};
use crate::abi::*;
use crate::lower::steps::{self, MatmulInput, ResidualOutput, Rotate};
use crate::lower::{AttentionKernel, BufferId, Chain, PLANE_CHANNELS, Plan, Source, WIDEST_NARROW_KEY};

/// What differs between a decoder's step and an encoder's batch. Each method takes the origin of some rows.
pub trait Batch {
    /// How many rows kernels are launched for.
    fn rows(&self, origin: Value) -> usize;

    /// Where a kernel reads how many of those there really are.
    fn live(&mut self, origin: Value) -> Ptr<u32>;

    /// The arguments that tell a row-wise kernel what its rows are.
    fn describe_rows(&mut self, origin: Value) -> RowwiseArgs;

    /// Each row's adapter slot. It is null unless there are adapters.
    fn adapters(&self, origin: Value) -> Ptr<u32>;

    fn tiling(&mut self, shape: &MatmulShape, has_bias: bool) -> Tiling;

    /// Where the launch with this index notes the time.
    fn stamp(&self, launch: usize) -> Ptr<u64>;
}

pub struct Pass<'a, B> {
    pub plan: &'a Plan,
    pub batch: B,
    pub launches: Vec<Launch>,
    /// The shared memory that a matmul leaves to a kernel that runs beside it.
    pub spared_bytes: u32,
}

/// As the kernels take it: a key is seen if it is fewer than this many positions before the query.
pub fn window(shape: &Attention) -> u32 {
    shape.window.unwrap_or(usize::MAX).min(NO_WINDOW as usize) as u32
}

impl<'a, B: Batch> Pass<'a, B> {
    pub fn new(plan: &'a Plan, batch: B) -> Self {
        Self { plan, batch, launches: Vec::new(), spared_bytes: 0 }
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
        Normed {
            values,
            squares: input.norm.map_or(Ptr::default(), |norm| self.squares(norm.squares, values.rows as usize)),
        }
    }

    pub fn squares(&self, squares: steps::Squares, rows: usize) -> Ptr<u64> {
        self.plan[squares.buffer].ptr().at(squares.index * rows.next_multiple_of(8))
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
                Source::Table(planes) => Operand { planes, ..Operand::default() },
            };
        }
        let blocks = runs.blocks(self.batch.rows(chain.origin));
        args.prefetches = (blocks <= self.plan.target.multiprocessors as usize).into();
        self.push(Launch::new(chain.variant(), "rowwise", blocks, 256, args));
    }

    /// `tokens` has the slots in `kv` of the step's keys.
    pub fn rotate(&mut self, step: &Rotate, kv: Kv, tokens: Ptr<Token>, prefetch: KvPrefetch) {
        let (plan, shape) = (self.plan, &step.shape);
        let live = self.batch.live(step.origin);
        let mut args = RotateArgs {
            stamp: self.stamp(),
            live,
            tokens,
            key_width: (shape.head_dim - step.order.lead) as u32,
            value_width: shape.value_dim as u32,
            q_gain: step.gains[0],
            k_gain: step.gains[1],
            v_gain: step.gains[2],
            eps: step.eps,
            pairs: step.order.pairs as u32,
            prefetch,
            ..RotateArgs::default()
        };
        if let Some(queries) = step.queries {
            (args.heads, args.q) = (shape.heads as u32, self.planes(queries.from));
            (args.queries, args.attended) = (plan[queries.to].ptr(), self.planes(queries.attended));
        }
        if let Some([k, v]) = step.keys_and_values {
            (args.kv, args.k, args.v) = (kv, self.planes(k), self.planes(v));
        }
        [args.q_lead, args.k_lead] = step.leads.map(|lead| lead.map_or(Planes::default(), |lead| self.planes(lead)));
        if let Some(from) = step.cos_sin {
            let table = &plan[from.buffer];
            args.cos = table.ptr().at(from.first_pair);
            args.sin = args.cos.at(table.width / 2);
            args.cos_sin_stride = table.width as u32;
        }
        let layout = plan.head_layout(shape);
        let width = shape.heads * shape.value_dim;
        let mut constants = layout.constants();
        constants.push(("ROPE", step.cos_sin.is_some().into()));
        constants.push(("VALUE_NORM", (!step.gains[2].is_null()).into()));
        constants.push(("LEAD", step.order.lead as u32));
        constants.push(("PADDING", (width.next_multiple_of(PLANE_CHANNELS) - width) as u32));
        let heads = self.batch.rows(step.origin) * (args.heads + args.kv.heads) as usize;
        let blocks = (heads * (layout.key_dim / 8).min(32)).div_ceil(256) + prefetch.blocks as usize;
        self.push(Launch::new(Variant::with("rotate.cu", constants), "rotate", blocks, 256, args));
    }

    /// `args` has the work, the pages, and where the results go.
    pub fn attention(&mut self, step: &steps::Attend, args: AttentionArgs, clusters: Option<Clusters>) {
        let (plan, shape) = (self.plan, &step.shape);
        let args = AttentionArgs {
            stamp: self.stamp(),
            q: plan[step.queries].ptr(),
            q_lead: step.q_lead.map_or(Planes::default(), |lead| self.planes(lead)),
            scale_log2: shape.scale * std::f32::consts::LOG2_E,
            window: window(shape),
            ..args
        };
        let layout = clusters.map_or(plan.head_layout(shape), |clusters| clusters.layout);
        let [key_row, value_row] = [layout.key_dim, layout.part_dim()].map(|channels| 2 * channels as u32);
        let mut constants = layout.constants();
        let (file, threads, shared_bytes) = match layout.kernel {
            AttentionKernel::Hopper => {
                // The queries, the total over spans in f32, and the stages of keys and values.
                let stage = BLOCK_KEYS / if layout.key_dim > 128 { 2 } else { 1 } * (key_row + value_row);
                let ring = ATTENTION_RING_BYTES / stage * stage;
                let total_row = if layout.part_dim() <= SHARED_TOTAL_DIM as usize { 2 * value_row } else { 0 };
                ("attention_hopper.cu", 384, BARRIER_BYTES + BLOCK_KEYS * (key_row + total_row) + ring)
            }
            AttentionKernel::Wide => {
                let unheld_row = key_row.saturating_sub(2 * HELD_QUERY_DIM);
                let piece_dim = layout.piece_dim() as u32;
                let (others, slot) =
                    (BARRIER_BYTES + HANDOVER_BYTES + WIDE_TILE * unheld_row, 2 * WIDE_TILE * piece_dim);
                let slots = (plan.target.shared_bytes - others) / slot;
                let lead = step.q_lead.map_or(0, |_| step.order.lead as u32);
                constants.extend([("PIECE_DIM", piece_dim), ("SLOTS", slots), ("Q_LEAD", lead)]);
                ("attention_wide.cu", 512, others + slots * slot)
            }
            AttentionKernel::Clustered => ("attention_cluster.cu", 256, clusters.map_or(0, |it| it.score_bytes)),
            AttentionKernel::Plain => {
                let keys = if layout.key_dim > WIDEST_NARROW_KEY { 32 } else { 64 };
                // Two stages as they are stored, and one to widen FP8 into.
                let stored = (layout.row_bytes(layout.key_dim) + layout.part_bytes()) as u32;
                let widened = if layout.is_fp8 { key_row + value_row } else { 0 };
                ("attention_plain.cu", 256, keys * (2 * stored + widened))
            }
        };
        let variant = Variant::with(file, constants);
        let everywhere = (plan.target.multiprocessors as usize, 1);
        let (blocks, cluster) = clusters.map_or(everywhere, |it| (it.count * CLUSTER_BLOCKS as usize, CLUSTER_BLOCKS));
        self.push(Launch { shared_bytes, cluster, ..Launch::new(variant, "attention", blocks, threads, args) });
    }

    /// Where attention's results go.
    pub fn heads(&self, step: &steps::Attend, partials: Ptr<f32>) -> Heads {
        Heads {
            count: step.shape.heads as u32,
            width: step.shape.value_dim as u32,
            out: self.planes(step.out),
            partials,
            sinks: step.sinks,
        }
    }
}
