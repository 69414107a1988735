//! The launches of a decoder's step, for a given size.

use std::collections::{BTreeSet, HashMap};
use std::mem::offset_of;

use tokmill_program::{Attention, Caches, Value};
use tokmill_runtime::drafts::Lookup;

use super::clusters::{Clusters, MOST_CLUSTERED_TOKENS};
use super::experts::RouteRecord;
use super::pass::{Batch, Pass, window};
use super::recurrent::States;
use super::scratch::{Scratch, Worklist, bucket};
use super::sparse::{SparseLayers, Summarize};
use super::tiling::{MatmulShape, Tiling};
use crate::abi::*;
use crate::lower::steps::{Attend, Embed, Rotate, Step};
use crate::lower::{AttentionKernel, Operands, PLANE_CHANNELS, Phase, Plan};

/// Everything that decides a forward pass's launches.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Size {
    pub tokens: usize,
    /// Whether attention has items that resume a span, and may have spans to merge.
    pub resumes: bool,
    pub merges: bool,
    /// Whether any token may be sparse.
    pub selects: bool,
    pub summarize: Summarize,
    /// Unless it is 0, the layers that can do so attend in clusters, and have no more items than this.
    pub clustered_items: usize,
}

impl Size {
    /// Passes that have every kind of kernel between them.
    pub fn each_kind(tokens: usize) -> impl Iterator<Item = Self> {
        let clustered = Self { tokens, clustered_items: 1, ..Self::default() };
        [Self::with_everything(tokens)].into_iter().chain((tokens <= MOST_CLUSTERED_TOKENS).then_some(clustered))
    }

    /// A pass that has every kind but the clustered attention.
    pub fn with_everything(tokens: usize) -> Self {
        Self { tokens, resumes: false, merges: true, selects: true, summarize: Summarize::AtTheEnd, clustered_items: 0 }
    }
}

/// A decoder at its addresses.
pub struct Decoder {
    pub plan: Plan,
    pub projection: Option<Projection>,
    pub scratch: Scratch,
    pub sparse: Option<SparseLayers>,
    pub states: Option<States>,
    pub caches: Caches,
    /// For each part of a page.
    pub kv: Vec<Kv>,
    pub record: RouteRecord,
    /// All its arrays in the pool, each with the bytes that a page has there.
    pub arrays: Vec<(Ptr<u8>, usize)>,
    pub source_len: usize,
    pub text_start: usize,
}

/// What ends the forward pass of a draft head's target: it turns the taps into states, and keeps those.
pub struct Projection {
    pub plan: Plan,
    pub states: HeadStates,
}

/// The rows of a pass, for a plan that runs on a decoder's scratch.
pub struct StepBatch<'a> {
    decoder: &'a Decoder,
    /// That plan's.
    phases: &'a [Phase],
    /// Both are buckets. The rows of a source count as tokens.
    size: Size,
    picks: usize,
    /// Without it, all launches note their times in one place.
    first_stamp: Option<usize>,
    tilings: HashMap<MatmulShape, Tiling>,
}

impl Batch for StepBatch<'_> {
    fn rows(&self, origin: Value) -> usize {
        if self.phases[origin.0] == Phase::Picks { self.picks } else { self.size.tokens }
    }

    fn live(&mut self, origin: Value) -> Ptr<u32> {
        let is_picks = self.phases[origin.0] == Phase::Picks;
        self.decoder.scratch.step.counts.word(if is_picks {
            offset_of!(Counts, picks)
        } else {
            offset_of!(Counts, tokens)
        })
    }

    fn describe_rows(&mut self, origin: Value) -> RowwiseArgs {
        let Decoder { scratch, text_start, .. } = self.decoder;
        let unknown = RowwiseArgs::default();
        match self.phases[origin.0] {
            Phase::Source => unknown,
            Phase::Tokens => RowwiseArgs {
                tokens: scratch.places(0),
                text_start: *text_start as u32,
                given: scratch.given,
                ..unknown
            },
            Phase::Picks => RowwiseArgs { draws: scratch.sampler.draws, ..unknown },
        }
    }

    fn adapters(&self, origin: Value) -> Ptr<u32> {
        let scratch = &self.decoder.scratch;
        if self.phases[origin.0] == Phase::Picks { scratch.pick_adapters } else { scratch.token_adapters }
    }

    fn tiling(&mut self, shape: &MatmulShape, _: bool) -> Tiling {
        *self.tilings.entry(*shape).or_insert_with(|| shape.best_tiling(self.decoder.plan.target))
    }

    fn stamp(&self, launch: usize) -> Ptr<u64> {
        self.decoder.scratch.stamps.at(self.first_stamp.map_or(0, |first| first + launch))
    }
}

