//! Picture files in and out, and the tiles that a vision encoder takes.

pub mod memory;
pub mod patcher;
pub mod picture;
mod resample;
pub mod scaler;
pub mod tiler;
mod upright;
