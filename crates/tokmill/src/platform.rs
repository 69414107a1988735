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

pub use anyhow;
pub use tokmill_program::{
    Activation, Adapter, Affine, Attention, Axis, BlockScales, CacheKind, Caches, DeltaRule, DeltaShape, Expert,
    ExpertActivation, ExpertGroups, Factor, Format, Kv, LayerCache, LowRank, Op, PAGE_TOKENS, Program, Quant,
    Reduction, Rope, Router, Scoring, Site, Slice, TokenId, Value, Weight,
};
pub use tokmill_runtime::drafts::{Drafter, Lookup};
pub use tokmill_runtime::{
    AdapterLimits, AdapterSlot, Admission, Batching, Compute, Device, Draft, Feature, Fusion, Host, Logprobs,
    MAX_BIASES, MAX_TOP_LOGPROBS, Mask, Options, PageId, PageTables, Pick, Platform, Precision, Role, Row, RowState,
    Rows, Runner, Sampling, Snapshot, Span, StatePages, Step, StepOutput, Unavailable, Verdict,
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
