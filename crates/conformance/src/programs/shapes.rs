//! The models that the checks run. There are few shapes, since a platform may compile kernels for each.

use tokmill_program::Quant::*;
use tokmill_program::{Activation, DeltaShape, ExpertActivation, ExpertGroups, Program, Scoring};
use tokmill_runtime::{Fusion, Precision};

use crate::programs::model::{Mixture, Model, Recurrent};
use crate::programs::weights::Storage;

/// The cheapest, for long texts and for variations.
pub const SMALL: Model = Model {
    seed: 1,
    layers: 2,
    hidden: 192,
    heads: 2,
    kv_heads: 2,
    head_dim: 64,
    value_dim: None,
    rotary_dim: None,
    mlp: 320,
    mixture: None,
    windows: [None; 4],
    recurrent: [None; 4],
    gated_attention: false,
    sinks: false,
    first_sharing: usize::MAX,
    latent: None,
    shared_expert: None,
    rope_scale: 1.0,
    rope_axes: false,
    deepstack: 0,
    bidirectional: [false; 4],
    second_table: false,
    sliding_rope_base: 1e4,
    kv_gains: [1.0; 2],
    branch_norms: false,
    geglu: false,
    biases: false,
    head_norms: false,
    multipliers: false,
    tied: false,
    storage: Storage::Bf16,
    quantised_table: false,
    weights: Precision::Auto,
    kv: Precision::Auto,
    grouped: false,
    fusion: Fusion::On,
};

/// The same with heads of 128, and widths that FP8 blocks divide.
pub const SMALL_128: Model = Model { hidden: 256, heads: 4, head_dim: 128, mlp: 384, head_norms: true, ..SMALL };

/// The same with widths that the largest quantised blocks divide.
pub const SMALL_256: Model = Model { mlp: 512, ..SMALL_128 };

pub const LLAMA: Model = Model { hidden: 576, heads: 9, kv_heads: 3, mlp: 960, tied: true, ..SMALL };
pub const QWEN2: Model = Model { hidden: 320, heads: 7, kv_heads: 1, biases: true, rope_scale: 1.2, ..SMALL };
pub const QWEN3: Model = Model { hidden: 320, heads: 8, mlp: 576, ..SMALL_128 };
pub const QWEN3_VL: Model = Model { rope_axes: true, deepstack: 2, ..SMALL_128 };
pub const GRANITE: Model = Model { multipliers: true, tied: true, ..SMALL };
pub const HEADS_OF_96: Model = Model { heads: 4, head_dim: 96, head_norms: true, ..SMALL };
pub const MULTIPLES_OF_8: Model = Model { hidden: 200, mlp: 328, ..SMALL };
/// Wide enough that a platform splits its sums.
pub const WIDE: Model = Model { layers: 1, hidden: 2048, mlp: 2048, ..QWEN3 };
/// With enough channels in `out` and `down` that a platform packs them without loss.
pub const WIDE_STREAM: Model = Model { layers: 1, hidden: 3520, mlp: 256, biases: true, ..SMALL };
/// Wide enough to split for low-bit weights, at less cost.
pub const WIDE_MLP: Model = Model { layers: 1, mlp: 1344, biases: true, ..SMALL };

/// With cache groups, its sliding layers fill a page, and its full layer half of one.
pub const GEMMA: Model = Model {
    layers: 3,
    kv_heads: 1,
    head_dim: 256,
    windows: [Some(37), Some(37), None, None],
    sliding_rope_base: 100.0,
    head_norms: true,
    branch_norms: true,
    geglu: true,
    ..SMALL
};
/// For long texts, with a window that reaches across attention spans.
pub const GEMMA_LONG: Model = GEMMA.layers(2).window(1100);
/// Pictures are two-way in all of Gemma 3's layers, and in Gemma 4's sliding ones.
pub const GEMMA_PICTURES: Model =
    Model { windows: [Some(37), None, None, None], bidirectional: [true, true, false, false], ..GEMMA };
/// Like the small sizes of Gemma 4.
pub const TWO_TABLES: Model = Model { second_table: true, ..SMALL };
/// Like Phi-4-mini.
pub const PARTIAL_ROPE: Model = Model { rotary_dim: Some(96), head_norms: false, ..SMALL_128 };
/// The two ways to run DeepSeek's attention: over its latent vectors, and over the keys and values made from those.
pub const KEYS_576: Model =
    Model { heads: 4, kv_heads: 1, head_dim: 576, value_dim: Some(512), rotary_dim: Some(64), ..SMALL };
