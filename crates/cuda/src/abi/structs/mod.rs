//! The constants and structs that host and kernels share. `abi.cuh` is generated from them, so the two cannot drift.

mod adapters;
mod attention;
mod common;
mod encoder;
mod exchange;
mod experts;
mod head;
mod matmul;
mod recurrent;
mod rows;
mod sampling;
mod sparse;
mod step;

use std::marker::PhantomData;

pub use self::adapters::*;
pub use self::attention::*;
pub use self::common::*;
pub use self::encoder::*;
pub use self::exchange::*;
pub use self::experts::*;
pub use self::head::*;
pub use self::matmul::*;
pub use self::recurrent::*;
pub use self::rows::*;
pub use self::sampling::*;
pub use self::sparse::*;
pub use self::step::*;
use super::ptr::Ptr;
use super::shared::{Shared, declare, shared};

/// In an order in which C++ meets each struct before it is used.
pub fn header() -> String {
    let parts = [
        common::HEADER,
        adapters::HEADER,
        step::HEADER,
        rows::HEADER,
        matmul::HEADER,
        attention::HEADER,
        sparse::HEADER,
        recurrent::HEADER,
        experts::HEADER,
        sampling::HEADER,
        head::HEADER,
        exchange::HEADER,
        encoder::HEADER,
    ];
    parts.map(|part| part()).concat()
}
