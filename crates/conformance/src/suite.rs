//! The list of all checks.

use tokmill_program::Quant::*;
use tokmill_runtime::Fusion;

use crate::check::Check;
use crate::checks::drafts::Source;
use crate::checks::sampling::Setting::*;
use crate::checks::*;
use crate::programs::encoders::{clamped_tower, denoiser, embedder, picture, speech, vision_tower};
use crate::programs::heads::HeadKind;
use crate::programs::model::Model;
use crate::programs::shapes::*;
use crate::programs::weights::Storage::*;
use crate::programs::weights::{AWQ, GPTQ_DESC_ACT, GROUPED, NVFP4, Storage};

const SMALL_QUANTS: [Storage; 4] = [Quantised(Q4_1), Quantised(Q5_1), Quantised(Q2K), Quantised(Q3K)];
const TABLE_QUANTS: [Storage; 5] =
    [Quantised(Iq4Nl), Quantised(Iq4Xs), Quantised(Iq3S), Quantised(Iq3Xxs), Quantised(Mxfp4)];

impl Check {
    /// Panics if there is no such check.
    pub fn named(name: &str) -> &'static Self {
        CHECKS.iter().find(|check| check.name == name).unwrap_or_else(|| panic!("no check is named {name}"))
    }
}

/// Defines `CHECKS` and `tests!` from one list. `$d` is a dollar sign, which a macro cannot otherwise write.
macro_rules! checks {
    ($d:tt $($name:ident: $check:ident::$kind:ident($($argument:expr),*),)*) => {
        /// The whole suite. Later releases may add to it.
        pub const CHECKS: &[Check] =
            &[$(Check { name: stringify!($name), run: |platform| $check::$kind(platform, $($argument),*) }),*];

        /// Defines a `#[test]` for each check on this platform. Attributes before the platform go on every test.
        #[macro_export]
        macro_rules! tests {
            ($d(#[$d attribute:meta])+ $d platform:path) => { $crate::tests!(@each [$d($d attribute),*] $d platform); };
            (@each [$d($d attribute:meta),*] $d platform:expr) => {$(
                #[test]
                $d(#[$d attribute])*
                fn $name() {
                    $crate::Check::named(stringify!($name)).assert(&$d platform);
                }
            )*};
            ($d platform:expr) => { $crate::tests!(@each [] $d platform); };
        }
    };
}

checks! { $
    accuracy_llama: accuracy::sweep(LLAMA, 300, 1024),
    accuracy_qwen2: accuracy::sweep(QWEN2, 300, 256),
    accuracy_qwen3: accuracy::sweep(QWEN3, 400, 1024),
    accuracy_granite: accuracy::sweep(GRANITE, 1200, 1024),
    accuracy_window: accuracy::sweep(QWEN2.window(37), 300, 256),
    accuracy_window_128: accuracy::sweep(SMALL_128.window(150), 500, 256),
    accuracy_f16: accuracy::sweep(SMALL.stored(F16), 200, 64),
    accuracy_f32: accuracy::sweep(SMALL.stored(F32), 200, 64),
    accuracy_heads_of_96: accuracy::sweep(HEADS_OF_96, 300, 256),
    accuracy_multiples_of_8: accuracy::sweep(MULTIPLES_OF_8, 200, 256),
    accuracy_wide: accuracy::sweep(WIDE, 60, 128),
    accuracy_long: accuracy::long(SMALL.layers(1)),
    accuracy_moe_8: accuracy::sweep(MOE_8, 200, 1024),
    accuracy_moe_8_unnormalised: accuracy::sweep(MOE_8_UNNORMALISED, 150, 64),
    accuracy_moe_8_ties: accuracy::sweep(MOE_8_TIES, 150, 64),
    accuracy_moe_40: accuracy::sweep(MOE_40, 200, 1024),
    accuracy_moe_40_unnormalised: accuracy::sweep(MOE_40_UNNORMALISED, 150, 64),
    accuracy_fp8_per_tensor: accuracy::sweep(SMALL_128.stored(Fp8PerTensor), 200, 64),
    accuracy_fp8_per_channel: accuracy::sweep(SMALL_128.stored(Fp8PerChannel), 200, 256),
    accuracy_fp8_blocks: accuracy::sweep(SMALL_128.stored(Fp8Blocks), 200, 1024),
    accuracy_fp8_partial_blocks: accuracy::sweep(QWEN2.stored(Fp8Blocks), 200, 64),
    accuracy_fp8_blocks_moe: accuracy::sweep(MOE_8.stored(Fp8Blocks), 100, 64),
    accuracy_fp8_weights: accuracy::sweep(QWEN3.fp8_weights(), 200, 1024),
    accuracy_fp8_weights_moe: accuracy::sweep(MOE_40.fp8_weights(), 150, 256),
    accuracy_fp8_kv: accuracy::sweep(SMALL_128.fp8_kv(), 400, 256),
    accuracy_fp8_kv_64: accuracy::sweep(QWEN2.window(37).fp8_kv(), 300, 256),
    accuracy_q8_0: accuracy::sweep(QWEN2.layers(1).stored(Quantised(Q8_0)), 100, 64),
    accuracy_q4_0: accuracy::sweep(SMALL.layers(1).stored(Quantised(Q4_0)), 100, 64),
    accuracy_q4_k_moe: accuracy::sweep(MOE_8.layers(1).stored(Quantised(Q4K)), 100, 64),
    accuracy_q5_k: accuracy::sweep(SMALL_256.layers(1).stored(Quantised(Q5K)), 100, 64),
    accuracy_q6_k: accuracy::sweep(SMALL_256.layers(1).stored(Quantised(Q6K)), 100, 64),
    accuracy_small_quants: accuracy::brief(SMALL_256.layers(1).stored(Mixed(&SMALL_QUANTS))),
    accuracy_table_quants: accuracy::brief(SMALL_256.layers(1).stored(Mixed(&TABLE_QUANTS))),
    accuracy_grouped: accuracy::brief(QWEN2.layers(1).stored(Mixed(&GROUPED))),
    accuracy_grouped_moe: accuracy::brief(MOE_8.layers(1).stored(Mixed(&[AWQ, GPTQ_DESC_ACT, NVFP4]))),
    accuracy_unlike_experts: accuracy::brief(MOE_8.layers(1).stored(Mixed(&[AWQ, Bf16]))),
    accuracy_reordered_experts: accuracy::brief(MOE_8.layers(1).stored(GPTQ_DESC_ACT)),
    accuracy_partial_groups: accuracy::brief(MULTIPLES_OF_8.layers(1).stored(AWQ)),
    accuracy_grouped_wide_mlp: accuracy::sweep(WIDE_MLP.stored(AWQ), 100, 256),
    accuracy_quantised_table: accuracy::brief(SMALL.layers(1).stored(Quantised(Q8_0)).quantised_table()),
    accuracy_int8_weights: accuracy::brief(QWEN2.layers(1).int8_weights()),
    accuracy_gemma: accuracy::sweep(GEMMA, 300, 256),
    accuracy_gemma_fp8_kv: accuracy::sweep(GEMMA_LONG.window(37).fp8_kv(), 200, 64),
    accuracy_partial_rope: accuracy::sweep(PARTIAL_ROPE, 200, 64),
    accuracy_keys_576: accuracy::sweep(KEYS_576.layers(1), 300, 64),
    accuracy_keys_192: accuracy::sweep(KEYS_192.window(37), 300, 64),
    accuracy_keys_192_fp8_kv: accuracy::sweep(KEYS_192.layers(1).fp8_kv(), 200, 64),
    accuracy_keys_576_fp8_kv: accuracy::brief(KEYS_576.layers(1).fp8_kv()),
    accuracy_extreme_fp8_kv: accuracy::sweep(EXTREME_KV.layers(1).fp8_kv(), 200, 64),
    accuracy_shared_expert: accuracy::sweep(SHARED_EXPERT.layers(1), 100, 256),
    accuracy_shared_expert_wider: accuracy::sweep(WIDER_SHARED_EXPERT.layers(1), 100, 64),
    accuracy_unfused: accuracy::sweep(SMALL_128.unfused(), 200, 256),
    accuracy_unfused_fp8_moe: accuracy::sweep(MOE_40.fp8_weights().unfused(), 150, 64),

    same_bits_small: same_bits::short(SMALL, 64),
    same_bits_llama: same_bits::short(LLAMA.untied(), 256),
    same_bits_qwen3: same_bits::short(QWEN3, 1024),
    same_bits_window: same_bits::short(QWEN2.window(37), 256),
    same_bits_wide: same_bits::short(WIDE, 128),
    same_bits_moe_8: same_bits::short(MOE_8, 1024),
    same_bits_moe_40: same_bits::short(MOE_40, 256),
    same_bits_fp8_blocks: same_bits::short(SMALL_128.stored(Fp8Blocks), 256),
    same_bits_fp8_weights: same_bits::short(QWEN3.fp8_weights(), 1024),
    same_bits_fp8_kv: same_bits::short(SMALL_128.fp8_kv(), 256),
    same_bits_q8_0: same_bits::short(SMALL.stored(Quantised(Q8_0)), 256),
    same_bits_q6_k_moe: same_bits::short(MOE_8.layers(1).stored(Quantised(Q6K)), 256),
    same_bits_table_quants: same_bits::short(SMALL_256.layers(1).stored(Mixed(&TABLE_QUANTS)), 64),
    same_bits_grouped: same_bits::short(SMALL.layers(1).stored(Mixed(&GROUPED)), 64),
    same_bits_grouped_wide_mlp: same_bits::short(WIDE_MLP.stored(AWQ), 256),
    same_bits_shared_expert: same_bits::short(SHARED_EXPERT.layers(1), 256),
    same_bits_gemma: same_bits::short(GEMMA, 64),
    same_bits_keys_576: same_bits::short(KEYS_576.layers(1), 64),
    same_bits_long_keys_192: same_bits::long(KEYS_192.layers(1)),
    same_bits_long: same_bits::long(SMALL_128),
    same_bits_long_window: same_bits::long(SMALL.window(2200)),
    same_bits_long_moe: same_bits::long(MOE_40.layers(1)),
    same_bits_long_fp8: same_bits::long(SMALL_128.layers(1).fp8_weights().fp8_kv()),

    sampler_greedy: sampling::small(&[Greedy]),
    sampler_temperature: sampling::small(&[Temperature]),
    sampler_top_k: sampling::small(&[Temperature, TopK]),
    sampler_top_p: sampling::small(&[Temperature, TopP]),
    sampler_min_p: sampling::small(&[Temperature, MinP]),
    sampler_penalties: sampling::small(&[Temperature, Penalties]),
    sampler_bias: sampling::small(&[Temperature, Bias]),
    sampler_min_tokens: sampling::small(&[Temperature, MinTokens]),
    sampler_masks: sampling::small(&[Temperature, Masks]),
    sampler_scoring: sampling::small(&[Temperature, Scoring]),
    sampler_logits: sampling::small(&[Temperature, Bias, Logits]),
    sampler_everything: sampling::small(sampling::EVERYTHING),
    sampler_large_vocabulary: sampling::large(),

    sparse_128: sparse::matches(SMALL_128, 50),
    sparse_heads_of_96: sparse::matches(HEADS_OF_96, 50),
    sparse_beside_a_window: sparse::matches(QWEN2.window(37), 50),
    sparse_fp8_kv: sparse::matches(SMALL_128.layers(1).fp8_kv(), 50),
    sparse_gemma: sparse::matches(GEMMA, 50),
    sparse_partial_rope: sparse::matches(PARTIAL_ROPE.layers(1), 50),
    sparse_same_bits: sparse::same_bits(SMALL_128, 250, 3),
    sparse_same_bits_long: sparse::same_bits(SMALL, 2300, 70),

    drafts_lookup: drafts::same_bits(SMALL_128.layers(1), Source::Lookup, 2025),
    drafts_lookup_dense: drafts::same_bits(SMALL.layers(1), Source::DenseLookup, 240),
    drafts_lookup_beside_a_window: drafts::same_bits(QWEN2.window(37), Source::Lookup, 360),
    drafts_head_chain: drafts::of_a_head(SMALL.layers(1), HeadKind::Chain, 36),
    drafts_head_block: drafts::of_a_head(SMALL.layers(1), HeadKind::Block, 36),
    drafts_head_on_target_cache: drafts::of_a_head(SMALL.layers(1).window(19), HeadKind::ChainOnTargetCache, 36),
    drafts_head_long: drafts::of_a_head(SMALL.layers(1), HeadKind::Chain, 1010),
    drafts_twin: drafts::same_bits(SMALL, Source::Twin, 1250),
    drafts_stranger: drafts::same_bits(MOE_8.layers(1), Source::Stranger(&SMALL), 360),

    trainer_sleep: trainers::sleep_and_update(QWEN2),
    trainer_sleep_fp8_moe: trainers::sleep_and_update(MOE_8.fp8_weights()),
    trainer_sleep_fp8_blocks: trainers::sleep_and_update(SMALL_128.stored(Fp8Blocks)),
    trainer_experts: trainers::experts(MOE_40),

    lossless_dense: lossless::same_bits(WIDE_STREAM.stored(Outliers)),
    lossless_experts: lossless::same_bits(Model { mlp: 256, ..SHARED_EXPERT }.stored(Outliers)),
    lossless_f32: lossless::same_bits(MOE_8.stored(F32)),
    offload_experts: offload::same_bits(MOE_8),
    offload_low_bit: offload::same_bits(SMALL.stored(Mixed(&GROUPED))),

    moves_moe: moves::round_trip(MOE_8),
    moves_fp8_kv: moves::round_trip(SMALL_128.fp8_kv()),

    embeddings_in_place: embeddings::in_place(QWEN2),
    embeddings_in_place_scaled: embeddings::in_place(GRANITE.layers(1)),
    embeddings_beside_a_draft_model: embeddings::beside_a_draft_model(QWEN2, SMALL),
    embeddings_pictures: embeddings::pictures(QWEN3_VL),
    embeddings_pictures_unfused: embeddings::pictures(QWEN3_VL.unfused()),
    embeddings_bidirectional: embeddings::pictures(GEMMA_PICTURES.grouped()),
    embeddings_bidirectional_unfused: embeddings::pictures(GEMMA_PICTURES.unfused()),
    embeddings_placeholder: embeddings::pictures(TWO_TABLES),
    embeddings_source: embeddings::source(1500),
    embeddings_short_source: embeddings::source(38),
    embeddings_pooled_tokens: sampling::small(&[Temperature, TopP, Masks, Pooled]),
    encoder_speech: encoders::check(&speech(), Fusion::On),
    encoder_denoiser: encoders::check(&denoiser(), Fusion::On),
    encoder_vision_tower: encoders::check(&vision_tower(), Fusion::On),
    encoder_clamped_tower: encoders::check(&clamped_tower(), Fusion::On),
    encoder_new_weights: encoders::new_weights(&vision_tower()),
    encoder_embedder: encoders::check(&embedder(), Fusion::On),
    encoder_embedder_unfused: encoders::check(&embedder(), Fusion::Off),
    encoder_picture: encoders::check(&picture(), Fusion::On),

    groups_accuracy_gemma: accuracy::sweep(GEMMA.grouped(), 300, 64),
    groups_accuracy_long: accuracy::long(GEMMA_LONG.grouped()),
    groups_accuracy_four: accuracy::sweep(FOUR_GROUPS.grouped(), 200, 64),
    groups_same_bits_gemma: same_bits::short(GEMMA.grouped(), 64),
    groups_same_bits_four: same_bits::short(FOUR_GROUPS.grouped(), 64),
    groups_same_bits_no_full_layer: same_bits::short(SMALL.layers(1).window(37).grouped(), 64),
    groups_same_bits_long: same_bits::long(GEMMA_LONG.grouped().fp8_kv()),
    groups_sparse: sparse::matches(FOUR_GROUPS.grouped(), 50),
    groups_sparse_same_bits: sparse::same_bits(FOUR_GROUPS.grouped(), 250, 3),
    groups_drafts_lookup: drafts::same_bits(FOUR_GROUPS.grouped(), Source::Lookup, 200),
    groups_drafts_lookup_dense: drafts::same_bits(SMALL.window(37).grouped(), Source::DenseLookup, 240),
    groups_drafts_twin: drafts::same_bits(SMALL.window(37).grouped(), Source::Twin, 200),
    groups_moves: moves::round_trip(FOUR_GROUPS.grouped()),
    groups_moves_moe: moves::round_trip(MOE_8.window(37).grouped()),
    groups_experts: trainers::experts(MOE_40.window(37).grouped()),

    state_accuracy: accuracy::sweep(QWEN35, 300, 256),
    state_accuracy_odd_heads: accuracy::sweep(SMALL_DELTA, 200, 64),
    state_accuracy_no_attention: accuracy::sweep(ONLY_DELTA, 1200, 64),
    state_accuracy_moe: accuracy::sweep(QWEN35_MOE, 100, 64),
    state_accuracy_fp8: accuracy::sweep(QWEN35.fp8_weights().fp8_kv(), 100, 64),
    state_accuracy_unfused: accuracy::sweep(QWEN35.unfused(), 100, 64),
    state_same_bits: same_bits::short(QWEN35, 64),
    state_same_bits_odd_heads: same_bits::short(SMALL_DELTA.fp8_kv(), 64),
    state_same_bits_no_attention: same_bits::short(ONLY_DELTA, 64),
    state_snapshots: snapshots::same_bits(QWEN35),
    state_snapshots_odd_heads: snapshots::same_bits(SMALL_DELTA),
    state_drafts_lookup: drafts::same_bits(QWEN35, Source::DenseLookup, 120),
    state_drafts_sparse: drafts::same_bits(SMALL_DELTA, Source::Lookup, 200),
    state_drafts_stranger: drafts::same_bits(SMALL_DELTA, Source::Stranger(&SMALL), 200),
    state_moves: moves::round_trip(QWEN35),
    state_sleep: trainers::sleep_and_update(SMALL_DELTA),
    state_sparse: sparse::matches(SMALL_DELTA.layers(2), 50),
    state_sparse_same_bits: sparse::same_bits(SMALL_DELTA, 250, 3),
    state_checkpoint: checkpoint::after_compile(&[SMALL_DELTA]),

    accuracy_sinks_long: accuracy::long(Model { heads: 2, ..SINKS.layers(1).window(2200) }),
    accuracy_gpt_oss: accuracy::sweep(GPT_OSS.grouped(), 300, 64),
    accuracy_gpt_oss_mxfp4: accuracy::brief(GPT_OSS.layers(1).stored(Quantised(Mxfp4))),
    accuracy_gpt_oss_fp8: accuracy::brief(GPT_OSS.layers(1).fp8_weights().fp8_kv()),
    same_bits_gpt_oss: same_bits::short(GPT_OSS.grouped(), 64),

    accuracy_glm: accuracy::sweep(GLM.layers(1), 300, 64),
    accuracy_glm_fp8: accuracy::brief(GLM.layers(1).fp8_weights().fp8_kv()),
    accuracy_glm_q8_0: accuracy::brief(GLM.layers(1).stored(Quantised(Q8_0))),
    accuracy_deepseek: accuracy::sweep(DEEPSEEK, 300, 64),
    same_bits_glm: same_bits::short(GLM.layers(1), 64),
    same_bits_deepseek: same_bits::short(DEEPSEEK.fp8_kv(), 64),
    same_bits_long_latent: same_bits::long(SMALL_LATENT.layers(1)),
    accuracy_long_latent: accuracy::long(SMALL_LATENT.layers(1)),
    accuracy_latent_72_heads: accuracy::brief(Model { heads: 72, ..SMALL_LATENT.layers(1) }),
    same_bits_long_keys_576: same_bits::long(Model { heads: 2, ..KEYS_576.layers(1) }),
    sparse_keys_576: sparse::matches(Model { heads: 2, ..KEYS_576.layers(1) }, 12),
    sparse_wide_latent: sparse::matches(Model { heads: 2, mixture: None, shared_expert: None, ..GLM.layers(1) }, 12),
    sparse_latent: sparse::matches(SMALL_LATENT.layers(1), 50),
    moves_deepseek: moves::round_trip(DEEPSEEK),
    state_snapshots_beside_latent: snapshots::same_bits(LATENT_BESIDE_STATE),
    checkpoint_routers_and_heads: checkpoint::after_compile(&[GPT_OSS, DEEPSEEK, NEMOTRON]),

    accuracy_gemma4_moe: accuracy::brief(GEMMA4_MOE.layers(1)),
    accuracy_shared_kv: accuracy::brief(SHARED_KV),
    groups_accuracy_shared_kv: accuracy::sweep(SHARED_KV.grouped(), 200, 64),
    groups_same_bits_shared_kv: same_bits::short(SHARED_KV.grouped(), 64),
    groups_sparse_shared_kv: sparse::matches(SHARED_KV.grouped(), 50),
    groups_moves_shared_kv: moves::round_trip(SHARED_KV.grouped()),

    state_accuracy_nemotron: accuracy::sweep(NEMOTRON, 300, 64),
    state_accuracy_nemotron_fp8: accuracy::brief(NEMOTRON.fp8_weights()),
    state_accuracy_nemotron_nvfp4: accuracy::brief(NEMOTRON.layers(1).stored(NVFP4)),
    state_accuracy_mamba_alone: accuracy::sweep(SMALL_MAMBA.layers(1), 600, 64),
    state_accuracy_mamba_256: accuracy::sweep(WIDE_MAMBA, 100, 64),
    state_same_bits_nemotron: same_bits::short(NEMOTRON, 64),
    state_snapshots_mamba: snapshots::same_bits(SMALL_MAMBA),
    state_drafts_mamba: drafts::same_bits(SMALL_MAMBA, Source::DenseLookup, 120),
    state_moves_mamba: moves::round_trip(SMALL_MAMBA),

    accuracy_adapters: adapters::accuracy(GRANITE),
    accuracy_adapters_odd_shapes: adapters::accuracy(Model { biases: true, ..MULTIPLES_OF_8.layers(1).unfused() }),
    accuracy_adapters_fp8: adapters::accuracy(SMALL_128.layers(1).stored(Fp8Blocks)),
    accuracy_adapters_fp8_weights: adapters::accuracy(SMALL_128.layers(1).fp8_weights()),
    accuracy_adapters_4_bits: adapters::accuracy(SMALL_256.layers(1).stored(GPTQ_DESC_ACT)),
    accuracy_adapters_gpt_oss: adapters::accuracy(GPT_OSS.layers(1)),
    accuracy_adapters_deepseek: adapters::accuracy(DEEPSEEK.layers(1)),
    state_accuracy_adapters_nemotron: adapters::accuracy(NEMOTRON.layers(1)),
    same_bits_adapters: adapters::same_bits(SMALL),
    same_bits_adapters_4_bits: adapters::same_bits(SMALL_256.layers(1).stored(GPTQ_DESC_ACT)),
    same_bits_adapters_deepseek: adapters::same_bits(DEEPSEEK.layers(1)),
    state_same_bits_adapters: adapters::same_bits(SMALL_DELTA.layers(2)),

    random_decoders_0: random_programs::decoders(0),
    random_decoders_1: random_programs::decoders(1),
    random_decoders_2: random_programs::decoders(2),
    random_decoders_3: random_programs::decoders(3),
    random_decoders_4: random_programs::decoders(4),
    random_decoders_5: random_programs::decoders(5),
    random_decoders_6: random_programs::decoders(6),
    random_decoders_7: random_programs::decoders(7),
    random_decoders_8: random_programs::decoders(8),
    random_decoders_9: random_programs::decoders(9),
    random_decoders_10: random_programs::decoders(10),
    random_decoders_11: random_programs::decoders(11),
    random_decoders_12: random_programs::decoders(12),
    random_decoders_13: random_programs::decoders(13),
    random_encoders_0: random_programs::encoders(0),
    random_encoders_1: random_programs::encoders(1),
    random_encoders_2: random_programs::encoders(2),
    random_encoders_3: random_programs::encoders(3),
    random_encoders_4: random_programs::encoders(4),

    checkpoint_decoders: checkpoint::after_compile(&[QWEN2, GRANITE]),
    checkpoint_quantised: checkpoint::after_compile(&[SMALL.layers(1).stored(Quantised(Q4_0))]),
    checkpoint_grouped: checkpoint::after_compile(&[SMALL.layers(1).stored(Mixed(&GROUPED))]),
    checkpoint_experts: checkpoint::after_compile(&[MOE_40]),
    checkpoint_positions: checkpoint::with_positions(),
    checkpoint_draft_model: checkpoint::of_a_draft_model(QWEN2, SMALL),
    checkpoint_new_weights: checkpoint::after_new_weights(QWEN2),
    checkpoint_encoders: checkpoint::after_compile_encoder(&[speech(), denoiser()]),

    brief_dense: accuracy::brief(SMALL_128),
    brief_window: accuracy::brief(QWEN2.window(37)),
    brief_multiples_of_8: accuracy::brief(MULTIPLES_OF_8),
    brief_gemma: accuracy::brief(GEMMA),
    brief_groups: accuracy::brief(GEMMA.grouped()),
    brief_state: accuracy::brief(QWEN35),
    brief_moe: accuracy::brief(MOE_40),
    brief_fp8: accuracy::brief(SMALL_128.fp8_weights().fp8_kv()),
    brief_shared_pages: same_bits::brief(SMALL_128.layers(1)),
    brief_sparse: sparse::matches(SMALL_128.layers(1), 12),
    brief_drafts: drafts::same_bits(SMALL.layers(1), Source::Lookup, 100),
    brief_sampler: sampling::brief(),
}
