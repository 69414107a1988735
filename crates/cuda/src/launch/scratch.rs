//! The device memory that a decoder's steps use beside their plan's buffers, sized for the largest legal step.

use tokmill_program::{Attention, PAGE_TOKENS};
use tokmill_runtime::{Batching, MAX_BIASES, Options};

use super::clusters::most_clusters;
use crate::abi::{Given, ItemLists, PARTIAL_EXTRA, Ptr, RUN_LOGITS, RowTables, SPAN_KEYS, SampleArgs, StepPlan, Token};
use crate::lower::steps::Step;
use crate::lower::{Arena, Phase, Plan};

/// Partial results of attention in one step. Once they are used up, tiles run uncut: slower, with the same bits.
const MOST_SLOTS: usize = 8192;
/// More than the launches of any one step of a plan, or of one part of a layer of experts.
const STAMPS_PER_STEP: usize = 8;

/// The sizes that steps are padded to. Kernels skip the padding, so a bucket only chooses tiles and grids.
pub fn bucket(rows: usize) -> usize {
    match rows {
        0..=64 => rows.next_power_of_two(),
        65..=256 => rows.next_multiple_of(64),
        _ => rows.next_multiple_of((rows.next_power_of_two() / 16).max(128)),
    }
}

impl RowTables {
    /// `sparse_heads` is the KV heads of a sparse layer, if there is one.
    pub fn lay_out(options: &Options, groups: usize, sparse_heads: Option<usize>, arena: &mut Arena) -> Self {
        let rows = options.batching.rows;
        let table_stride = options.context.div_ceil(PAGE_TOKENS);
        let group_tables = rows + options.batching.picks * sparse_heads.unwrap_or(0);
        Self {
            count: rows as u32,
            context: options.context as u32,
            table_stride: table_stride as u32,
            history: arena.take(rows * options.context),
            lengths: arena.take(rows),
            pages: arena.take(groups * group_tables * table_stride),
            group_tables: group_tables as u32,
            settings: arena.take(rows),
            biases: arena.take(rows * MAX_BIASES),
            suppress: arena.take(rows * MAX_BIASES),
            budgets: arena.take(sparse_heads.map_or(0, |_| rows * table_stride)),
        }
    }

    /// The first page table of a cache group.
    pub fn group(&self, group: usize) -> Ptr<u32> {
        self.pages.at(group * self.group_tables as usize * self.table_stride as usize)
    }
}

/// The work of attention in the layers of one shape, as `cut` lists it.
pub struct Worklist {
    pub shape: Attention,
    pub sparse: bool,
    pub lists: ItemLists,
}

pub struct Scratch {
    pub step: StepPlan,
    /// The most in a step.
    pub tokens: usize,
    pub picks: usize,
    /// `[cache group][token]`.
    places: Ptr<Token>,
    /// The adapter slot of each token, and of each pick. Both are null unless there are adapters.
    pub token_adapters: Ptr<u32>,
    pub pick_adapters: Ptr<u32>,
    /// One for each distinct shape of attention, and one more for the sparse layers.
    pub worklists: Vec<Worklist>,
    pub slots: usize,
    pub partials: Ptr<f32>,
    /// The forward pass's come first, then the head's from `head_stamp`, then the sampler's from `sample_stamp`.
    pub stamps: Ptr<u64>,
    pub head_stamp: usize,
    pub sample_stamp: usize,
    pub stamp_count: usize,
    /// Null unless rows may have embeddings.
    pub given: Given,
    pub embedding_parts: usize,
    pub sampler: SampleArgs,
}

/// What sizes a [`Scratch`], beside its plan and options.
pub struct Needs {
    pub tables: RowTables,
    pub groups: usize,
    pub sparse_shape: Option<Attention>,
    pub embedding_width: usize,
    pub embedding_parts: usize,
    /// Those that follow the plan's in the forward pass.
    pub projection_steps: usize,
    /// Another's, whose memory it shares. That is idle while a head drafts.
    pub sampler: Option<SampleArgs>,
}

