//! What a program is compiled for.

use serde::{Deserialize, Serialize};
use tokmill_program::{
    Activation, Attention, CacheKind, Caches, ExpertActivation, Format, Head, Kv, Op, Program, TokenId,
};

use crate::drafts::{Drafter, MAX_DRAFTS};
use crate::sparse::Sparsity;
use crate::{AdapterLimits, Feature, Routing, StatePages};

/// The limits of one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batching {
    /// Requests that run at once.
    pub rows: usize,
    /// Picks in one step, and also sparse positions. Each needs a good deal of scratch.
    pub picks: usize,
    /// Tokens in one step, over all spans.
    pub step_tokens: usize,
}

impl Batching {
    pub const fn new(rows: usize, picks: usize, step_tokens: usize) -> Self {
        Self { rows, picks, step_tokens }
    }
}

/// How weights or KV are to be kept on the device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Precision {
    /// The checkpoint's own for weights, and the platform's choice for KV.
    #[default]
    Auto,
    Fp8,
    /// For weights alone: [`Quant::Q8_0`](tokmill_program::Quant::Q8_0).
    Int8,
}

/// Whether a platform may compute several ops in one kernel. The results agree up to rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fusion {
    #[default]
    On,
    /// For tests: it shows that each op has a kernel of its own, and which rule is at fault.
    Off,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    pub batching: Batching,
    /// The most tokens that a row holds, the last drawn one included.
    pub context: usize,
    /// The tokenizer's size. Logits from this id up are padding: never drawn, and no part of any softmax.
    pub vocab: usize,
    /// The size of the KV pool. `None` fits it to `memory_share`.
    pub pages: Option<usize>,
    /// The share of the device's memory that weights, scratch and KV may take together.
    pub memory_share: f64,
    /// So many bytes of the weights stay in host memory, experts first. It changes no result.
    pub offloaded_bytes: u64,
    pub weights: Precision,
    /// A hint to pack bf16 weights into fewer bits. It changes no result.
    pub lossless_weights: bool,
    pub kv: Precision,
    pub sparsity: Sparsity,
    /// A draft model is not recurrent.
    pub drafter: Option<Drafter>,
    /// The most draft tokens in a span.
    pub most_drafts: usize,
    /// What [`Platform::state_pages`](crate::Platform::state_pages) gave, for the default size of the pool.
    pub state: StatePages,
    /// The checkpoint's files may be rewritten once the weights are loaded.
    pub updatable: bool,
    /// Pages keep the experts that their tokens went to.
    pub records_experts: bool,
    /// Admissions may bring embeddings, and pool tokens. A draft model sees the embeddings' tokens instead.
    pub embeddings: bool,
    /// Where a vector stands in for a token, each `Op::Embed` after the program's first reads this token's row.
    pub placeholder: TokenId,
    /// Sliding layers give their pages back. See [`Self::caches`].
    pub cache_groups: bool,
    /// Admissions may name an adapter's slot. A row that names none has the same bits as without this. A draft model
    /// has no adapters.
    pub adapters: Option<AdapterLimits>,
    pub fusion: Fusion,
}

impl Options {
    pub fn new(batching: Batching, context: usize, vocab: usize) -> Self {
        Self {
            batching,
            context,
            vocab,
            pages: None,
            memory_share: 0.9,
            offloaded_bytes: 0,
            weights: Precision::Auto,
            lossless_weights: false,
            kv: Precision::Auto,
            sparsity: Sparsity::default(),
            drafter: None,
            most_drafts: MAX_DRAFTS,
            state: StatePages::default(),
            updatable: false,
            records_experts: false,
            embeddings: false,
            placeholder: 0,
            cache_groups: false,
            adapters: None,
            fusion: Fusion::On,
        }
    }

    /// Whether a span must not end inside an embedding, since its tokens see the later ones.
    pub fn keeps_embeddings_whole(&self, program: &Program) -> bool {
        self.embeddings && program.has_bidirectional_embeddings()
    }

    /// What pages record of a program's experts.
    pub fn routing(&self, program: &Program) -> Option<Routing> {
        Routing::of(program).filter(|_| self.records_experts)
    }

    /// How a program's layers share the pool. The scheduler and the platform both follow it.
    ///
    /// A drafter's layers and states, and the record of experts lie in the pages of the first group, which must then be full.
    /// If no layer is, if positions are counted from after a source, or if pages also hold states, no page is given back.
    /// A shard has the groups of its whole program, and its own heads in their parts.
    pub fn caches(&self, program: &Program) -> Caches {
        if let Some(shard) = program.shard() {
            let mut caches = self.caches(&shard.whole);
            for (shape, layer) in program.attentions().zip(&caches.layers) {
                caches.parts[layer.part] = shape;
            }
            return caches;
        }
        let owners = program.cache_owners();
        let storing = program.attentions().enumerate().filter(|&(layer, _)| owners[layer] == layer);
        let (storing, shapes): (Vec<_>, Vec<_>) = storing.unzip();
        let caches = self.deal(program, &shapes);
        let place = |owner: &usize| caches.layers[storing.partition_point(|layer| layer < owner)];
        Caches { layers: owners.iter().map(place).collect(), ..caches }
    }

    fn deal(&self, program: &Program, layers: &[Attention]) -> Caches {
        if self.cache_groups && program.source_len() == 0 && !program.is_recurrent() {
            let caches = Caches::grouped(layers, self.context);
            let needs_full = self.draft_model().is_some() || self.head().is_some() || self.routing(program).is_some();
            if caches.groups[0] == CacheKind::Full || !needs_full {
                return caches;
            }
        }
        Caches::single(layers)
    }

