//! Sparse attention's memory on the device, and its launches.

use anyhow::{Result, ensure};
use tokmill_program::sparse::{Node, Policy};
use tokmill_program::{Attention, PAGE_TOKENS};
use tokmill_runtime::{Batching, Options, Precision};

use crate::abi::{BudgetArgs, CHOOSE_THREADS, Kv, RUN_PAGES, SparseArgs, SparseLayer, SparseToken, SummarizeArgs};
use crate::launch::{Launch, Target, Variant};
use crate::memory::{Arena, Ptr};
use crate::model::Model;
use crate::policies;
use crate::scratch::{Scratch, attention_constants};

/// `choose` ranks a row's pages in shared memory, of which the smallest card has 99 KiB.
const MOST_TOKENS: usize = (90 << 10) / 4 * PAGE_TOKENS;

/// When a step summarises the pages that it fills.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Summarize {
    #[default]
    Never,
    /// All layers in one kernel. Nothing in the step reads the fields.
    AtTheEnd,
    InEachLayer,
}

pub struct SparseRoom {
    shape: Attention,
    variant: Variant,
    /// Which of the attention layers are sparse.
    pub layers: Vec<usize>,
    /// The addresses of those, once [`Self::place`] has run, and their copy on the device.
    pub placed: Vec<SparseLayer>,
    pub table: Ptr<SparseLayer>,
    /// The bytes that one of them adds to a page.
    field_bytes: usize,
    /// The step's tokens that may be sparse, and the pages that it fills.
    tokens: Ptr<SparseToken>,
    pub filled: Ptr<u32>,
    measures: (Ptr<f32>, usize),
    /// For each layer, with how many states a page has.
    states: (Vec<Ptr<f32>>, usize),
}

pub fn variant(policies: &[Policy], shape: &Attention, kv: Precision) -> Variant {
    let reads_values = |policy: &Policy| {
        policy.graph.order(&policy.fields, |_| false).iter().any(|&x| policy.graph.node(x) == Node::Values)
    };
    let own = [("WIDTH", shape.head_dim as u32), ("READS_VALUES", policies.iter().any(reads_values).into())];
    let constants = [&attention_constants(shape, kv)[..], &own].concat();
    Variant { generated: policies::source(policies).into(), ..Variant::with("sparse.cu", constants) }
}

pub fn check(options: &Options) -> Result<()> {
    ensure!(
        options.sparsity.policies.is_empty() || options.context <= MOST_TOKENS,
        "with a sparse policy, the cuda platform takes up to {MOST_TOKENS} tokens; lower --max-model-len"
    );
    Ok(())
}

impl SparseRoom {
    /// `None` if no layer is sparse. `tokens` is the largest bucket.
    pub fn lay_out(model: &Model, options: &Options, tokens: usize, arena: &mut Arena) -> Option<Self> {
        let (policies, Batching { rows, picks, .. }) = (&options.sparsity.policies, options.batching);
        let (shape, layers) = (model.sparse_shape(&options.sparsity)?, model.attentions().enumerate());
        let layers = layers.filter(|(layer, attention)| options.sparsity.applies_to(*layer, &attention.shape));
        let layers: Vec<_> = layers.map(|(layer, _)| layer).collect();
        let numbers = shape.kv_heads * options.context.div_ceil(PAGE_TOKENS);
        let measures = policies.iter().map(policies::measured_values).max()?;
        let states = policies.iter().map(|policy| policy.states.len()).max()?;
        Some(Self {
            shape,
            variant: variant(policies, &shape, options.kv),
            placed: Vec::new(),
            table: arena.take(layers.len()),
            field_bytes: 2 * shape.kv_heads * policies::stored_values(policies),
            tokens: arena.take(picks),
            filled: arena.take(tokens),
            measures: (arena.take(picks * numbers * measures), measures),
            states: (layers.iter().map(|_| arena.take(rows * numbers * states)).collect(), states),
            layers,
        })
    }

    pub fn kv_heads(&self) -> usize {
        self.shape.kv_heads
    }

    /// `kv` has every attention layer, and `array` gives room for this many bytes of each page.
    pub fn place(&mut self, kv: &[Kv], mut array: impl FnMut(usize) -> Ptr<u8>) {
        let place = |&layer: &usize| SparseLayer { kv: kv[layer], fields: array(self.field_bytes) };
        self.placed = self.layers.iter().map(place).collect();
    }

    /// For one of the sparse layers or for all, in a step of up to `tokens`.
    pub fn summarize(&self, index: Option<usize>, tokens: usize, scratch: &Scratch, stamp: Ptr<u64>) -> Launch {
        let args = SummarizeArgs {
            stamp,
            counts: scratch.step.counts,
            pages: self.filled,
            layers: self.table.at(index.unwrap_or(0)),
        };
        // A page fills for one token in 16, and a block takes 8 heads or more at a time.
        let blocks = (tokens.div_ceil(PAGE_TOKENS / 2) * self.shape.kv_heads).div_ceil(8);
        let launch = Launch::new(self.variant.clone(), "summarize", blocks, 128, args);
        Launch { grid: [blocks as u32, index.map_or(self.layers.len() as u32, |_| 1)], ..launch }
    }

    pub fn budget(&self, scratch: &Scratch, stamp: Ptr<u64>) -> Launch {
        let args = BudgetArgs { stamp, step: scratch.step, tokens: self.tokens, kv_heads: self.shape.kv_heads as u32 };
        Launch::new(Variant::of("plan.cu"), "budget", 1, 1024, args)
    }

    /// The kernels that choose the pages of a sparse layer's tokens.
    pub fn select(
        &self,
        index: usize,
        tokens: usize,
        scratch: &Scratch,
        target: Target,
        stamp: Ptr<u64>,
    ) -> [Launch; 2] {
        let args = SparseArgs {
            stamp,
            counts: scratch.step.counts,
            tokens: self.tokens,
            page_tables: scratch.step.rows.pages,
            table_stride: scratch.step.rows.table_stride,
            q: scratch.q,
            scale_log2: self.shape.scale * std::f32::consts::LOG2_E,
            layer: self.placed[index],
            layer_index: index as u32,
            measures: self.measures.0,
            measure_count: self.measures.1 as u32,
            states: self.states.0[index],
            state_count: self.states.1 as u32,
        };
        let (processors, units) = (target.multiprocessors as usize, tokens.min(scratch.picks) * self.shape.kv_heads);
        // More blocks than fit at once, so that they spread evenly around whatever else is on the card.
        let blocks = (units * args.table_stride.div_ceil(4 * RUN_PAGES) as usize).min(8 * processors);
        let measure = Launch::new(self.variant.clone(), "measure", blocks, 128, args);
        let args = SparseArgs { stamp: stamp.at(1), ..args };
        let choose = Launch::new(self.variant.clone(), "choose", units.min(processors), CHOOSE_THREADS, args);
        [measure, Launch { shared_bytes: 4 * scratch.step.rows.table_stride, ..choose }]
    }
}