impl Scratch {
    pub fn lay_out(plan: &Plan, options: &Options, needs: Needs, arena: &mut Arena) -> Self {
        let Batching { rows, picks, step_tokens } = options.batching;
        let tokens = bucket(step_tokens);
        let slots = MOST_SLOTS.min(tokens * options.context.div_ceil(SPAN_KEYS as usize));
        let mut worklists: Vec<Worklist> = Vec::new();
        let dense = plan.attentions().into_iter().map(|attend| (attend.shape, false));
        for (shape, sparse) in dense.chain(needs.sparse_shape.map(|shape| (shape, true))) {
            if worklists.iter().all(|known| (known.shape, known.sparse) != (shape, sparse)) {
                let layout = plan.head_layout(&shape);
                let lists = ItemLists {
                    counts: arena.take(1),
                    items: [
                        arena.take(((tokens + slots) * layout.items(1)).max(most_clusters(plan.target))),
                        arena.take(rows * layout.items(layout.tile_tokens())),
                    ],
                    members: arena.take(tokens),
                    merges: arena.take(tokens),
                };
                worklists.push(Worklist { shape, sparse, lists });
            }
        }
        let partial_floats = |Worklist { shape, .. }: &Worklist| {
            let layout = plan.head_layout(shape);
            shape.heads * layout.parts() * (layout.part_dim() + PARTIAL_EXTRA as usize)
        };
        let mut given = Given::default();
        if options.embeddings {
            let width = needs.embedding_width;
            let values = arena.take(needs.embedding_parts * tokens * width);
            given = Given {
                tokens: arena.take(tokens),
                values,
                width: width as u32,
                capacity: tokens as u32,
                placeholder: options.placeholder,
            };
        }
        let stamps = |phase| -> usize {
            let parts = |step: &Step| if let Step::Experts(experts) = step { 1 + experts.mlp.len() } else { 1 };
            STAMPS_PER_STEP * plan.steps_of(phase).map(parts).sum::<usize>()
        };
        let others = STAMPS_PER_STEP * (1 + needs.projection_steps) + worklists.len();
        let head_stamp = others + stamps(Phase::Source) + stamps(Phase::Tokens);
        let sample_stamp = head_stamp + stamps(Phase::Picks);
        let stamp_count = sample_stamp + STAMPS_PER_STEP;
        let mut adapters = |count| options.adapters.map_or(Ptr::default(), |_| arena.take(count));
        Self {
            token_adapters: adapters(tokens),
            pick_adapters: adapters(bucket(picks)),
            step: StepPlan { rows: needs.tables, counts: arena.take(1), spans: arena.take(rows) },
            tokens,
            picks,
            places: arena.take(needs.groups * tokens),
            slots,
            partials: arena.take(slots * worklists.iter().map(partial_floats).max().unwrap_or(0)),
            worklists,
            stamps: arena.take(stamp_count),
            head_stamp,
            sample_stamp,
            stamp_count,
            given,
            embedding_parts: needs.embedding_parts,
            sampler: needs.sampler.unwrap_or_else(|| sampler(plan, options, needs.tables, arena)),
        }
    }

    /// A step's tokens, with their slots in a cache group.
    pub fn places(&self, group: usize) -> Ptr<Token> {
        self.places.at(group * self.tokens)
    }
}

fn sampler(plan: &Plan, options: &Options, rows: RowTables, arena: &mut Arena) -> SampleArgs {
    let picks = options.batching.picks;
    let logits = &plan[plan.output];
    let stride = logits.width;
    SampleArgs {
        draws: arena.take(picks),
        rows,
        masks: arena.take(picks * stride / 32),
        vocab: options.vocab as u32,
        stride: stride as u32,
        logits: logits.ptr(),
        scores: arena.take(picks * stride),
        runs: arena.take(picks * stride / RUN_LOGITS as usize),
        ..SampleArgs::default()
    }
}
