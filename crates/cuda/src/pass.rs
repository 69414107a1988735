//! The launches of a step, for a given size.

use std::collections::HashMap;
use std::mem::offset_of;

use tokmill_program::Attention;
use tokmill_runtime::Precision;
use tokmill_runtime::drafts::Lookup;

use crate::abi::*;
use crate::heads;
use crate::launch::{Launch, Target, Variant};
use crate::matrices::{Matrix, Norm};
use crate::memory::Ptr;
use crate::model::{AttentionWeights, Branch, Mlp, Model, Routing};
use crate::scratch::{Scratch, attention_constants, padded_head, tile_tokens};
use crate::sparse::{SparseRoom, Summarize};
use crate::tiling::{Product, Tiling};

/// The sizes that steps are padded to. Kernels skip the padding, so a bucket only chooses tiles and grids.
pub fn bucket(rows: usize) -> usize {
    match rows {
        0..=64 => rows.next_power_of_two(),
        65..=256 => rows.next_multiple_of(64),
        _ => rows.next_multiple_of((rows.next_power_of_two() / 16).max(128)),
    }
}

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
}

/// A model at its addresses.
pub struct Placed {
    pub target: Target,
    pub model: Model,
    pub scratch: Scratch,
    pub sparse: Option<SparseRoom>,
    /// For each attention layer.
    pub kv: Vec<Kv>,
    pub kv_precision: Precision,
    /// If pages record their tokens' experts: `[slot][layer][rank]`, and how many a slot has.
    pub record: Option<(Ptr<u16>, usize)>,
    /// All its arrays in the pool, each with the bytes that a page has there.
    pub arrays: Vec<(Ptr<u8>, usize)>,
    pub pages: usize,
}

/// The input of a product.
#[derive(Clone, Copy)]
struct Input<'a> {
    x: Planes,
    /// The norm whose 1/rms is still to be applied.
    norm: Option<(Ptr<u64>, f32)>,
    rows: usize,
    live: Ptr<u32>,
    routing: Option<&'a Routing>,
}

struct Pass<'a> {
    placed: &'a Placed,
    scratch: &'a Scratch,
    first_stamp: Ptr<u64>,
    launches: Vec<Launch>,
    tilings: HashMap<Product, Tiling>,
}

impl Placed {
    /// The stamps of the kernels after the forward pass.
    pub fn tail_stamps(&self) -> usize {
        self.scratch.stamp_count - 5
    }

    fn pass<'a>(&'a self, scratch: &'a Scratch, first_stamp: usize) -> Pass<'a> {
        let first_stamp = self.scratch.stamps.at(first_stamp);
        Pass { placed: self, scratch, first_stamp, launches: Vec::new(), tilings: HashMap::new() }
    }

    pub fn look_up(&self, Lookup { shortest, longest, .. }: Lookup, spans: usize, guesses: Ptr<u32>) -> Launch {
        let args = LookupArgs { step: self.scratch.step, shortest: shortest as u32, longest: longest as u32, guesses };
        Launch::new(Variant::of("lookup.cu"), "look_up", spans, 1024, args)
    }

