//! From a program to a plan. None of this needs a device.
//!
//! `fuse` groups ops into nodes by small rules. `plan` takes the nodes in order, and has `matmuls`, `experts`,
//! `head_linear`, `attention`, `recurrent`, `rowwise` and `gathers` turn each into `steps` over buffers, which `builder` keeps track of.

mod activation;
mod arena;
mod attention;
mod buffer;
mod builder;
mod centre;
mod chain;
mod expert_mlps;
mod experts;
mod fuse;
mod gathers;
mod head_linear;
mod heads;
mod low_bit;
mod matmuls;
mod matrices;
mod node;
mod parts;
mod plan;
pub mod policies;
mod recurrent;
mod rowwise;
mod slab;
pub mod steps;
mod updates;

pub use arena::Arena;
pub use attention::QUERY_BAND;
pub use buffer::{BufferId, Form, Routing};
pub use builder::{Kind, OfHead, Settings};
pub use centre::centre;
pub use chain::{Chain, Runs, Source};
pub use heads::{AttentionKernel, HeadLayout, WIDEST_NARROW_KEY};
pub use low_bit::{LowBitFormat, Sections};
pub use matmuls::WINDOW_BAND;
pub use matrices::{Conversion, Matrix, Operands, Transfer, Transfers, WeightMemory};
pub use parts::{PLANE_CHANNELS, Placement};
pub use plan::{Phase, Plan, phase};
pub use recurrent::{column_blocks, padded_key};
pub use slab::{SLAB_CHANNELS, SlabFormat, slab_row};
pub use updates::UpdatedMatrix;