impl Decoder {
    fn pass(&self, size: Size, picks: usize, first_stamp: usize) -> Pass<'_, StepBatch<'_>> {
        let mut pass = self.untimed_pass(&self.plan, size, picks);
        pass.batch.first_stamp = Some(first_stamp);
        pass
    }

    pub(super) fn untimed_pass<'a>(&'a self, plan: &'a Plan, size: Size, picks: usize) -> Pass<'a, StepBatch<'a>> {
        let (phases, tilings) = (&plan.phases, HashMap::new());
        Pass::new(plan, StepBatch { decoder: self, phases, size, picks, first_stamp: None, tilings })
    }

    pub fn look_up(&self, Lookup { shortest, longest }: Lookup, spans: usize, guesses: Ptr<u32>) -> Launch {
        let args = LookupArgs { step: self.scratch.step, shortest: shortest as u32, longest: longest as u32, guesses };
        Launch::new(Variant::of("lookup.cu"), "look_up", spans, 1024, args)
    }

    /// Stores the keys and values of the vectors of sources, which the host has written, as it has their slots.
    pub fn sources(&self, rows: usize) -> Vec<Launch> {
        let mut pass = self.pass(Size { tokens: rows, ..Size::default() }, 0, 0);
        pass.phase(Phase::Source);
        pass.launches
    }

    /// From the step's spans to the last op that every token meets.
    pub fn forward(&self, size: Size) -> Vec<Launch> {
        let mut pass = self.pass(size, 0, 0);
        pass.place();
        pass.divide_work();
        pass.phase(Phase::Tokens);
        if let Some(sparse) = self.sparse.as_ref().filter(|_| size.summarize == Summarize::AtTheEnd) {
            pass.push(sparse.summarize(None, size.tokens, &self.scratch, pass.stamp()));
        }
        if let Some(projection) = &self.projection {
            pass.project(projection);
        }
        assert!(pass.launches.len() <= self.scratch.head_stamp);
        pass.launches
    }

    /// From there to the logits of the picks.
    pub fn logits(&self, tokens: usize, picks: usize) -> Vec<Launch> {
        let mut pass = self.pass(Size { tokens, ..Size::default() }, bucket(picks), self.scratch.head_stamp);
        pass.phase(Phase::Picks);
        pass.launches
    }

    pub fn sample(&self, picks: usize, guesses: Ptr<u32>, picked: Ptr<Picked>) -> Vec<Launch> {
        let stamp = self.scratch.stamps.at(self.scratch.sample_stamp);
        let args = SampleArgs { stamp, guesses, picked, ..self.scratch.sampler };
        let scan = Launch::new(Variant::of("sample.cu"), "scan", 0, SCAN_RUNS * 32, args);
        let pick =
            Launch::new(Variant::of("sample.cu"), "pick", picks, 1024, SampleArgs { stamp: stamp.at(1), ..args });
        vec![Launch { grid: [args.vocab.div_ceil(SCAN_RUNS * RUN_LOGITS), picks as u32], ..scan }, pick]
    }

    /// One launch or more of every kernel that the above may need.
    pub fn every_launch(&self) -> impl Iterator<Item = Launch> {
        let buckets = |most: usize| (1..=most).map(bucket).collect::<BTreeSet<_>>().into_iter();
        let forward =
            move |tokens| Size::each_kind(tokens).flat_map(move |size| self.forward(size)).chain(self.sources(tokens));
        let logits = buckets(self.scratch.picks).flat_map(|picks| self.logits(picks, picks));
        let sample = self.sample(1, Ptr::default(), Ptr::default());
        let look_up = self.look_up(Lookup::new(1, 1), 1, Ptr::default());
        buckets(self.scratch.tokens)
            .flat_map(forward)
            .chain(logits)
            .chain(sample)
            .chain([look_up])
            .chain(self.states.as_ref().map(|states| states.clear(1)))
    }

    /// The most tokens in a tile of any layer that sees all keys, if there is one. Those can share a prefix's pages.
    pub fn sharing_tile_tokens(&self) -> Option<u32> {
        let shapes = self.scratch.worklists.iter().map(|worklist| worklist.shape);
        let sharing = shapes.filter(|shape| shape.window.is_none() && self.source_len == 0);
        sharing.map(|shape| self.plan.head_layout(&shape).tile_tokens()).min()
    }

    /// See [`Size::clustered_items`]. Each span is its tokens, and the most keys that they see.
    pub fn clustered_items(&self, spans: &[[u32; 2]]) -> usize {
        let layouts = self.scratch.worklists.iter().map(|worklist| self.plan.head_layout(&worklist.shape));
        Clusters::items(layouts, spans, self.plan.target)
    }

    fn clusters(&self, shape: &Attention, size: Size) -> Option<Clusters> {
        Clusters::new(self.plan.head_layout(shape), size.clustered_items, size.tokens)
    }

    /// The positions at the start of a row that an attention leaves out.
    fn skipped(&self, shape: &Attention) -> u32 {
        if shape.causal { self.text_start as u32 } else { 0 }
    }

    /// It pays only while attention leaves most multiprocessors idle, and reads a row's pages in order.
    fn kv_prefetch(&self, step: &Rotate, size: Size) -> KvPrefetch {
        let (target, tables) = (self.plan.target, self.scratch.step.rows);
        let is_few = 2 * size.tokens * step.shape.kv_heads <= target.multiprocessors as usize;
        let is_wide = self.plan.head_layout(&step.shape).kernel == AttentionKernel::Wide;
        if !(is_wide && is_few && !size.selects && self.source_len == 0) {
            return KvPrefetch::default();
        }
        KvPrefetch {
            blocks: PREFETCH_BLOCKS,
            window: window(&step.shape),
            page_tables: tables.group(step.cache.group),
            table_stride: tables.table_stride,
            page_bytes: self.plan.head_layout(&step.shape).page_bytes() as u32,
            data: self.kv[step.cache.part].data,
        }
    }

    /// Whether a pass merges the spans of layers of this shape. A tile within a short window is never cut.
    fn merges(&self, shape: &Attention, size: Size) -> bool {
        let reach = self.plan.head_layout(shape).tile_tokens() + BLOCK_KEYS;
        let never_cut = if self.clusters(shape, size).is_some() { SPAN_KEYS } else { NEVER_CUT_KEYS };
        size.merges && window(shape) + reach > never_cut
    }
}