pub const KEYS_192: Model = Model { head_dim: 192, value_dim: Some(128), rotary_dim: Some(64), ..SMALL };
/// One head's keys and values are far above FP8's largest number, 448, and the other's far below its smallest.
pub const EXTREME_KV: Model = Model { kv_gains: [4096.0, 1.0 / 4096.0], head_norms: false, ..SMALL_128 };
/// With cache groups, each layer has a group of its own: two are full, and two have different windows.
pub const FOUR_GROUPS: Model = Model { layers: 4, windows: [None, Some(37), Some(70), None], ..SMALL };

const DELTA_128: Option<Recurrent> = Some(Recurrent {
    shape: DeltaShape { key_heads: 2, value_heads: 4, key_dim: 128, value_dim: 128, heads_alternate: false },
    taps: 4,
    is_mamba: false,
});
const DELTA_16_40: Option<Recurrent> = Some(Recurrent {
    shape: DeltaShape { key_heads: 2, value_heads: 6, key_dim: 16, value_dim: 40, heads_alternate: true },
    taps: 3,
    is_mamba: false,
});

pub const QWEN35: Model =
    Model { recurrent: [DELTA_128, None, None, None], gated_attention: true, rotary_dim: Some(32), ..SMALL_128 };
/// With odd heads in GGUF's order, before and after its attention.
pub const SMALL_DELTA: Model = Model { layers: 3, recurrent: [DELTA_16_40, None, DELTA_16_40, None], ..SMALL };
pub const ONLY_DELTA: Model = SMALL_DELTA.layers(1);

const TOP_2: Mixture = Mixture {
    experts: 8,
    top_k: 2,
    normalize: true,
    ties: false,
    activation: ExpertActivation::SWIGLU,
    biases: false,
    scoring: Scoring::Softmax,
    groups: None,
    scales: false,
};
const TOP_8: Mixture = Mixture { experts: 40, top_k: 8, ..TOP_2 };

pub const MOE_8: Model = Model { mlp: 128, mixture: Some(TOP_2), ..SMALL_128 };
pub const MOE_8_UNNORMALISED: Model = Model { mixture: Some(Mixture { normalize: false, ..TOP_2 }), ..MOE_8 };
pub const MOE_8_TIES: Model = Model { mixture: Some(Mixture { ties: true, ..TOP_2 }), ..MOE_8 };
/// Its shared expert is as wide as the routed ones, so a platform may run it as one of them.
pub const SHARED_EXPERT: Model = Model { shared_expert: Some(128), ..MOE_8 };
pub const WIDER_SHARED_EXPERT: Model = Model { shared_expert: Some(200), ..MOE_8 };
pub const QWEN35_MOE: Model = Model { mlp: 128, mixture: Some(TOP_2), shared_expert: Some(128), ..QWEN35 };
pub const MOE_40: Model = Model { mlp: 64, mixture: Some(TOP_8), multipliers: true, ..SMALL };
pub const MOE_40_UNNORMALISED: Model = Model { mixture: Some(Mixture { normalize: false, ..TOP_8 }), ..MOE_40 };
/// Its limit is low enough to clamp many values.
const CLAMPED: Mixture =
    Mixture { activation: ExpertActivation::Clamped { alpha: 1.702, limit: 1.0 }, biases: true, ..TOP_2 };
pub const SINKS: Model = Model { heads: 6, sinks: true, biases: true, ..SMALL }.window(37);
pub const GPT_OSS: Model = Model { mlp: 96, mixture: Some(CLAMPED), ..SINKS };
const SIGMOID: Mixture = Mixture { scoring: Scoring::Sigmoid, scales: true, ..TOP_2 };
const GROUPED_SIGMOID: Mixture =
    Mixture { experts: 20, top_k: 4, groups: Some(ExpertGroups { count: 4, kept: 2 }), ..SIGMOID };
pub const GLM: Model =
    Model { latent: Some([192, 256]), heads: 5, mlp: 64, mixture: Some(SIGMOID), shared_expert: Some(64), ..KEYS_576 };
pub const SMALL_LATENT: Model =
    Model { latent: Some([24, 40]), heads: 3, head_dim: 88, value_dim: Some(72), rotary_dim: Some(16), ..KEYS_576 };
