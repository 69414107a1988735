//! The device memory that steps use, sized for the largest legal step.

use tokmill_program::{Attention, MAX_BIASES, Options, PAGE_TOKENS, Precision};

use crate::abi::*;
use crate::memory::{Arena, Ptr};
use crate::model::{Branch, Matrix, Mlp, Model, PLANE_CHANNELS, Routing};

/// Partial results of attention in one step. Once they are used up, tiles run uncut: slower, with the same bits.
const MOST_SLOTS: usize = 8192;
/// More than the kernels of any block.
const STAMPS_PER_BLOCK: usize = 12;

/// The channels of a head in the KV pool.
pub fn padded_head(shape: &Attention) -> usize {
    shape.head_dim.next_multiple_of(64)
}

/// The bytes that one layer has in a page.
pub fn page_bytes(shape: &Attention, precision: Precision) -> usize {
    2 * shape.kv_heads * PAGE_TOKENS * padded_head(shape) * if precision == Precision::Fp8 { 1 } else { 2 }
}

/// What every kernel that reads or writes KV is compiled with.
pub fn attention_constants(shape: &Attention, kv: Precision) -> Vec<(&'static str, u32)> {
    let (head, group) = (padded_head(shape) as u32, (shape.heads / shape.kv_heads) as u32);
    vec![("HEAD", head), ("GROUP", group), ("KV_FP8", u32::from(kv == Precision::Fp8))]
}

#[derive(Clone)]
pub struct Scratch {
    pub rows: RowTables,
    /// The step's tokens, and its picks.
    pub counts: Ptr<u32>,
    pub tokens: Ptr<Token>,
    /// One for each distinct shape of attention, and one more for the sparse layers.
    pub plans: Vec<PlanRoom>,
    pub slots: usize,
    pub stamps: Ptr<u64>,
    pub stamp_count: usize,

    pub stream: Ptr<f32>,
    pub normed: Planes,
    /// `[norm][token]`.
    pub squares: Ptr<u64>,
    pub turns: Ptr<f32>,
    pub qkv: Planes,
    pub q: Ptr<u8>,
    pub partials: Ptr<f32>,
    pub gated: Planes,
    /// The FP8 input of the next product, and its rows' scales.
    pub quantized: (Planes, Ptr<f32>),
    pub experts: ExpertRoom,
    pub selected: Normed,
    pub sampler: SampleArgs,
}

/// What a running request owns, besides its part of the sampler's tables.
#[derive(Clone, Copy)]
pub struct RowTables {
    pub history: Ptr<u32>,
    pub context: usize,
    /// A table for each row. After them, each sparse token of a step has one for each KV head.
    pub pages: Ptr<u32>,
    pub table_stride: usize,
}

#[derive(Clone)]
pub struct PlanRoom {
    pub shape: Attention,
    pub sparse: bool,
    /// The lengths of the two lists of items, and of `merges`.
    pub counts: Ptr<u32>,
    pub items: [Ptr<Item>; 2],
    pub members: Ptr<Member>,
    pub merges: Ptr<Merge>,
    /// Its padding is never written, and stays zero.
    pub attended: Planes,
}

#[derive(Clone)]
pub struct ExpertRoom {
    pub logits: Ptr<f32>,
    pub queues: Queues,
    /// The tiles, and the rows that they span.
    pub counts: Ptr<u32>,
    pub tiles: Ptr<ExpertTile>,
    pub gathered: Normed,
    pub gated: Planes,
    pub results: Planes,
}

impl Routing {
    /// The most rows that the experts' queues take, each padded to 8.
    pub fn rows(&self, tokens: usize) -> usize {
        tokens * self.top_k + 7 * self.experts.min(tokens * self.top_k)
    }
}

fn most(values: impl Iterator<Item = usize>) -> usize {
    values.max().unwrap_or(0)
}