    /// From the step's spans to the end of the last block.
    pub fn forward(&self, size: Size) -> Vec<Launch> {
        let (model, scratch) = (&self.model, &self.scratch.packed(&self.model, size.tokens, 0));
        let mut pass = self.pass(scratch, 0);
        pass.plan(size);
        let live = scratch.step.counts.word(offset_of!(Counts, tokens));
        let args = EmbedArgs {
            stamp: pass.stamp(),
            live,
            tokens: scratch.tokens,
            history: scratch.step.rows.history,
            context: scratch.step.rows.context,
            table: model.table.values,
            width: model.padded_width() as u32,
            factor: model.embed_factor,
            stream: pass.stream(0).0,
            norms: model.blocks.len() as u32 + 1,
            frequencies: model.frequencies,
            pairs: model.pairs as u32,
            rope_scale: model.rope_scale,
            turns: scratch.turns,
            given: scratch.given,
            positions: model.positions,
            unpadded: model.width as u32,
            text_start: model.text_start() as u32,
        };
        pass.launches.push(Launch::new(Variant::of("rows.cu"), "embed", size.tokens, 256, args));
        let (mut layer, mut recorded) = (0, 0);
        for (index, block) in model.blocks.iter().enumerate() {
            let (stream, norm) = pass.stream(index);
            let norm = Some((stream.squares, norm.eps));
            let input = Input { x: stream.normed, norm, rows: size.tokens, live, routing: None };
            let result = GemmArgs { stream: pass.stream(index + 1).0, factor: block.factor, ..GemmArgs::default() };
            match &block.branch {
                Branch::Attention(weights) => {
                    pass.attention(weights, layer, size, input, result);
                    layer += 1;
                }
                Branch::Mlp(mlp) => pass.mlp(mlp, input, scratch.gated, ADD_TO_STREAM, result),
                Branch::Experts(routing, mlp) => {
                    pass.experts(routing, mlp, recorded, input, result);
                    recorded += routing.top_k;
                }
            }
        }
        if let Some(sparse) = self.sparse.as_ref().filter(|_| size.summarize == Summarize::AtTheEnd) {
            pass.launches.push(sparse.summarize(None, size.tokens, scratch, pass.stamp()));
        }
        assert!(pass.launches.len() <= self.tail_stamps());
        pass.launches
    }

    /// Stores the keys and values of the vectors of sources, which are given, as are their slots.
    pub fn sources(&self, rows: usize) -> Vec<Launch> {
        let (model, scratch) = (&self.model, &self.scratch.packed(&self.model, rows, 0));
        let (mut pass, live) = (self.pass(scratch, 0), scratch.step.counts.word(offset_of!(Counts, tokens)));
        let args = NarrowArgs { stamp: pass.stamp(), live, from: scratch.given, to: scratch.normed };
        pass.launches.push(Launch::new(Variant::of("rows.cu"), "narrow", rows, 256, args));
        for (AttentionWeights { source, shape, starts, head_norms, .. }, &kv) in model.attentions().zip(&self.kv) {
            let Some(matrix) = source else { continue };
            let input = Input { x: scratch.normed, norm: None, rows, live, routing: None };
            pass.product("source", matrix, input, STORE_BF16, GemmArgs { out: scratch.qkv, ..GemmArgs::default() });
            let (stamp, &Scratch { tokens, qkv, .. }) = (pass.stamp(), scratch);
            let args =
                RotateArgs { stamp, live, tokens, qkv, heads: 0, kv, ..heads::projected(shape, *starts, *head_norms) };
            pass.launches.push(heads::rotate(shape, self.kv_precision, rows, args));
        }
        pass.launches
    }

    /// The positions at the start of a row that an attention leaves out.
    fn skipped(&self, shape: &Attention) -> u32 {
        if shape.causal { self.model.text_start() as u32 } else { 0 }
    }

    pub fn logits(&self, tokens: usize, picks: usize) -> Vec<Launch> {
        let (model, scratch) = (&self.model, &self.scratch.packed(&self.model, tokens, bucket(picks)));
        let mut pass = self.pass(scratch, self.tail_stamps());
        let (stream, norm) = pass.stream(model.blocks.len());
        let (from, to) = (Normed { values: stream.normed, squares: stream.squares }, scratch.selected);
        let args = SelectArgs {
            stamp: pass.stamp(),
            draws: scratch.sampler.draws,
            from,
            to,
            width: model.padded_width() as u32,
        };
        pass.launches.push(Launch::new(Variant::of("rows.cu"), "select", picks, 256, args));
        let (norm, live) = (Some((to.squares, norm.eps)), scratch.step.counts.word(offset_of!(Counts, picks)));
        let input = Input { x: to.values, norm, rows: bucket(picks), live, routing: None };
        let (logits, logits_stride) = (scratch.sampler.logits, scratch.sampler.stride);
        let args = GemmArgs { logits, logits_stride, factor: model.logits_factor, ..GemmArgs::default() };
        pass.product("head", &model.head, input, STORE_F32, args);
        pass.launches
    }

