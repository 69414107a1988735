//! Gives a runner's programs their addresses: in the weights, the scratch and the KV pool.

mod head;

use anyhow::{Result, ensure};
use tokmill_program::{Caches, Head, Op, PAGE_TOKENS, Program};
use tokmill_runtime::{Options, Role};

use super::decoder::Decoder;
use super::experts::RouteRecord;
use super::head::DraftHead;
use super::recurrent::States;
use super::scratch::{Needs, Scratch, bucket};
use super::sparse::{SparseLayers, sparse_shape};
use crate::abi::{Kv, Ptr, RUN_LOGITS, RowTables, SCAN_RUNS, Target};
use crate::lower::{Arena, Form, Kind, Phase, Plan, Settings, Transfers, WeightMemory, centre, phase};

/// An address in each of a runner's ranges.
#[derive(Clone, Copy)]
pub struct Addresses {
    pub weights: u64,
    pub scratch: u64,
    pub pool: u64,
    /// The weights in host memory.
    pub offloaded: u64,
    /// The weights of a draft head.
    pub head: u64,
}

impl Addresses {
    /// For a layout that is only measured or listed. No address is null.
    pub const UNPLACED: Self = {
        let start = Arena::ALIGNMENT as u64;
        Self { weights: start, scratch: start, pool: start, offloaded: start, head: start }
    };
}

pub struct Layout {
    /// In the order of their roles.
    pub decoders: Vec<Decoder>,
    pub head: Option<DraftHead>,
    /// What fills the weights, and the head's.
    pub transfers: Transfers,
    pub head_transfers: Transfers,
    pub pages: usize,
    pub ends: Addresses,
}

fn check(program: &Program, options: &Options) -> Result<()> {
    ensure!(phase(program, program.output()) == Phase::Picks, "a decoder's logits must be of the selected tokens");
    let (vocab, most) = (options.vocab, 1024 * RUN_LOGITS as usize);
    ensure!(vocab <= most, "the vocabulary has {vocab} tokens; the cuda platform takes up to {most}");
    // Neither an adapter nor the other ranks would follow the centring of weights.
    let has_layer_norms = program.first(|op| matches!(op, Op::LayerNorm { .. })).is_some();
    ensure!(
        !has_layer_norms && program.source_len() == 0 || options.adapters.is_none() && program.shard().is_none(),
        "on the cuda platform, a model with layer norms or cross attention takes no adapters, and only one rank"
    );
    Ok(())
}

impl Layout {
    pub fn new(program: &Program, options: &Options, target: Target, starts: Addresses, pages: usize) -> Result<Self> {
        let lay_out = |weights: WeightMemory| {
            let mut ranges = Ranges {
                target,
                weights,
                transfers: Transfers::default(),
                head_weights: WeightMemory::new(starts.head, 0),
                head_transfers: Transfers::default(),
                scratch: Arena::new(starts.scratch),
                pool: Arena::new(starts.pool),
                pages,
                tables: None,
            };
            let mut decoders = Vec::new();
            for ((program, own), role) in options.programs(program).into_iter().zip([Role::Target, Role::Draft]) {
                check(program, &own)?;
                decoders.push(ranges.decoder(&centre(program, &own), &own, role, options.head())?);
            }
            anyhow::Ok((ranges, decoders))
        };
        let mut weights = WeightMemory::new(starts.weights, starts.offloaded);
        let offloaded = options.offloaded_bytes;
        if offloaded > 0 {
            // A token reads few of the experts, so they go first.
            let expert_bytes = lay_out(WeightMemory::new(starts.weights, starts.offloaded))?.0.weights.expert_bytes;
            weights.experts_to_offload = offloaded;
            weights.others_to_offload = offloaded.saturating_sub(expert_bytes);
        }
        let (mut ranges, decoders) = lay_out(weights)?;
        let head = options.head().map(|head| ranges.head(head, (program, &decoders[0]), options)).transpose()?;
        let Ranges { weights, transfers, head_weights, head_transfers, scratch, pool, .. } = ranges;
        let ends = Addresses {
            weights: weights.device.end(),
            scratch: scratch.end(),
            pool: pool.end(),
            offloaded: weights.host.end(),
            head: head_weights.device.end(),
        };
        Ok(Self { decoders, head, transfers, head_transfers, pages, ends })
    }
}

/// What a target and its drafter share.
struct Ranges {
    target: Target,
    weights: WeightMemory,
    transfers: Transfers,
    head_weights: WeightMemory,
    head_transfers: Transfers,
    scratch: Arena,
    pool: Arena,
    pages: usize,
    tables: Option<RowTables>,
}

/// For a program whose rows are a step's tokens and picks.
fn settings<'a>(program: &'a Program, options: &Options, caches: &'a Caches, target: Target) -> Settings<'a> {
    let most = options.batching;
    let rows = move |origin| bucket(if phase(program, origin) == Phase::Picks { most.picks } else { most.step_tokens });
    let has_logits = phase(program, program.output()) == Phase::Picks;
    let output_multiple = if has_logits { (SCAN_RUNS * RUN_LOGITS) as usize } else { 1 };
    Settings {
        weights: options.weights,
        lossless_weights: options.lossless_weights,
        kv: options.kv,
        is_sparse: !options.sparsity.policies.is_empty(),
        drafts: options.most_drafts,
        adapters: options.adapters,
        output_stride: program.width(program.output()).next_multiple_of(output_multiple),
        ..Settings::new(target, options.fusion, Kind::Decoder(caches), Box::new(rows))
    }
}

impl Ranges {
    fn decoder(&mut self, program: &Program, options: &Options, role: Role, head: Option<&Head>) -> Result<Decoder> {
        let caches = options.caches(program);
        let copies = head.iter().flat_map(|head| &head.taps).map(|&tap| (tap, Form::Plain)).collect();
        let settings = Settings { copies, ..settings(program, options, &caches, self.target) };
        let plan = Plan::new(program, &settings, &mut self.weights, &mut self.scratch, &mut self.transfers)?;
        drop(settings);
        let projection = head.map(|head| self.projection(head, &plan, options)).transpose()?;

        let groups = caches.groups.len();
        let sparse_shape = sparse_shape(program, options)?;
        let sparse_heads = sparse_shape.map(|shape| shape.kv_heads);
        let tables =
            *self.tables.get_or_insert_with(|| RowTables::lay_out(options, groups, sparse_heads, &mut self.scratch));
        let needs = Needs {
            tables,
            groups,
            sparse_shape,
            embedding_width: program.embedding_width(),
            embedding_parts: program.embedding_parts(),
            projection_steps: projection.as_ref().map_or(0, |projection| projection.plan.steps.len() + 1),
            sampler: None,
        };
        let mut scratch = Scratch::lay_out(&plan, options, needs, &mut self.scratch);
        scratch.sampler.are_drafts = (role == Role::Draft).into();

        let mut arrays = Vec::new();
        arrays.extend(projection.as_ref().map(|projection| projection.states.array()));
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
        Ok(Decoder { plan, projection, scratch, sparse, states, caches, kv, record, arrays, source_len, text_start })
    }
}
