//! The checks that every platform must pass. Each compiles a seeded random decoder and drives its runner with steps.
//!
//! | Names | What must hold |
//! |---|---|
//! | `accuracy_*` | Logprobs are the interpreter's, up to rounding, at every step size |
//! | `same_bits_*` | Logprobs are bit-equal however a token is reached, and NaN stays in its own request |
//! | `sampler_*` | Picks are those of [`tokmill_runtime::sampler`] |
//! | `sparse_*` | Policies keep the interpreter's pages, with the same bits however a token is reached |
//! | `drafts_*` | Drafters propose what they should, and change no bit |
//! | `trainer_*` | Sleep and new weights leave no trace, and pages record their experts |
//! | `moves_*` | A page that has been to the host and back is whole |
//! | `embeddings_*` | Vectors stand in for tokens, and a decoder attends across to a source |
//! | `encoder_*` | Programs without KV give the interpreter's results, with the same bits in any batch |
//! | `brief_*` | The same in a few steps, for tools such as compute-sanitizer |
//!
//! A platform's crate makes a test of each with one line in a file under `tests/`:
//!
//! ```text
//! tokmill_conformance::tests!(tokmill_cpu::Cpu);
//! tokmill_conformance::tests!(#[ignore = "needs a GPU"] tokmill_cuda::Cuda);
//! ```
//!
//! The checks share no state, so they can run at once. With `--nocapture`, each prints what it measured.

mod accuracy;
mod drafts;
mod driver;
mod embeddings;
mod encoders;
mod layers;
mod lookup;
mod model;
mod moves;
mod random;
mod same_bits;
mod sampling;
mod scoring;
mod shapes;
mod sparse;
mod trainers;
mod weights;

use std::time::Instant;

use anyhow::Result;
use tokmill_program::Quant::*;
use tokmill_runtime::{Platform, Unsupported};

use drafts::Source;
pub use encoders::encoders;
use sampling::Setting::*;
pub use shapes::decoders;
use shapes::*;
pub use sparse::policies;
use weights::Storage::*;

/// One behaviour that a platform must have.
pub struct Check {
    pub name: &'static str,
    /// Returns what it measured, or what differed.
    pub run: fn(&dyn Platform) -> Result<String>,
}

impl Check {
    /// Panics if there is no such check.
    pub fn named(name: &str) -> &'static Self {
        CHECKS.iter().find(|check| check.name == name).unwrap_or_else(|| panic!("no check is named {name}"))
    }

    /// Runs the check as a test: prints what it measured, or panics with what differed. A check that needs more than
    /// the platform's features says so, and passes.
    pub fn assert(&self, platform: &dyn Platform) {
        let start = Instant::now();
        match (self.run)(platform) {
            Err(error)
                if error.downcast_ref().is_some_and(|it: &Unsupported| it.feature.require(platform).is_err()) =>
            {
                println!("{}: not run, because {}", self.name, error.root_cause());
            }
            Ok(measured) => println!("{}: {measured} ({:.1?})", self.name, start.elapsed()),
            Err(error) => panic!("{} failed on {}: {error:#}", self.name, platform.name()),
        }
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
    sampler_everything: sampling::small(sampling::EVERYTHING),
    sampler_large_vocabulary: sampling::large(),

    sparse_128: sparse::matches(SMALL_128, 50),
    sparse_heads_of_96: sparse::matches(HEADS_OF_96, 50),
    sparse_beside_a_window: sparse::matches(QWEN2.window(37), 50),
    sparse_fp8_kv: sparse::matches(SMALL_128.layers(1).fp8_kv(), 50),
    sparse_same_bits: sparse::same_bits(SMALL_128, 250, 3),
    sparse_same_bits_long: sparse::same_bits(SMALL, 2300, 70),

    drafts_lookup: drafts::same_bits(SMALL_128.layers(1), Source::Lookup, 2025),
    drafts_lookup_dense: drafts::same_bits(SMALL.layers(1), Source::DenseLookup, 240),
    drafts_lookup_beside_a_window: drafts::same_bits(QWEN2.window(37), Source::Lookup, 360),
    drafts_twin: drafts::same_bits(SMALL, Source::Twin, 1250),
    drafts_stranger: drafts::same_bits(MOE_8.layers(1), Source::Stranger(&SMALL), 360),

    trainer_sleep: trainers::sleep_and_update(QWEN2),
    trainer_sleep_fp8_moe: trainers::sleep_and_update(MOE_8.fp8_weights()),
    trainer_sleep_fp8_blocks: trainers::sleep_and_update(SMALL_128.stored(Fp8Blocks)),
    trainer_experts: trainers::experts(MOE_40),

    moves_moe: moves::round_trip(MOE_8),
    moves_fp8_kv: moves::round_trip(SMALL_128.fp8_kv()),

    embeddings_in_place: embeddings::in_place(QWEN2),
    embeddings_in_place_scaled: embeddings::in_place(GRANITE.layers(1)),
    embeddings_beside_a_draft_model: embeddings::beside_a_draft_model(QWEN2, SMALL),
    embeddings_source: embeddings::source(1500),
    embeddings_short_source: embeddings::source(38),
    embeddings_pooled_tokens: sampling::small(&[Temperature, TopP, Masks, Pooled]),
    encoder_speech: encoders::check(encoders::speech()),
    encoder_denoiser: encoders::check(encoders::denoiser()),
    encoder_picture: encoders::check(encoders::picture()),

    brief_dense: accuracy::brief(SMALL_128),
    brief_window: accuracy::brief(QWEN2.window(37)),
    brief_multiples_of_8: accuracy::brief(MULTIPLES_OF_8),
    brief_moe: accuracy::brief(MOE_40),
    brief_fp8: accuracy::brief(SMALL_128.fp8_weights().fp8_kv()),
    brief_shared_pages: same_bits::brief(SMALL_128.layers(1)),
    brief_sparse: sparse::matches(SMALL_128.layers(1), 12),
    brief_drafts: drafts::same_bits(SMALL.layers(1), Source::Lookup, 100),
    brief_sampler: sampling::brief(),
}
