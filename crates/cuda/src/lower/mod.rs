//! From a program to a plan. None of this needs a device.
//!
//! `fuse` groups ops into nodes by small rules. `plan` takes the nodes in order, and has `matmuls`, `attention`,
//! `recurrent` and `rowwise` turn each into `steps` over buffers, which `builder` keeps track of.

mod arena;
mod attention;
mod buffer;
mod builder;
mod centre;
mod chain;
mod fuse;
mod heads;
mod matmuls;
mod matrices;
mod node;
mod plan;
pub mod policies;
mod recurrent;
mod rowwise;
pub mod steps;

pub use arena::Arena;
pub use attention::QUERY_BAND;
pub use buffer::{BufferId, Routing};
pub use builder::{Kind, Settings};
pub use centre::centre;
pub use chain::{Chain, Runs, Source};
pub use heads::{HeadLayout, WIDEST_FAST_KEY};
pub use matmuls::WINDOW_BAND;
pub use matrices::{Conversion, Matrix, PLANE_CHANNELS, Transfer, Transfers};
pub use plan::{Phase, Plan, phase};
pub use recurrent::{column_blocks, padded_key};
