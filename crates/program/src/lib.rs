//! A model as data: a [`Program`] is a flat list of coarse [`Op`]s over [`Weight`]s.
//!
//! A family emits one, and a platform compiles it. The [`interpreter`] defines what each op computes, in plain f32.

mod adapter;
mod caches;
mod experts;
mod extent;
mod fp8;
mod grid;
mod head;
pub mod interpreter;
mod op;
mod program;
pub mod quant;
pub mod raw;
mod reduction;
mod rope;
pub mod shard;
pub mod sparse;
mod weight;

pub use adapter::{Adapter, Factor, LowRank, Site};
pub use caches::{CacheKind, Caches, LayerCache, PAGE_TOKENS};
pub use experts::{Expert, ExpertActivation, ExpertGroups, Router, Scoring};
pub use extent::Extent;
pub use fp8::{FP8_MAX, f32_to_fp8, fp8_to_f32};
pub use grid::{Grid, Window};
pub use head::{BlockShape, Drafting, Head, HeadPart, Vocabulary};
pub use op::{Activation, Affine, Attention, DeltaRule, DeltaShape, Kv, Op, Slice, Value};
pub use program::Program;
pub use quant::Quant;
pub use reduction::Reduction;
pub use rope::{Axis, Rope};
pub use weight::{BlockScales, Format, Storage, Weight, gcd};

pub type TokenId = u32;