    fn draft_model(&self) -> Option<&Program> {
        self.drafter.as_ref().and_then(Drafter::model)
    }

    pub fn head(&self) -> Option<&Head> {
        self.drafter.as_ref().and_then(Drafter::head)
    }

    /// Those of a draft model, or of a head's programs.
    pub fn of_drafter(&self) -> Self {
        let Self { batching, context, vocab, kv, fusion, .. } = *self;
        Self { kv, fusion, ..Self::new(batching, context, vocab) }
    }

    /// The target and any draft model, in the order of [`crate::Role`], each with its own options. Those
    /// hold no weights, so a runner may keep them.
    pub fn programs<'a>(&'a self, target: &'a Program) -> Vec<(&'a Program, Options)> {
        let cache_groups = self.caches(target).groups != [CacheKind::Full];
        let mut programs = vec![(target, Self { drafter: None, cache_groups, ..self.clone() })];
        if let Some(draft) = self.draft_model() {
            programs.push((draft, self.of_drafter()));
        }
        programs
    }

    pub fn drafter_programs_mut(&mut self) -> Vec<&mut Program> {
        match &mut self.drafter {
            Some(Drafter::Model(program)) => vec![program],
            Some(Drafter::Head(head, _)) => head.programs_mut(),
            Some(Drafter::Lookup(_)) | None => Vec::new(),
        }
    }

    /// What a platform must have to compile `program` with these options.
    pub fn features(&self, program: &Program) -> Vec<Feature> {
        let programs =
            || [program].into_iter().chain(self.draft_model()).chain(self.head().into_iter().flat_map(Head::programs));
        let has_op = |test: fn(&Op) -> bool| programs().flat_map(Program::ops).any(test);
        let formats = || programs().flat_map(Program::ops).flat_map(Op::weights).map(|weight| &weight.format);
        let has_fp8 = formats().any(|format| matches!(format, Format::Fp8(_)));
        let has_rope_axes = has_op(|op| matches!(op, Op::Rope { rope, .. } if !rope.axes.is_empty()));
        let tables = program.ops().iter().filter(|op| matches!(op, Op::Embed { .. })).count();
        let needs = [
            (Feature::DraftHead, self.head().is_some()),
            (Feature::Adapters, self.adapters.is_some()),
            (Feature::Embeddings, self.embeddings),
            (Feature::EmbeddingParts, has_op(|op| matches!(op, Op::AddEmbedding { .. }))),
            (Feature::BidirectionalEmbeddings, self.keeps_embeddings_whole(program)),
            (Feature::Placeholder, self.embeddings && tables > 1 && program.source_len() == 0),
            (Feature::RopeAxes, self.embeddings && has_rope_axes),
            (Feature::CrossAttention, program.attentions().any(|shape| !shape.causal)),
            (Feature::DraftModel, self.draft_model().is_some()),
            (Feature::Experts, has_op(|op| matches!(op, Op::Experts { .. }))),
            (Feature::PartialRope, has_op(|op| matches!(op, Op::Rope { rope, .. } if rope.is_partial()))),
            (Feature::ValueWidth, programs().flat_map(Program::attentions).any(|it| it.value_dim != it.head_dim)),
            (Feature::Blocks, formats().any(|format| format.scheme().is_some())),
            (Feature::Fp8Weights, has_fp8 || self.weights == Precision::Fp8),
            (Feature::Int8Weights, self.weights == Precision::Int8),
            (Feature::OffloadedWeights, self.offloaded_bytes > 0),
            (Feature::Fp8Kv, self.kv == Precision::Fp8),
            (Feature::Lookup, self.drafter.as_ref().and_then(Drafter::lookup).is_some()),
            (Feature::State, program.is_recurrent()),
            (Feature::Sinks, has_op(|op| matches!(op, Op::Attention { sinks: Some(_), .. }))),
            (
                Feature::ExpertBiases,
                has_op(|op| matches!(op, Op::Experts { experts, .. } if !experts[0].biases.is_empty())),
            ),
            (
                Feature::ExpertActivations,
                has_op(|op| matches!(op, Op::Experts { activation, .. } if *activation != ExpertActivation::SWIGLU)),
            ),
            (Feature::Routers, has_op(|op| matches!(op, Op::Route { router, .. } if !router.is_plain()))),
            (Feature::LatentAttention, programs().flat_map(Program::attentions).any(|it| it.is_latent)),
            (Feature::HeadLinear, has_op(|op| matches!(op, Op::HeadLinear { .. }))),
            (Feature::Concat, has_op(|op| matches!(op, Op::Concat { .. }))),
            (Feature::SharedKv, has_op(|op| matches!(op, Op::Attention { kv: Kv::Shared { .. }, .. }))),
            (Feature::Mamba, has_op(|op| matches!(op, Op::Mamba { .. }))),
            (Feature::ConvBias, has_op(|op| matches!(op, Op::CausalConv { bias: Some(_), .. }))),
            (Feature::GroupGains, has_op(|op| matches!(op, Op::Norm { gain, .. } if gain.rows > 1))),
            (Feature::SquaredRelu, has_op(|op| matches!(op, Op::Activate { function: Activation::SquaredRelu, .. }))),
            (Feature::Clamp, has_op(|op| matches!(op, Op::Clamp { .. }))),
            (Feature::CacheGroups, self.cache_groups),
            (Feature::SparseAttention, !self.sparsity.policies.is_empty()),
            (Feature::Sleep, self.updatable),
            (Feature::RoutedExperts, self.routing(program).is_some()),
        ];
        needs.into_iter().filter(|(_, is_needed)| *is_needed).map(|(feature, _)| feature).collect()
    }
}
