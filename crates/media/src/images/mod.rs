//! Picture files in and out, and the tiles that a vision encoder takes.

mod lanczos;
pub mod memory;
pub mod picture;
pub mod tiler;
mod upright;
