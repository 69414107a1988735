//! Linear layers. A task is one strip of a matrix times one block of rows.

mod project;
mod round;
mod rows;

pub use self::project::{Linear, linears, project};
pub use self::rows::Projection;
