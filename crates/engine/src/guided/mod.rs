//! Guided decoding: grammars, allowed ids, bad words and rules become masks of the tokens that a choice may draw.

mod budget;
mod compiles;
mod guide;
mod masks;
mod threads;

pub(crate) use compiles::{Compiled, Compiles, Waiter};
pub(crate) use guide::Guide;
pub(crate) use masks::{Guided, Masks};
