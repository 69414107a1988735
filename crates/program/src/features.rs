//! What a platform may lack, and how it refuses that.

use std::fmt;

use crate::drafts::Drafter;
use crate::{Format, Op, Options, Precision, Program};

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
    Fp8Kv,
    /// Drafts from a row's own tokens. It is on by default.
    Lookup,
    DraftModel,
    SparseAttention,
    /// Sleeping, and changing the weights.
    Sleep,
    /// Reporting the experts that tokens went to.
    RoutedExperts,
    /// Vectors that stand in for tokens of a prompt.
    Embeddings,
    /// Attention that is not causal.
    CrossAttention,
    /// Programs without KV.
    Encoders,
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
            Self::Embeddings => "embeddings in place of tokens (models that take pictures or speech)",
            Self::CrossAttention => "attention that is not causal",
            Self::Encoders => "encoders (models that take pictures or speech, or make pictures)",
        })
    }
}

/// The error of [`Options::allow_only`].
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
    /// Refuses, by name, whatever these options and the program need beyond the `supported` features. A platform that
    /// calls this first is never given a feature that was added after it was written.
    pub fn allow_only(&self, program: &Program, platform: &'static str, supported: &[Feature]) -> anyhow::Result<()> {
        let formats = || program.ops().iter().flat_map(|op| op.weights()).map(|weight| &weight.format);
        let has_fp8 = formats().any(|format| matches!(format, Format::Fp8(_)));
        let needs = [
            (Feature::Embeddings, self.embeddings),
            (Feature::CrossAttention, program.attentions().any(|shape| !shape.causal)),
            (Feature::Experts, program.ops().iter().any(|op| matches!(op, Op::Experts { .. }))),
            (Feature::Blocks, formats().any(|format| matches!(format, Format::Blocks(_)))),
            (Feature::Fp8Weights, has_fp8 || self.weights == Precision::Fp8),
            (Feature::Int8Weights, self.weights == Precision::Int8),
            (Feature::Fp8Kv, self.kv == Precision::Fp8),
            (Feature::Lookup, matches!(self.drafter, Some(Drafter::Lookup(_)))),
            (Feature::DraftModel, matches!(self.drafter, Some(Drafter::Model(_)))),
            (Feature::SparseAttention, !self.sparsity.policies.is_empty()),
            (Feature::Sleep, self.updatable),
            (Feature::RoutedExperts, self.routing(program).is_some()),
        ];
        let missing = needs.into_iter().find(|(feature, is_needed)| *is_needed && !supported.contains(feature));
        missing.map_or(Ok(()), |(feature, _)| Err(Unsupported { platform, feature }.into()))
    }
}
