//! What each op computes, in plain f32: slow, and the oracle for every kernel.

mod encoder;
mod math;
mod recurrent;

pub use encoder::encode;
pub use math::{Matrix, activate, attend, best_first, dot, keys_and_values, rotate, row_by_row, softmax};
pub use recurrent::advance;
