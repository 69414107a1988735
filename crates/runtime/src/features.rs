//! What a platform may lack, and how that is refused.

use std::fmt;

/// Something that a model or its options can ask for, beyond a dense text model in floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    /// `Op::Route` and `Op::Experts`.
    Experts,
    /// Weights in `Format::Blocks` or `Format::Groups`.
    Blocks,
    /// Weights in `Format::Fp8`, or to be rounded to it.
    Fp8Weights,
    /// Weights that are to be rounded to 8-bit integers.
    Int8Weights,
    /// `Options::offloaded_bytes`. A platform that computes in host memory has it by doing nothing.
    OffloadedWeights,
    /// `Options::kv` is `Precision::Fp8`.
    Fp8Kv,
    /// `Drafter::Lookup`. A platform that has it gets it by default.
    Lookup,
    /// `Drafter::Model`.
    DraftModel,
    /// `Drafter::Head`. A platform that has it gets a checkpoint's own by default.
    DraftHead,
    /// A rope that leaves some of each head's channels as they are.
    PartialRope,
    /// Attention whose values are not as wide as its keys.
    ValueWidth,
    /// A page table for each group of layers, so that sliding layers give their pages back. A platform that has it gets
    /// it by default: see `Options::caches`.
    CacheGroups,
    /// `Op::CausalConv` and `Op::GatedDelta`, whose state lies in pages of the pool.
    State,
    /// The `sinks` of `Op::Attention`.
    Sinks,
    /// `Expert::biases`.
    ExpertBiases,
    /// Any but `ExpertActivation::SWIGLU`.
    ExpertActivations,
    /// Any `Router` but the default.
    Routers,
    /// `Kv::Latent`.
    LatentAttention,
    /// `Op::HeadLinear`.
    HeadLinear,
    /// `Op::Concat`.
    Concat,
    /// `Kv::Shared`.
    SharedKv,
    /// `Op::Mamba`.
    Mamba,
    /// The `bias` of `Op::CausalConv`.
    ConvBias,
    /// `Op::Norm` with several rows of gains.
    GroupGains,
    /// `Op::Activate` with `Activation::SquaredRelu`.
    SquaredRelu,
    /// `Op::Clamp`.
    Clamp,
    SparseAttention,
    /// Sleeping, and changing the weights.
    Sleep,
    /// Reporting the experts that tokens went to.
    RoutedExperts,
    /// Moving pages to the host and back.
    Moves,
    /// Vectors that stand in for tokens of a prompt.
    Embeddings,
    /// `Op::AddEmbedding`.
    EmbeddingParts,
    /// `Attention::bidirectional_embeddings`, in a runner that takes embeddings. In others it changes nothing.
    BidirectionalEmbeddings,
    /// More than one `Op::Embed` in a runner that takes embeddings: see `Options::placeholder`.
    Placeholder,
    /// A rope with axes, in rows that have embeddings. In other rows it is a plain rope.
    RopeAxes,
    /// Attention that is not causal.
    CrossAttention,
    /// Programs without KV.
    Encoders,
    /// `Op::Gather`, `Op::Pool`, windows that reach both ways, and `Sampling::logits`.
    Pooling,
    /// `Options::adapters`.
    Adapters,
    /// `Platform::compile_shard`.
    Ranks,
}

impl Feature {
    /// All that one device can have, which leaves out [`Self::Ranks`].
    pub fn all() -> Vec<Self> {
        use Feature::*;
        vec![
            Experts,
            Blocks,
            Fp8Weights,
            Int8Weights,
            OffloadedWeights,
            Fp8Kv,
            Lookup,
            DraftModel,
            DraftHead,
            PartialRope,
            ValueWidth,
            CacheGroups,
            State,
            Sinks,
            ExpertBiases,
            ExpertActivations,
            Routers,
            LatentAttention,
            HeadLinear,
            Concat,
            SharedKv,
            Mamba,
            ConvBias,
            GroupGains,
            SquaredRelu,
            Clamp,
            SparseAttention,
            Sleep,
            RoutedExperts,
            Moves,
            Embeddings,
            EmbeddingParts,
            BidirectionalEmbeddings,
            Placeholder,
            RopeAxes,
            CrossAttention,
            Encoders,
            Pooling,
            Adapters,
        ]
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Experts => "mixtures of experts",
            Self::Blocks => "low-bit weights (GGUF's blocks, GPTQ, AWQ, compressed-tensors or FP4)",
            Self::Fp8Weights => "FP8 weights (--quantization fp8, or an FP8 checkpoint)",
            Self::Int8Weights => "--quantization int8",
            Self::OffloadedWeights => "weights in host memory (--cpu-offload-gb)",
            Self::Fp8Kv => "FP8 keys and values (--kv-cache-dtype fp8)",
            Self::Lookup => "drafts from a lookup (num_speculative_tokens above 0)",
            Self::DraftModel => "a draft model (--speculative-config)",
            Self::DraftHead => "draft heads (mtp, eagle3, dflash and dspark in --speculative-config)",
            Self::PartialRope => "a rope over part of each head",
            Self::ValueWidth => "attention whose values and keys differ in width",
            Self::CacheGroups => "a page table for each group of layers",
            Self::State => "recurrent layers",
            Self::Sinks => "attention sinks",
            Self::ExpertBiases => "experts with biases",
            Self::ExpertActivations => "experts with another activation than SwiGLU",
            Self::Routers => "routing by sigmoids, in groups or with scales",
            Self::LatentAttention => "latent attention",
            Self::HeadLinear => "a matrix for each head (latent attention)",
            Self::Concat => "slices of channels (latent attention, per-layer inputs)",
            Self::SharedKv => "layers that share their keys and values",
            Self::Mamba => "Mamba-2 layers",
            Self::ConvBias => "a causal convolution with a bias",
            Self::GroupGains => "a norm with gains for each group of channels",
            Self::SquaredRelu => "the squared ReLU",
            Self::Clamp => "clamped activations",
            Self::SparseAttention => "sparse attention (--sparse-policy)",
            Self::Sleep => "sleep and new weights (--enable-sleep-mode)",
            Self::RoutedExperts => "routed experts (--enable-return-routed-experts)",
            Self::Moves => "moving pages (--kv-offloading-size, --kv-transfer-config)",
            Self::Embeddings => "embeddings in place of tokens (models that take pictures or speech)",
            Self::EmbeddingParts => "embeddings that are added at later layers (DeepStack)",
            Self::BidirectionalEmbeddings => {
                "attention both ways among a picture's tokens (--language-model-only serves text alone)"
            }
            Self::Placeholder => "pictures in a model with per-layer inputs (--language-model-only serves text alone)",
            Self::RopeAxes => "a rope over the rows and columns of pictures (M-RoPE)",
            Self::CrossAttention => "attention that is not causal",
            Self::Encoders => "encoders (models that take pictures or speech, or make pictures)",
            Self::Pooling => "pooling models (embedders, rerankers and classifiers)",
            Self::Adapters => "LoRA adapters (--enable-lora)",
            Self::Ranks => "a model that is spread over several devices (--tensor-parallel-size above 1)",
        })
    }
}

#[derive(Clone, Debug)]
pub struct Unsupported {
    pub platform: &'static str,
    pub feature: Feature,
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { platform, feature } = self;
        write!(f, "the {platform} platform does not support {feature}; do without, or choose another with --platform")
    }
}

impl std::error::Error for Unsupported {}