pub const DEEPSEEK: Model = Model { mlp: 64, mixture: Some(GROUPED_SIGMOID), shared_expert: Some(128), ..SMALL_LATENT };
/// States leave any bytes in the pages that latent vectors come to have.
pub const LATENT_BESIDE_STATE: Model = Model { recurrent: SMALL_DELTA.recurrent, ..SMALL_LATENT };
/// Its last two layers store nothing.
pub const SHARED_KV: Model = Model { layers: 4, first_sharing: 2, head_norms: true, ..SMALL }.window(37);
const GEGLU_EXPERTS: Mixture =
    Mixture { activation: ExpertActivation::Gated(Activation::GeluTanh), scales: true, ..TOP_2 };
pub const GEMMA4_MOE: Model =
    Model { mlp: 96, head_dim: 512, mixture: Some(GEGLU_EXPERTS), geglu: true, head_norms: true, ..SMALL };

const fn mamba(key_heads: usize, value_heads: usize, key_dim: usize, value_dim: usize) -> Option<Recurrent> {
    let shape = DeltaShape { key_heads, value_heads, key_dim, value_dim, heads_alternate: false };
    Some(Recurrent { shape, taps: 4, is_mamba: true })
}

const UNGATED: Mixture = Mixture { activation: ExpertActivation::Ungated(Activation::SquaredRelu), ..SIGMOID };
pub const NEMOTRON: Model = Model {
    recurrent: [mamba(2, 4, 128, 64), None, None, None],
    mlp: 96,
    mixture: Some(UNGATED),
    shared_expert: Some(128),
    ..SMALL
};
/// With the state size of Nemotron-H's largest models.
pub const WIDE_MAMBA: Model = Model { layers: 1, recurrent: [mamba(1, 2, 256, 64), None, None, None], ..SMALL };
pub const SMALL_MAMBA: Model = Model { recurrent: [mamba(1, 3, 24, 40), None, None, None], ..SMALL };

/// Each kind of layer and of weight but FP8, for tests that need no device.
pub fn decoders() -> Vec<Program> {
    let quantised = [Q8_0, Q4_0, Q5_0, Q4K, Q5K, Q6K].map(Storage::Quantised);
    let stored = [Storage::F16, Storage::F32].into_iter().chain(quantised).map(|storage| SMALL_256.stored(storage));
    let widest_heads = Model { head_dim: 256, heads: 8, kv_heads: 1, ..SMALL };
    let all = [QWEN2.window(37), HEADS_OF_96, widest_heads, MOE_40].into_iter().chain(stored);
    all.map(|model| model.layers(1).program()).collect()
}

/// The layers that are not Llama's, for the same tests. Some need `Feature::PartialRope` or `Feature::ValueWidth`.
pub fn varied_decoders() -> Vec<Program> {
    [GEMMA, PARTIAL_ROPE.layers(1), KEYS_576.layers(1), KEYS_192.layers(1)].map(|model| model.program()).into()
}

/// Those that need `Feature::State`, and those with a shared expert.
pub fn recurrent_decoders() -> Vec<Program> {
    [QWEN35, SMALL_DELTA, ONLY_DELTA, QWEN35_MOE, WIDER_SHARED_EXPERT.layers(1)].map(|model| model.program()).into()
}

/// Those with other routers, experts and attention than the above, and with Mamba. Each needs several features.
pub fn mixed_decoders() -> Vec<Program> {
    [GPT_OSS, GLM, DEEPSEEK, GEMMA4_MOE, NEMOTRON].map(|model| model.layers(1).program()).into()
}

/// One that needs `Feature::EmbeddingParts`, and with embeddings `Feature::RopeAxes`.
pub fn picture_decoder() -> Program {
    QWEN3_VL.layers(1).program()
}

impl Model {
    pub const fn layers(self, layers: usize) -> Self {
        Self { layers, ..self }
    }

    /// The first layer slides, and every second one after it.
    pub const fn window(self, tokens: usize) -> Self {
        Self { windows: [Some(tokens), None, Some(tokens), None], ..self }
    }

    pub const fn grouped(self) -> Self {
        Self { grouped: true, ..self }
    }

    pub const fn unfused(self) -> Self {
        Self { fusion: Fusion::Off, ..self }
    }

    pub const fn untied(self) -> Self {
        Self { tied: false, ..self }
    }

    pub const fn stored(self, storage: Storage) -> Self {
        Self { storage, ..self }
    }

    pub const fn quantised_table(self) -> Self {
        Self { tied: true, quantised_table: true, ..self }
    }

    pub const fn int8_weights(self) -> Self {
        Self { weights: Precision::Int8, ..self }
    }

    pub const fn fp8_weights(self) -> Self {
        Self { weights: Precision::Fp8, ..self }
    }

    pub const fn fp8_kv(self) -> Self {
        Self { kv: Precision::Fp8, ..self }
    }
}
