//! The device memory that steps use, sized for the largest legal step.

use tokmill_program::{Attention, PAGE_TOKENS};
use tokmill_runtime::{Batching, Options, Precision};

use crate::abi::*;
use crate::matrices::{Matrix, PLANE_CHANNELS};
use crate::memory::{Arena, Ptr};
use crate::model::{Branch, Mlp, Model, Routing};

/// Partial results of attention in one step. Once they are used up, tiles run uncut: slower, with the same bits.
const MOST_SLOTS: usize = 8192;
/// More than the kernels of any block.
const STAMPS_PER_BLOCK: usize = 12;

/// The channels of a head in the KV pool.
pub fn padded_head(shape: &Attention) -> usize {
    shape.head_dim.next_multiple_of(64)
}

/// The most tokens in a tile of attention's queries.
pub fn tile_tokens(shape: &Attention) -> u32 {
    (128 / (shape.heads / shape.kv_heads)) as u32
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
    pub step: StepPlan,
    pub picks: usize,
    pub tokens: Ptr<Token>,
    /// One for each distinct shape of attention, and one more for the sparse layers.
    pub plans: Vec<PlanRoom>,
    pub slots: usize,
    pub stamps: Ptr<u64>,
    pub stamp_count: usize,

    /// Null unless rows may have embeddings.
    pub given: Given,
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

#[derive(Clone)]
pub struct PlanRoom {
    pub shape: Attention,
    pub sparse: bool,
    pub lists: ItemLists,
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
    pub fn lay_out(model: &Model, options: &Options, tokens: usize, tables: RowTables, arena: &mut Arena) -> Self {
        let (Batching { rows, picks, .. }, width) = (options.batching, model.padded_width());
        let slots = MOST_SLOTS.min(tokens * options.context.div_ceil(SPAN_KEYS as usize));
        let mut plans: Vec<PlanRoom> = Vec::new();
        let sparse_shape = model.sparse_shape(&options.sparsity).map(|shape| (shape, true));
        for (shape, sparse) in model.attentions().map(|attention| (attention.shape, false)).chain(sparse_shape) {
            if plans.iter().all(|plan| (plan.shape, plan.sparse) != (shape, sparse)) {
                plans.push(PlanRoom {
                    shape,
                    sparse,
                    lists: ItemLists {
                        counts: arena.take(1),
                        items: [arena.take(tokens + slots), arena.take(rows)],
                        members: arena.take(tokens),
                        merges: arena.take(tokens),
                    },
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
        let projections = model.attentions().flat_map(|attention| attention.source.into_iter().chain([attention.qkv]));
        let normed = arena.planes(tokens, 2 * width);
        let stamp_count = STAMPS_PER_BLOCK * (model.blocks.len() + 1) + plans.len();
        Self {
            step: StepPlan { rows: tables, counts: arena.take(1), spans: arena.take(rows) },
            picks,
            tokens: arena.take(tokens),
            slots,
            stamps: arena.take(stamp_count),
            stamp_count,
            given: match options.embeddings {
                true => Given {
                    flags: arena.take(tokens),
                    values: arena.take(tokens * model.width),
                    width: model.width as u32,
                },
                false => Given::default(),
            },
            stream: arena.take(normed.rows as usize * width),
            normed,
            squares: arena.take((model.blocks.len() + 1) * normed.rows as usize),
            turns: arena.take(tokens * 2 * model.pairs),
            qkv: arena.planes(tokens, 2 * most(projections.map(|matrix| matrix.channels()))),
            q: arena.take(tokens * heads(|head| 2 * head)),
            partials: arena.take(slots * heads(|head| head + PARTIAL_EXTRA as usize)),
            gated: arena.planes(tokens, most(dense.iter().map(|mlp| mlp.hidden_bytes()))),
            quantized: (arena.planes(quantized.0, quantized.1), arena.take(quantized.0)),
            experts: expert_room(&mixtures, tokens, width, arena),
            selected: Normed { values: arena.planes(picks, 2 * width), squares: arena.take(picks) },
            sampler: sampler(model, options, tables, arena),
            plans,
        }
    }

    /// The most tokens in a tile of any layer.
    pub fn tile_tokens(&self) -> u32 {
        self.plans.iter().map(|plan| tile_tokens(&plan.shape)).min().unwrap_or(1)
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
        gated: arena.planes(rows, most(mixtures.iter().map(|(_, mlp)| mlp.hidden_bytes()))),
        results: arena.planes(rows, 2 * width),
    }
}

fn sampler(model: &Model, options: &Options, rows: RowTables, arena: &mut Arena) -> SampleArgs {
    let picks = options.batching.picks;
    let stride = model.head.channels().next_multiple_of((SCAN_RUNS * RUN_LOGITS) as usize);
    SampleArgs {
        draws: arena.take(picks),
        rows,
        masks: arena.take(picks * stride / 32),
        vocab: options.vocab as u32,
        stride: stride as u32,
        logits: arena.take(picks * stride),
        scores: arena.take(picks * stride),
        runs: arena.take(picks * stride / RUN_LOGITS as usize),
        ..SampleArgs::default()
    }
}
