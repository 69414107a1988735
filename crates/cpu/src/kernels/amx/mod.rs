//! Linear layers on Intel's matrix unit.

mod bf16_matmul;
mod quant_matmul;
mod tiles;

pub use self::bf16_matmul::bf16_matmul;
pub use self::quant_matmul::quant_matmul;
pub use self::tiles::is_usable;
