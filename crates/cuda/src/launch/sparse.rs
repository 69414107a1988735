//! Sparse attention's memory on the device, and its launches.

use anyhow::{Result, ensure};
use tokmill_program::sparse::{Node, Policy};
use tokmill_program::{Attention, PAGE_TOKENS, Program};
use tokmill_runtime::{Batching, Options};

use super::scratch::Scratch;
use crate::abi::{
    BudgetArgs, CHOOSE_THREADS, Kv, Launch, Ptr, RUN_PAGES, SparseArgs, SparseLayer, SparseToken, SummarizeArgs,
    Variant,
};
use crate::lower::steps::Attend;
use crate::lower::{Arena, HeadLayout, Plan, policies};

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

pub struct SparseLayers {
    shape: Attention,
    variant: Variant,
    layers: Vec<Attend>,
    /// The addresses of those, and their copy on the device.
    pub placed: Vec<SparseLayer>,
    pub table: Ptr<SparseLayer>,
    /// The step's tokens that may be sparse, and those that fill a page.
    tokens: Ptr<SparseToken>,
    pub filled: Ptr<u32>,
    measures: (Ptr<f32>, usize),
    /// For each layer, with how many states a page has.
    states: (Vec<Ptr<f32>>, usize),
}

fn variant(policies: &[Policy], shape: &Attention, layout: HeadLayout) -> Variant {
    let reads_values = |policy: &Policy| {
        policy.graph.order(&policy.fields, |_| false).iter().any(|&x| policy.graph.node(x) == Node::Values)
    };
    // A head takes up to a warp, and each lane a multiple of 8 channels.
    let widest = layout.key_dim.max(layout.value_dim) as u32;
    let lane_values = widest.div_ceil(32).next_multiple_of(8);
    let own = vec![
        ("WIDTH", shape.head_dim as u32),
        ("VALUE_WIDTH", shape.value_dim as u32),
        ("READS_VALUES", policies.iter().any(reads_values).into()),
        ("LANE_VALUES", lane_values),
        ("WIDEST_DIM", lane_values * widest.div_ceil(lane_values).next_power_of_two()),
    ];
    let variant = Variant::with("sparse.cu", [layout.constants(), own].concat());
    Variant { generated: policies::source(policies).into(), ..variant }
}

/// The shape of a program's sparse layers, if it has any. It refuses what the kernels cannot compute.
pub fn sparse_shape(program: &Program, options: &Options) -> Result<Option<Attention>> {
    let shapes: Vec<Attention> = program.attentions().collect();
    let mut sparse = options.sparsity.layers(program).into_iter().map(|layer| shapes[layer]);
    let Some(shape) = sparse.next() else { return Ok(None) };
    ensure!(sparse.all(|other| other == shape), "with a sparse policy, the sparse layers must have one shape");
    ensure!(
        options.context <= MOST_TOKENS,
        "with a sparse policy, the cuda platform takes up to {MOST_TOKENS} tokens; lower --max-model-len"
    );
    Ok(Some(shape))
}

impl SparseLayers {
    /// `kv` has each part of a page, and `array` gives memory in the pool for this many more bytes of each page.
    pub fn lay_out(
        (plan, scratch): (&Plan, &Scratch),
        options: &Options,
        kv: &[Kv],
        mut array: impl FnMut(usize) -> Ptr<u8>,
        arena: &mut Arena,
    ) -> Option<Self> {
        let policies = &options.sparsity.policies;
        let Batching { rows, picks, .. } = options.batching;
        let mut layers = plan.attentions();
        layers.retain(|attend| options.sparsity.applies_to(attend.layer, &attend.shape));
        let shape = layers.first()?.shape;
        let numbers = shape.kv_heads * options.context.div_ceil(PAGE_TOKENS);
        let measures = policies.iter().map(policies::measured_values).max()?;
        let states = policies.iter().map(|policy| policy.states.len()).max()?;
        let field_bytes = 2 * shape.kv_heads * policies::stored_values(policies);
        let mut fields = vec![None; kv.len()];
        let place = |&Attend { cache, order, .. }: &Attend| SparseLayer {
            kv: kv[cache.part],
            fields: *fields[cache.part].get_or_insert_with(|| array(field_bytes)),
            tokens: scratch.places(cache.group),
            lead: order.lead as u32,
            pairs: order.pairs as u32,
        };
        Some(Self {
            shape,
            variant: variant(policies, &shape, plan.head_layout(&shape)),
            placed: layers.iter().map(place).collect(),
            table: arena.take(layers.len()),
            tokens: arena.take(picks),
            filled: arena.take(scratch.tokens),
            measures: (arena.take(picks * numbers * measures), measures),
            states: (layers.iter().map(|_| arena.take(rows * numbers * states)).collect(), states),
            layers,
        })
    }

    /// Over all sparse layers.
    pub fn kv_heads(&self) -> usize {
        self.layers.len() * self.shape.kv_heads
    }

    /// An attention layer's place among the sparse ones.
    pub fn index_of(&self, layer: usize) -> Option<usize> {
        self.layers.iter().position(|attend| attend.layer == layer)
    }

    /// For one of the sparse layers or for all, in a step of up to `tokens`.
    pub fn summarize(&self, index: Option<usize>, tokens: usize, scratch: &Scratch, stamp: Ptr<u64>) -> Launch {
        let args = SummarizeArgs {
            stamp,
            counts: scratch.step.counts,
            filled: self.filled,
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
    pub fn select(&self, index: usize, tokens: usize, plan: &Plan, scratch: &Scratch, stamp: Ptr<u64>) -> [Launch; 2] {
        let args = SparseArgs {
            stamp,
            counts: scratch.step.counts,
            tokens: self.tokens,
            page_tables: scratch.step.rows.group(self.layers[index].cache.group),
            table_stride: scratch.step.rows.table_stride,
            q: plan[self.layers[index].queries].ptr(),
            scale_log2: self.shape.scale * std::f32::consts::LOG2_E,
            layer: self.placed[index],
            layer_index: index as u32,
            measures: self.measures.0,
            measure_count: self.measures.1 as u32,
            states: self.states.0[index],
            state_count: self.states.1 as u32,
        };
        let (processors, units) =
            (plan.target.multiprocessors as usize, tokens.min(scratch.picks) * self.shape.kv_heads);
        // More blocks than fit at once, so that they spread evenly around whatever else is on the card.
        let blocks = (units * args.table_stride.div_ceil(4 * RUN_PAGES) as usize).min(8 * processors);
        let measure = Launch::new(self.variant.clone(), "measure", blocks, 128, args);
        let args = SparseArgs { stamp: stamp.at(1), ..args };
        let choose = Launch::new(self.variant.clone(), "choose", units.min(processors), CHOOSE_THREADS, args);
        [measure, Launch { shared_bytes: 4 * scratch.step.rows.table_stride, ..choose }]
    }
}