impl<'a> Pass<'a, StepBatch<'a>> {
    /// Works out each token's position and each draw from the spans.
    pub(super) fn place(&mut self) {
        let StepBatch { decoder, size, .. } = self.batch;
        let Decoder { scratch, sparse, .. } = decoder;
        let args = PlaceArgs {
            stamp: self.stamp(),
            step: scratch.step,
            tokens: scratch.places(0),
            groups: decoder.caches.groups.len() as u32,
            group_stride: scratch.tokens as u32,
            draws: scratch.sampler.draws,
            filled: sparse.as_ref().map_or(Ptr::default(), |sparse| sparse.filled),
            token_adapters: scratch.token_adapters,
            draw_adapters: scratch.pick_adapters,
        };
        self.push(Launch::new(Variant::of("plan.cu"), "place", size.tokens.div_ceil(256), 256, args));
    }

    /// The same for the work of attention and of recurrent layers.
    pub(super) fn divide_work(&mut self) {
        let StepBatch { decoder, size, .. } = self.batch;
        let Decoder { plan, scratch, sparse, .. } = decoder;
        if let Some(sparse) = sparse.as_ref().filter(|_| size.selects) {
            self.push(sparse.budget(scratch, self.stamp()));
        }
        if let Some(states) = &decoder.states {
            self.push(states.resume(size.tokens, self.stamp()));
        }
        for worklist in scratch.worklists.iter().filter(|worklist| size.selects || !worklist.sparse) {
            let shape = &worklist.shape;
            let clusters = decoder.clusters(shape, size);
            let layout = clusters.map_or(plan.head_layout(shape), |clusters| clusters.layout);
            let args = CutArgs {
                stamp: self.stamp(),
                step: scratch.step,
                lists: worklist.lists,
                sparse: worklist.sparse.into(),
                window: window(shape),
                skipped: decoder.skipped(shape),
                source: if shape.causal { 0 } else { decoder.source_len as u32 },
                given: if shape.bidirectional_embeddings { scratch.given.tokens } else { Ptr::default() },
                keys: plan.keys as u32,
                tile_tokens: layout.tile_tokens(),
                group: layout.group as u32,
                tile_queries: layout.tile_queries() as u32,
                kv_heads: shape.kv_heads as u32,
                multiprocessors: plan.target.multiprocessors.div_ceil(layout.item_blocks() as u32),
                may_cut: decoder.merges(shape, size).into(),
                slots: scratch.slots as u32,
                is_clustered: clusters.is_some().into(),
            };
            self.push(Launch::new(Variant::of("items.cu"), "cut", 1, 1024, args));
        }
    }

    fn project(&mut self, Projection { plan, states }: &'a Projection) {
        (self.plan, self.batch.phases) = (plan, &plan.phases);
        self.phase(Phase::Tokens);
        let args = KeepStatesArgs {
            stamp: self.stamp(),
            live: self.batch.live(plan[plan.output].rows.origin),
            tokens: self.batch.decoder.scratch.places(0),
            from: plan[plan.output].plain_rows(),
            to: *states,
        };
        self.push(Launch::new(Variant::of("head.cu"), "keep_states", self.batch.size.tokens, 1024, args));
    }

    pub(super) fn phase(&mut self, phase: Phase) {
        let decoder = self.batch.decoder;
        let scratch = &decoder.scratch;
        let states = || decoder.states.as_ref().expect("a recurrent step has a state");
        let steps: Vec<&Step> = self.plan.steps_of(phase).collect();
        for (index, &step) in steps.iter().enumerate() {
            // The steps before an attention's `Rotate` and after the attention itself make room for its clusters.
            let beside = [index.checked_sub(1), Some(index + 2)].into_iter().filter_map(|other| steps.get(other?));
            let clusters = beside.filter_map(|other| match other {
                Step::Attend(attend) => decoder.clusters(&attend.shape, self.batch.size),
                _ => None,
            });
            self.spared_bytes = clusters.map(|clusters| clusters.spared_bytes()).fold(0, u32::max);
            match step {
                Step::Rowwise(chain) => self.rowwise(chain),
                Step::Matmul(matmul) => self.matmul(matmul),
                Step::Experts(experts) => self.experts(experts, decoder.record),
                Step::Rotate(it) => {
                    let prefetch = decoder.kv_prefetch(it, self.batch.size);
                    self.rotate(it, decoder.kv[it.cache.part], scratch.places(it.cache.group), prefetch);
                }
                Step::Attend(attend) => self.attend(attend),
                Step::CausalConv(conv) => self.causal_conv(conv, states()),
                Step::GatedDelta(delta) => self.gated_delta(delta, states()),
                Step::Embed(embed) => self.embed(embed, index == 0),
                Step::Gather(gather) => self.gather(gather),
                &Step::AllReduce(buffer) => self.all_reduce(buffer),
                &Step::Select { from, to } => {
                    let rows = self.plan[to.planes].rows;
                    let args = SelectArgs {
                        stamp: self.stamp(),
                        live: self.batch.live(rows.origin),
                        draws: scratch.sampler.draws,
                        from: self.normed(from),
                        to: self.normed(to),
                        width: self.plan[to.planes].width.next_multiple_of(PLANE_CHANNELS) as u32,
                    };
                    self.push(Launch::new(Variant::of("rows.cu"), "select", self.batch.picks, 256, args));
                }
                Step::Conv(_) | Step::WideAttention(_) | Step::GroupStatistics(_) => {
                    unreachable!("only encoders have this step")
                }
            }
        }
    }

    /// Every token's first step is one of these, and that one runs the plan's prologue.
    fn embed(&mut self, step: &Embed, is_first: bool) {
        let (plan, Decoder { scratch, text_start, .. }) = (self.plan, self.batch.decoder);
        let width = step.table.inputs;
        let mut args = EmbedArgs {
            stamp: self.stamp(),
            live: self.batch.live(plan[step.output.values].rows.origin),
            tokens: scratch.places(0),
            table: step.table.values,
            range: TokenRange { first: step.tokens.start as u32, count: step.tokens.len() as u32 },
            is_looked_up: step.is_looked_up.into(),
            updates: step.table.updates,
            adapters: scratch.token_adapters,
            width: width.next_multiple_of(PLANE_CHANNELS) as u32,
            factor: step.factor,
            residual: self.residual(step.output),
            given: scratch.given,
            takes_vectors: step.takes_vectors.into(),
            positions: step.positions,
            unpadded: width as u32,
            text_start: *text_start as u32,
            ..EmbedArgs::default()
        };
        if let (Some(rows), Operands::Packed(format)) = (step.unpacked, step.table.operands) {
            let EmbedArgs { stamp, live, tokens, given, table, range, .. } = args;
            let (planes, to) = (step.table.planes() as u32, self.planes(rows));
            let unpack = UnpackRowsArgs { stamp, live, tokens, given, table, range, planes, to };
            let variant = Variant::with("packed_rows.cu", format.constants());
            self.push(Launch::new(variant, "unpack_rows", self.batch.size.tokens, 256, unpack));
            args = EmbedArgs { stamp: self.stamp(), is_unpacked: true.into(), table: to, ..args };
        }
        if is_first {
            let prologue = &plan.prologue;
            (args.squares, args.norms) = (plan[prologue.squares].ptr(), prologue.norms as u32);
            (args.frequencies, args.rope_scales, args.axes) =
                (prologue.frequencies, prologue.rope_scales, prologue.axes);
            (args.cos_sin, args.pairs) = (plan[prologue.cos_sin].ptr(), plan[prologue.cos_sin].width as u32 / 2);
        }
        self.push(Launch::new(Variant::of("rows.cu"), "embed", self.batch.size.tokens, 256, args));
    }

    fn attend(&mut self, step: &Attend) {
        let StepBatch { decoder, size, .. } = self.batch;
        let Decoder { plan, scratch, .. } = decoder;
        let shape = &step.shape;
        let sparse = decoder.sparse.as_ref().and_then(|sparse| Some((sparse, sparse.index_of(step.layer)?)));
        if let Some((sparse, index)) = sparse.filter(|_| size.summarize == Summarize::InEachLayer) {
            self.push(sparse.summarize(Some(index), size.tokens, scratch, self.stamp()));
        }
        let selecting = sparse.filter(|_| size.selects);
        if let Some((sparse, index)) = selecting {
            self.launches.extend(sparse.select(index, size.tokens, plan, scratch, self.stamp()));
        }

        let is_its_own = |worklist: &&Worklist| worklist.shape == *shape && worklist.sparse == selecting.is_some();
        let lists = scratch.worklists.iter().find(is_its_own).expect("every shape has a worklist").lists;
        let tables = scratch.step.rows;
        for list in 0..=usize::from(size.resumes && shape.window.is_none()) {
            let args = AttentionArgs {
                item_count: lists.counts.word(offset_of!(ItemCounts, items)).at(list),
                items: lists.items[list],
                members: lists.members,
                page_tables: tables.group(step.cache.group).at((decoder.skipped(shape) / PAGE_TOKENS) as usize),
                table_stride: tables.table_stride,
                kv: decoder.kv[step.cache.part],
                heads: self.heads(step, scratch.partials),
                ..AttentionArgs::default()
            };
            self.attention(step, args, decoder.clusters(shape, size));
        }
        if decoder.merges(shape, size) {
            let layout = plan.head_layout(shape);
            let args = MergeArgs { stamp: self.stamp(), lists, heads: self.heads(step, scratch.partials) };
            let threads = size.tokens * shape.heads * layout.value_dim / 4;
            let blocks = threads.div_ceil(256).min(2 * plan.target.multiprocessors as usize);
            self.push(Launch::new(Variant::with("merge.cu", layout.constants()), "merge", blocks, 256, args));
        }
    }
}
