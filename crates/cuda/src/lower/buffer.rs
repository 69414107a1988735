//! The memory that holds a value from one step to the next.

use tokmill_program::Value;

use crate::abi::{LINE, PlainRows, Planes, Ptr};

/// An index into a plan's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferId(pub usize);

/// How a value is laid out. A row-wise kernel reads and writes any of them, and `row.cuh` has them in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// Bf16 [`Planes`], for matmuls and attention.
    Planes,
    /// F32, row after row.
    Plain,
    /// F32, as a matmul adds to it: see [`crate::abi::Residual`].
    Residual,
}

impl Form {
    /// What `row.cuh` calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Planes => "PLANES",
            Self::Plain => "PLAIN",
            Self::Residual => "RESIDUAL",
        }
    }

    pub fn channel_bytes(self) -> usize {
        if self == Self::Planes { size_of::<u16>() } else { size_of::<f32>() }
    }

    pub fn bytes(self, rows: usize, width: usize) -> usize {
        let planes = rows.next_multiple_of(8) * (2 * width).next_multiple_of(LINE as usize);
        match self {
            Self::Planes => planes,
            Self::Plain => rows * width * size_of::<f32>(),
            Self::Residual => 2 * planes,
        }
    }
}

/// Each token goes to `top_k` of `experts`.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub experts: usize,
    pub top_k: usize,
}

/// Which rows a buffer has: those of a value, or of the queues that they form at some experts.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    /// See `Program::origin`.
    pub origin: Value,
    pub routing: Option<Routing>,
}

impl Rows {
    /// The most that there are when the origin has `tokens`. Each expert's queue is padded to 8.
    pub fn count(&self, tokens: usize) -> usize {
        match self.routing {
            Some(Routing { experts, top_k }) => tokens * top_k + 7 * experts.min(tokens * top_k),
            None => tokens,
        }
    }
}

pub struct Buffer {
    pub form: Form,
    pub rows: Rows,
    /// In the plain form, the distance from row to row.
    pub width: usize,
    pub bytes: usize,
    pub address: u64,
    /// It has no memory of its own, but is another buffer's planes from this one on.
    pub view: Option<(BufferId, usize)>,
}

impl Buffer {
    pub fn ptr<T>(&self) -> Ptr<T> {
        Ptr::new(self.address)
    }

    pub fn plain_rows(&self) -> PlainRows {
        PlainRows { values: self.ptr(), stride: self.width as u32 }
    }

    /// Packed for this many rows, so that a small step touches little memory.
    pub fn planes(&self, rows: usize) -> Planes {
        let rows = rows.next_multiple_of(8);
        let first_plane = self.view.map_or(0, |(_, plane)| plane);
        Planes { data: self.ptr().at(first_plane * rows * LINE as usize), rows: rows as u32 }
    }
}
