//! Add a platform from another crate: implement [`Platform`] and [`Runner`], and [`register`] it.
//!
//! ```ignore
//! fn main() -> std::process::ExitCode {
//!     tokmill::platform::register(&my_crate::MyPlatform);
//!     tokmill::cli_main()
//! }
//! ```
//!
//! `docs/platforms.md` in the repository is the guide, and `crates/example-platform` a whole platform.
//!
//! Later releases keep what this module exports. What they add reaches a platform only if it lists a new [`Feature`], or
//! as a new variant of an enum such as [`Op`]. What these pages do not show is internal, and may change.

pub use anyhow;
pub use tokmill_program::drafts::{Draft, Drafter, Lookup, Verdict};
pub use tokmill_program::{
    Admission, Attention, Batching, BlockScales, Compute, Device, Expert, Feature, Format, Host, Logprobs, MAX_BIASES,
    MAX_TOP_LOGPROBS, Mask, Op, Options, PAGE_TOKENS, PageId, Pick, Platform, Precision, Program, Quant, Role, Rope,
    Row, RowState, Rows, Runner, Sampling, Span, Step, StepOutput, TokenId, Unavailable, Value, Weight,
};

pub(crate) use crate::registry::{PLATFORMS, choose};

/// The checks that tokmill's own platforms pass. It needs the `conformance` feature.
#[cfg(feature = "conformance")]
pub mod conformance {
    pub use tokmill_conformance::{CHECKS, Check, tests};
}

/// Offers a platform to every command and every [`Model`](crate::Model) that this process starts from now on.
///
/// If it finds its device, it is chosen over the built-in ones. If two registered platforms do, loading a model
/// fails unless it names one. It also fails if two platforms have the same name.
pub fn register(platform: &'static dyn Platform) {
    PLATFORMS.register(platform);
}