    pub fn sample(&self, picks: usize, guesses: Ptr<u32>, picked: Ptr<Picked>) -> Vec<Launch> {
        let stamp = self.scratch.stamps.at(self.tail_stamps() + 2);
        let args = SampleArgs { stamp, guesses, picked, ..self.scratch.sampler };
        let scan = Launch::new(Variant::of("sample.cu"), "scan", 0, SCAN_RUNS * 32, args);
        let pick =
            Launch::new(Variant::of("sample.cu"), "pick", picks, 1024, SampleArgs { stamp: stamp.at(1), ..args });
        vec![Launch { grid: [args.vocab.div_ceil(SCAN_RUNS * RUN_LOGITS), picks as u32], ..scan }, pick]
    }
}

impl Pass<'_> {
    /// The stamp of the next launch.
    fn stamp(&self) -> Ptr<u64> {
        self.first_stamp.at(self.launches.len())
    }

    /// The kernels that work out, from the spans, what the others read.
    fn plan(&mut self, size: Size) {
        let (Placed { target, model, sparse, .. }, scratch @ &Scratch { step, .. }) = (self.placed, self.scratch);
        let filled = sparse.as_ref().map_or(Ptr::default(), |room| room.filled);
        let args =
            PlaceArgs { stamp: self.stamp(), step, tokens: scratch.tokens, draws: scratch.sampler.draws, filled };
        self.launches.push(Launch::new(Variant::of("plan.cu"), "place", size.tokens.div_ceil(256), 256, args));
        if let Some(room) = sparse.as_ref().filter(|_| size.selects) {
            self.launches.push(room.budget(scratch, self.stamp()));
        }
        for plan in scratch.plans.iter().filter(|plan| size.selects || !plan.sparse) {
            let args = CutArgs {
                stamp: self.stamp(),
                step,
                lists: plan.lists,
                sparse: plan.sparse.into(),
                window: heads::window(&plan.shape),
                skipped: self.placed.skipped(&plan.shape),
                source: if plan.shape.causal { 0 } else { model.source_len as u32 },
                tile_tokens: tile_tokens(&plan.shape),
                kv_heads: plan.shape.kv_heads as u32,
                multiprocessors: target.multiprocessors,
                may_cut: size.merges.into(),
                slots: scratch.slots as u32,
            };
            self.launches.push(Launch::new(Variant::of("items.cu"), "cut", 1, 1024, args));
        }
    }

    /// The residual stream as the input of norm `index`: that of a block, or the last.
    fn stream(&self, index: usize) -> (Stream, Norm) {
        let (model, scratch) = (&self.placed.model, self.scratch);
        let norm = model.blocks.get(index).map_or(model.norm, |block| block.norm);
        let squares = scratch.squares.at(index * scratch.normed.rows as usize);
        (Stream { values: scratch.stream, normed: scratch.normed, gain: norm.gain, squares }, norm)
    }

    /// `args` says where the result goes.
    fn product(&mut self, name: &'static str, matrix: &Matrix, mut input: Input, epilogue: u32, args: GemmArgs) {
        let (Placed { target, model, .. }, scratch) = (self.placed, self.scratch);
        let (quantized, row_scales) = scratch.quantized;
        if matrix.operands != BF16 {
            let routed = input.routing.map(|routing| (routing.rows(input.rows), scratch.experts.counts.at(1)));
            let ((rows, live), width) =
                (routed.unwrap_or((input.rows, input.live)), matrix.inputs.next_multiple_of(8) as u32);
            let args =
                QuantizeArgs { stamp: self.stamp(), live, from: input.x, to: quantized, scales: row_scales, width };
            // A few rows want many threads each; many rows want many blocks on a multiprocessor.
            let threads = (width / 8).next_multiple_of(32).min(if rows <= 256 { 768 } else { 256 });
            let launch = Launch::new(Variant::of("rows.cu"), "quantize", rows, threads, args);
            self.launches.push(Launch { shared_bytes: 2 * width, ..launch });
            input.x = quantized;
        }
        let (squares, eps) = input.norm.unwrap_or_default();
        let args = GemmArgs {
            stamp: self.stamp(),
            live: input.routing.map_or(input.live, |_| scratch.experts.counts),
            expert_tiles: input.routing.map_or(Ptr::default(), |_| scratch.experts.tiles),
            x: input.x,
            weight: matrix.values,
            planes: matrix.planes() as u32,
            channels: matrix.channels() as u32,
            squares,
            inverse_width: 1.0 / model.width as f32,
            eps,
            row_scales,
            weight_scales: matrix.scales,
            bias: matrix.bias,
            ..args
        };
        let product = describe(matrix, input, epilogue);
        let tiling = self.tilings.entry(product).or_insert_with(|| product.best_tiling(*target));
        self.launches.push(tiling.launch(name, &product, *target, args));
    }

    fn mlp(&mut self, mlp: &Mlp, input: Input, gated: Planes, epilogue: u32, result: GemmArgs) {
        self.product(
            "gate and up",
            &mlp.gate_up,
            input,
            mlp.activation,
            GemmArgs { out: gated, ..GemmArgs::default() },
        );
        self.product("down", &mlp.down, Input { x: gated, norm: None, ..input }, epilogue, result);
    }

    fn attention(&mut self, weights: &AttentionWeights, layer: usize, size: Size, input: Input, result: GemmArgs) {
        let (Placed { target, kv_precision, .. }, scratch) = (self.placed, self.scratch);
        let (shape, head) = (&weights.shape, padded_head(&weights.shape));
        let sparse = self.placed.sparse.as_ref();
        let sparse = sparse.and_then(|room| Some((room, room.layers.iter().position(|&sparse| sparse == layer)?)));
        let kind = (*shape, size.selects && sparse.is_some());
        let plan = scratch.plans.iter().find(|plan| (plan.shape, plan.sparse) == kind).expect("every shape has a plan");
        let kv = self.placed.kv[layer];
        let (count, width) = (shape.heads as u32, shape.head_dim as u32);
        let heads = Heads { count, width, out: plan.attended, partials: scratch.partials };

        self.product("qkv", &weights.qkv, input, STORE_BF16, GemmArgs { out: scratch.qkv, ..GemmArgs::default() });
        let args = RotateArgs {
            stamp: self.stamp(),
            live: input.live,
            tokens: scratch.tokens,
            qkv: scratch.qkv,
            turns: if weights.rotates { scratch.turns } else { Ptr::default() },
            q: scratch.q,
            kv: if shape.causal { kv } else { Kv::default() },
            ..heads::projected(shape, weights.starts, weights.head_norms)
        };
        self.launches.push(heads::rotate(shape, *kv_precision, size.tokens, args));
        if let Some((room, index)) = sparse.filter(|_| size.summarize == Summarize::InEachLayer) {
            self.launches.push(room.summarize(Some(index), size.tokens, scratch, self.stamp()));
        }
        if let Some((room, index)) = sparse.filter(|_| size.selects) {
            self.launches.extend(room.select(index, size.tokens, scratch, *target, self.stamp()));
        }

        for list in 0..=usize::from(size.resumes) {
            let args = AttentionArgs {
                stamp: self.stamp(),
                item_count: plan.lists.counts.word(offset_of!(ItemCounts, items)).at(list),
                items: plan.lists.items[list],
                members: plan.lists.members,
                page_tables: scratch.step.rows.pages.at((self.placed.skipped(shape) / PAGE_TOKENS) as usize),
                table_stride: scratch.step.rows.table_stride,
                q: scratch.q,
                kv,
                heads,
                ..AttentionArgs::default()
            };
            self.launches.push(heads::attention(shape, *kv_precision, *target, args));
        }
        if size.merges {
            let args = MergeArgs { stamp: self.stamp(), lists: plan.lists, heads };
            let blocks = (size.tokens * shape.heads * head / 4).div_ceil(256).min(2 * target.multiprocessors as usize);
            let variant = Variant::with("heads.cu", attention_constants(shape, *kv_precision));
            self.launches.push(Launch::new(variant, "merge", blocks, 256, args));
        }
        self.product("out", &weights.out, Input { x: plan.attended, norm: None, ..input }, ADD_TO_STREAM, result);
    }

    /// `recorded` counts a token's experts in the layers before.
    fn experts(&mut self, routing: &Routing, mlp: &Mlp, recorded: usize, input: Input, result: GemmArgs) {
        let (Placed { target, model, .. }, scratch) = (self.placed, self.scratch);
        let (room, width) = (&scratch.experts, model.padded_width() as u32);
        let constants = vec![("EXPERTS", routing.experts as u32), ("TOP_K", routing.top_k as u32)];
        let variant = Variant::with("experts.cu", constants);
        let (live, queues, (squares, eps)) = (input.live, room.queues, input.norm.expect("a block's input is normed"));
        let norm = Some((room.gathered.squares, eps));
        let gathered = Input { x: room.gathered.values, norm, routing: Some(routing), ..input };

        let (logits, logits_stride) = (room.logits, routing.router.channels() as u32);
        let args = GemmArgs { logits, logits_stride, factor: 1.0, ..GemmArgs::default() };
        self.product("router", &routing.router, input, STORE_F32, args);
        let record = self.placed.record.map(|(first, width)| (first.at(recorded), width as u32));
        let ((record, record_width), normalize) = (record.unwrap_or_default(), routing.normalize.into());
        let (stamp, tokens) = (self.stamp(), scratch.tokens);
        let args = RouteArgs { stamp, live, logits, logits_stride, normalize, queues, tokens, record, record_width };
        self.launches.push(Launch::new(variant.clone(), "route", input.rows.div_ceil(4), 128, args));
        let args = GatherArgs {
            stamp: self.stamp(),
            live,
            queues,
            from: Normed { values: input.x, squares },
            to: room.gathered,
            width,
            tile_rows: describe(&mlp.gate_up, gathered, SWIGLU).routed_tile_m(*target),
            tiles: room.tiles,
            tile_count: room.counts,
            row_count: room.counts.at(1),
        };
        self.launches.push(Launch::new(variant.clone(), "gather", input.rows, 256, args));
        self.mlp(mlp, gathered, room.gated, STORE_BF16, GemmArgs { out: room.results, ..GemmArgs::default() });
        let (from, factor, stream) = (room.results, result.factor, result.stream);
        let args = CombineArgs { stamp: self.stamp(), live, queues, from, width, factor, stream };
        self.launches.push(Launch::new(variant, "combine", input.rows, 512, args));
    }
}

fn describe(matrix: &Matrix, input: Input, epilogue: u32) -> Product {
    let (experts, likely_rows) = input.routing.map_or((1, input.rows), |routing| {
        let chance = routing.top_k as f64 / routing.experts as f64;
        let busy = routing.experts as f64 * (1.0 - (1.0 - chance).powi(input.rows as i32));
        (busy.round() as usize, ((input.rows * routing.top_k) as f64 / busy).round() as usize)
    });
    Product {
        epilogue,
        operands: matrix.operands,
        channels: matrix.channels() as u32,
        planes: matrix.planes() as u32,
        rows: input.rows as u32,
        experts: experts as u32,
        likely_rows: likely_rows as u32,
        routed: input.routing.is_some(),
    }
}