impl Scratch {
    /// `tokens` is the largest bucket.
    pub fn lay_out(model: &Model, options: &Options, tokens: usize, arena: &mut Arena) -> Self {
        let (rows, width) = (options.batching.rows, model.padded_width());
        let table_stride = options.context.div_ceil(PAGE_TOKENS);
        let shapes: Vec<Attention> = model.attentions().map(|attention| attention.shape).collect();
        let is_sparse = |(layer, shape): &(usize, &Attention)| options.sparsity.applies_to(*layer, shape);
        let sparse_shape = shapes.iter().enumerate().find(is_sparse).map(|(_, shape)| *shape);
        let tables = RowTables {
            history: arena.take(rows * options.context),
            context: options.context,
            pages: arena.take(rows * (1 + sparse_shape.map_or(0, |shape| shape.kv_heads)) * table_stride),
            table_stride,
        };
        let slots = MOST_SLOTS.min(tokens * options.context.div_ceil(SPAN_KEYS as usize));
        let mut plans: Vec<PlanRoom> = Vec::new();
        for (shape, sparse) in shapes.iter().map(|shape| (*shape, false)).chain(sparse_shape.map(|shape| (shape, true)))
        {
            if plans.iter().all(|plan| (plan.shape, plan.sparse) != (shape, sparse)) {
                plans.push(PlanRoom {
                    shape,
                    sparse,
                    counts: arena.take(3),
                    items: [arena.take(tokens + slots), arena.take(rows)],
                    members: arena.take(tokens),
                    merges: arena.take(tokens),
                    attended: arena.planes(tokens, 2 * shape.heads * shape.head_dim),
                });
            }
        }
        let (mut dense, mut mixtures, mut quantized) = (Vec::new(), Vec::new(), (0, 0));
        for block in &model.blocks {
            let (matrices, rows): ([&Matrix; 2], _) = match &block.branch {
                Branch::Attention(attention) => ([&attention.qkv, &attention.out], tokens),
                Branch::Mlp(mlp) => {
                    dense.push(mlp);
                    ([&mlp.gate_up, &mlp.down], tokens)
                }
                Branch::Experts(routing, mlp) => {
                    mixtures.push((routing, mlp));
                    ([&mlp.gate_up, &mlp.down], routing.rows(tokens))
                }
            };
            for matrix in matrices.into_iter().filter(|matrix| matrix.operands != BF16) {
                quantized = (quantized.0.max(rows), quantized.1.max(matrix.inputs));
            }
        }
        let heads = |each: fn(usize) -> usize| most(plans.iter().map(|p| p.shape.heads * each(padded_head(&p.shape))));
        let normed = arena.planes(tokens, 2 * width);
        let stamp_count = STAMPS_PER_BLOCK * (model.blocks.len() + 1);
        Self {
            rows: tables,
            counts: arena.take(2),
            tokens: arena.take(tokens),
            slots,
            stamps: arena.take(stamp_count),
            stamp_count,
            stream: arena.take(normed.rows as usize * width),
            normed,
            squares: arena.take((model.blocks.len() + 1) * normed.rows as usize),
            turns: arena.take(tokens * 2 * model.pairs),
            qkv: arena.planes(tokens, 2 * most(model.attentions().map(|attention| attention.qkv.channels()))),
            q: arena.take(tokens * heads(|head| 2 * head)),
            partials: arena.take(slots * heads(|head| head + PARTIAL_EXTRA as usize)),
            gated: arena.planes(tokens, most(dense.iter().map(|mlp| mlp.gate_up.channels()))),
            quantized: (arena.planes(quantized.0, quantized.1), arena.take(quantized.0)),
            experts: expert_room(&mixtures, tokens, width, arena),
            selected: Normed { values: arena.planes(rows, 2 * width), squares: arena.take(rows) },
            sampler: sampler(model, options, tables, arena),
            plans,
        }
    }

    /// The same memory, with the planes of a smaller step packed together: fewer pages to map, and fewer copies.
    pub fn packed(&self, model: &Model, tokens: usize, picks: usize) -> Self {
        let mut packed = self.clone();
        let pack = |planes: &mut Planes, rows: usize| planes.rows = planes.rows.min(rows.next_multiple_of(8) as u32);
        let routed = most(model.blocks.iter().map(|block| match &block.branch {
            Branch::Experts(routing, _) => routing.rows(tokens),
            _ => tokens,
        }));
        let Self { normed, qkv, gated, quantized, experts, selected, plans, .. } = &mut packed;
        let unpadded = plans.iter_mut().filter(|p| (p.shape.heads * p.shape.head_dim).is_multiple_of(PLANE_CHANNELS));
        unpadded.map(|plan| &mut plan.attended).chain([normed, qkv, gated]).for_each(|planes| pack(planes, tokens));
        for planes in [&mut quantized.0, &mut experts.gathered.values, &mut experts.gated, &mut experts.results] {
            pack(planes, routed);
        }
        pack(&mut selected.values, picks);
        packed
    }
}

fn expert_room(mixtures: &[(&Routing, &Mlp)], tokens: usize, width: usize, arena: &mut Arena) -> ExpertRoom {
    let rows = most(mixtures.iter().map(|(routing, _)| routing.rows(tokens)));
    let experts = most(mixtures.iter().map(|(routing, _)| routing.router.channels()));
    ExpertRoom {
        logits: arena.take(tokens * experts),
        queues: Queues { lengths: arena.take(experts), choices: arena.take(rows) },
        counts: arena.take(2),
        tiles: arena.take(rows),
        gathered: Normed { values: arena.planes(rows, 2 * width), squares: arena.take(rows) },
        gated: arena.planes(rows, most(mixtures.iter().map(|(_, mlp)| mlp.gate_up.channels()))),
        results: arena.planes(rows, 2 * width),
    }
}

fn sampler(model: &Model, options: &Options, tables: RowTables, arena: &mut Arena) -> SampleArgs {
    let rows = options.batching.rows;
    let stride = model.head.channels().next_multiple_of((SCAN_RUNS * RUN_LOGITS) as usize);
    SampleArgs {
        draws: arena.take(rows),
        settings: arena.take(rows),
        biases: arena.take(rows * MAX_BIASES),
        suppress: arena.take(rows * MAX_BIASES),
        masks: arena.take(rows * stride / 32),
        history: tables.history,
        context: tables.context as u32,
        vocab: options.vocab as u32,
        stride: stride as u32,
        logits: arena.take(rows * stride),
        scores: arena.take(rows * stride),
        runs: arena.take(rows * stride / RUN_LOGITS as usize),
        ..SampleArgs::default()
    }
}
