//! Gives a runner's programs their addresses: in the weights, the scratch and the KV pool.

use anyhow::{Result, ensure};
use tokmill_program::{PAGE_TOKENS, Program};
use tokmill_runtime::Options;

use super::decoder::Decoder;
use super::experts::RouteRecord;
use super::recurrent::States;
use super::scratch::{Needs, Scratch, bucket};
use super::sparse::{SparseLayers, sparse_shape};
use crate::abi::{Kv, Ptr, RUN_LOGITS, RowTables, SCAN_RUNS, Target};
use crate::lower::{Arena, Kind, Phase, Plan, Settings, Transfers, WeightMemory, centre, phase};

pub struct Layout {
    /// In the order of their roles.
    pub decoders: Vec<Decoder>,
    /// What fills the weights.
    pub transfers: Transfers,
    pub pages: usize,
    /// Of the three ranges.
    pub ends: [u64; 3],
    /// That of the weights in host memory, if there are any.
    pub offloaded_end: Option<u64>,
}

fn check(program: &Program, options: &Options) -> Result<()> {
    ensure!(phase(program, program.output()) == Phase::Picks, "a decoder's logits must be of the selected tokens");
    let (vocab, most) = (options.vocab, 1024 * RUN_LOGITS as usize);
    ensure!(vocab <= most, "the vocabulary has {vocab} tokens; the cuda platform takes up to {most}");
    Ok(())
}

impl Layout {
    /// `starts` has those of the three ranges, and then that of the weights in host memory.
    pub fn new(program: &Program, options: &Options, target: Target, starts: [u64; 4], pages: usize) -> Result<Self> {
        let lay_out = |weights: WeightMemory| {
            let [_, scratch, pool, _] = starts.map(Arena::new);
            let mut ranges = Ranges { weights, scratch, pool, pages, transfers: Transfers::default(), tables: None };
            let mut decoders = Vec::new();
            for (program, options) in options.programs(program) {
                check(program, &options)?;
                decoders.push(ranges.lay_out(&centre(program, &options), &options, target)?);
            }
            anyhow::Ok((ranges, decoders))
        };
        let mut weights = WeightMemory::new(starts[0], starts[3]);
        let offloaded = options.offloaded_bytes;
        if offloaded > 0 {
            // A token reads few of the experts, so they go first.
            let expert_bytes = lay_out(WeightMemory::new(starts[0], starts[3]))?.0.weights.expert_bytes;
            weights.experts_to_offload = offloaded;
            weights.others_to_offload = offloaded.saturating_sub(expert_bytes);
        }
        let (Ranges { weights, scratch, pool, transfers, .. }, decoders) = lay_out(weights)?;
        let ends = [weights.device, scratch, pool].map(|arena| arena.end());
        Ok(Self { decoders, transfers, pages, ends, offloaded_end: (offloaded > 0).then(|| weights.host.end()) })
    }
}

/// What a target and its draft model share.
struct Ranges {
    weights: WeightMemory,
    scratch: Arena,
    pool: Arena,
    pages: usize,
    transfers: Transfers,
    tables: Option<RowTables>,
}

impl Ranges {
    fn lay_out(&mut self, program: &Program, options: &Options, target: Target) -> Result<Decoder> {
        let caches = options.caches(program);
        let most = options.batching;
        let settings = Settings {
            target,
            fusion: options.fusion,
            weights: options.weights,
            lossless_weights: options.lossless_weights,
            kv: options.kv,
            is_sparse: !options.sparsity.policies.is_empty(),
            drafts: options.most_drafts,
            rows: &|origin| bucket(if phase(program, origin) == Phase::Picks { most.picks } else { most.step_tokens }),
            output_stride: program.width(program.output()).next_multiple_of((SCAN_RUNS * RUN_LOGITS) as usize),
            kind: Kind::Decoder(&caches),
        };
        let plan = Plan::new(program, &settings, &mut self.weights, &mut self.scratch, &mut self.transfers)?;

        let groups = caches.groups.len();
        let sparse_shape = sparse_shape(program, options)?;
        let sparse_heads = sparse_shape.map(|shape| shape.kv_heads);
        let tables =
            *self.tables.get_or_insert_with(|| RowTables::lay_out(options, groups, sparse_heads, &mut self.scratch));
        let (embedding_width, embedding_parts) = (program.embedding_width(), program.embedding_parts());
        let needs = Needs { tables, groups, sparse_shape, embedding_width, embedding_parts };
        let scratch = Scratch::lay_out(&plan, options, needs, &mut self.scratch);

        let mut arrays = Vec::new();
        let mut array = |bytes: usize| {
            let first = self.pool.take(self.pages * bytes);
            arrays.push((first, bytes));
            first
        };
        let part = |shape| Kv { data: array(plan.head_layout(shape).page_bytes()), heads: shape.kv_heads as u32 };
        let kv: Vec<Kv> = caches.parts.iter().map(part).collect();
        let kv_arrays = kv.iter().zip(&caches.parts).map(|(kv, shape)| (kv.data, plan.head_layout(shape).page_bytes()));
        let states = States::lay_out((&plan, &scratch), kv_arrays.collect(), &mut array, &mut self.scratch);
        let sparse = SparseLayers::lay_out((&plan, &scratch), options, &kv, &mut array, &mut self.scratch);
        let record = options.routing(program).map_or(RouteRecord::default(), |routing| RouteRecord {
            tokens: scratch.places(0),
            experts: Ptr::new(array(PAGE_TOKENS * routing.width() * size_of::<u16>()).0),
            width: routing.width(),
        });
        let (source_len, text_start) = (program.source_len(), program.text_start());
        Ok(Decoder { plan, scratch, sparse, states, caches, kv, record, arrays, source_len, text_start })
    }
}
