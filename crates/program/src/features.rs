//! What a platform may lack, and how that is refused.

use std::fmt;

use crate::drafts::Drafter;
use crate::{Format, Op, Options, Platform, Precision, Program};

/// Something that a model or its options can ask for, beyond a dense text model in floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Feature {
    /// [`Op::Route`] and [`Op::Experts`].
    Experts,
    /// Weights in [`Format::Blocks`].
    Blocks,
    /// Weights in [`Format::Fp8`], or to be rounded to it.
    Fp8Weights,
    /// Weights that are to be rounded to 8-bit integers.
    Int8Weights,
    /// [`Options::kv`] is [`Precision::Fp8`].
    Fp8Kv,
    /// [`Drafter::Lookup`]. A platform that has it gets it by default.
    Lookup,
    /// [`Drafter::Model`].
    DraftModel,

    // Only the built-in platforms can have the rest.
    #[doc(hidden)]
    SparseAttention,
    /// Sleeping, and changing the weights.
    #[doc(hidden)]
    Sleep,
    /// Reporting the experts that tokens went to.
    #[doc(hidden)]
    RoutedExperts,
    /// Moving pages to the host and back.
    #[doc(hidden)]
    Moves,
    /// Vectors that stand in for tokens of a prompt.
    #[doc(hidden)]
    Embeddings,
    /// Attention that is not causal.
    #[doc(hidden)]
    CrossAttention,
    /// Programs without KV.
    #[doc(hidden)]
    Encoders,
}

impl Feature {
    #[doc(hidden)]
    pub fn all() -> Vec<Self> {
        use Feature::*;
        let open = [Experts, Blocks, Fp8Weights, Int8Weights, Fp8Kv, Lookup, DraftModel];
        [open, [SparseAttention, Sleep, RoutedExperts, Moves, Embeddings, CrossAttention, Encoders]].concat()
    }

    #[doc(hidden)]
    pub fn require(self, platform: &dyn Platform) -> Result<(), Unsupported> {
        let unsupported = Unsupported { platform: platform.name(), feature: self };
        if platform.features().contains(&self) { Ok(()) } else { Err(unsupported) }
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Experts => "mixtures of experts",
            Self::Blocks => "the quantised weights of GGUF files",
            Self::Fp8Weights => "FP8 weights (--quantization fp8, or an FP8 checkpoint)",
            Self::Int8Weights => "--quantization int8",
            Self::Fp8Kv => "FP8 keys and values (--kv-cache-dtype fp8)",
            Self::Lookup => "drafts from a lookup (num_speculative_tokens above 0)",
            Self::DraftModel => "a draft model (--speculative-config)",
            Self::SparseAttention => "sparse attention (--sparse-policy)",
            Self::Sleep => "sleep and new weights (--enable-sleep-mode)",
            Self::RoutedExperts => "routed experts (--enable-return-routed-experts)",
            Self::Moves => "moving pages (--kv-offloading-size, --kv-transfer-config)",
            Self::Embeddings => "embeddings in place of tokens (models that take pictures or speech)",
            Self::CrossAttention => "attention that is not causal",
            Self::Encoders => "encoders (models that take pictures or speech, or make pictures)",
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

impl Options {
    /// Refuses, by name, what these options and their programs need and the platform lacks. It comes before every `compile`.
    #[doc(hidden)]
    pub fn require(&self, program: &Program, platform: &dyn Platform) -> Result<(), Unsupported> {
        let ops = || [program].into_iter().chain(self.drafter.as_ref().and_then(Drafter::model)).flat_map(Program::ops);
        let formats = || ops().flat_map(Op::weights).map(|weight| &weight.format);
        let has_fp8 = formats().any(|format| matches!(format, Format::Fp8(_)));
        let needs = [
            (Feature::Embeddings, self.embeddings),
            (Feature::CrossAttention, program.attentions().any(|shape| !shape.causal)),
            (Feature::DraftModel, matches!(self.drafter, Some(Drafter::Model(_)))),
            (Feature::Experts, ops().any(|op| matches!(op, Op::Experts { .. }))),
            (Feature::Blocks, formats().any(|format| matches!(format, Format::Blocks(_)))),
            (Feature::Fp8Weights, has_fp8 || self.weights == Precision::Fp8),
            (Feature::Int8Weights, self.weights == Precision::Int8),
            (Feature::Fp8Kv, self.kv == Precision::Fp8),
            (Feature::Lookup, matches!(self.drafter, Some(Drafter::Lookup(_)))),
            (Feature::SparseAttention, !self.sparsity.policies.is_empty()),
            (Feature::Sleep, self.updatable),
            (Feature::RoutedExperts, self.routing(program).is_some()),
        ];
        needs.into_iter().filter(|(_, is_needed)| *is_needed).try_for_each(|(feature, _)| feature.require(platform))
    }
}
