//! The checks that every platform must pass. Each compiles a small program with seeded weights, and runs it.
//!
//! | Names | What must hold |
//! |---|---|
//! | `accuracy_*` | Logprobs are the interpreter's, up to rounding, at every step size |
//! | `same_bits_*` | Logprobs are bit-equal however a token is reached, and NaN stays in its own request |
//! | `sampler_*` | Picks are those of [`tokmill_runtime::sampler`] |
//! | `sparse_*` | Policies keep the interpreter's pages, with the same bits however a token is reached |
//! | `drafts_*` | Drafters propose what they should, and change no bit |
//! | `trainer_*` | Sleep and new weights leave no trace, and pages record their experts |
//! | `lossless_*` | Weights that are packed without loss change no bit |
//! | `offload_*` | Weights that stay in host memory change no bit |
//! | `moves_*` | A page that has been to the host and back is whole |
//! | `embeddings_*` | Vectors stand in for tokens, and a decoder attends across to a source |
//! | `encoder_*` | Programs without KV give the interpreter's results, with the same bits in any batch |
//! | `groups_*` | All of that holds while sliding layers give their pages back, and others overwrite them |
//! | `state_*` | And for recurrent layers, whose state lies in pages and is restored from snapshots |
//! | `random_*` | So it does for seeded random programs, with fusion on and off |
//! | `checkpoint_*` | Nothing refers to a checkpoint's storage once it is loaded |
//! | `brief_*` | The same in a few steps, for tools such as compute-sanitizer |
//!
//! A platform's crate makes a test of each with one line in a file under `tests/`:
//!
//! ```text
//! tokmill_conformance::tests!(tokmill_cpu::Cpu);
//! tokmill_conformance::tests!(#[ignore = "needs a GPU"] tokmill_cuda::Cuda);
//! ```
//!
//! The checks share no state, so they can run at once. With `--nocapture`, each prints what it measured. A check that
//! needs more than the platform's features is skipped, and says so on standard error even without that flag.
//!
//! A failure of a `random_*` check prints the seed and the program. `TOKMILL_SEEDS=17..18` runs that seed alone, and
//! `TOKMILL_SEEDS=0..500` many more than usual.

mod check;
mod checks;
mod driver;
mod programs;
mod random;
mod suite;

pub use check::{Check, Outcome};
pub use checks::random_programs::{check_random_decoder, check_random_encoder, random_decoders, random_encoders};
pub use checks::sparse::policies;
pub use programs::encoders::{encoders, pooling_encoder};
pub use programs::heads::heads;
pub use programs::shapes::{decoders, mixed_decoders, picture_decoder, recurrent_decoders, varied_decoders};
pub use programs::{large, weights};
pub use suite::CHECKS;
