//! Picture files in and out, and the tiles that a vision encoder takes.

mod lanczos;
pub mod picture;
pub mod tiler;
