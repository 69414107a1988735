//! Device addresses, and the planning of a range of them.

use std::marker::PhantomData;

use crate::abi::{LINE, Planes};

/// A device address. The host only does arithmetic on it. The default is null.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Ptr<T>(pub u64, PhantomData<T>);

impl<T> Ptr<T> {
    pub fn new(address: u64) -> Self {
        Self(address, PhantomData)
    }

    pub fn at(&self, index: usize) -> Self {
        Self::new(self.0 + (index * size_of::<T>()) as u64)
    }

    /// The word at this offset in the value.
    pub fn word(&self, offset: usize) -> Ptr<u32> {
        Ptr::new(self.0 + offset as u64)
    }
}

/// Hands out addresses in order. Laying the same things out from address 0 tells how much to allocate.
pub struct Arena {
    next: u64,
}

impl Arena {
    /// Tiles at the edge of a matrix read past it, by less than this; what they find is never stored.
    pub const OVERHANG: u64 = 1 << 20;

    pub fn new(base: u64) -> Self {
        Self { next: base }
    }

    /// How far the memory must reach.
    pub fn end(&self) -> u64 {
        self.next + Self::OVERHANG
    }

    pub fn take<T>(&mut self, count: usize) -> Ptr<T> {
        let taken = Ptr::new(self.next);
        self.next = taken.at(count).0.next_multiple_of(1024);
        taken
    }

    /// A matrix with `row_bytes` in each row. Its rows are padded to a whole number of swizzle atoms.
    pub fn planes(&mut self, rows: usize, row_bytes: usize) -> Planes {
        let rows = rows.next_multiple_of(8);
        Planes { data: self.take(rows * row_bytes.next_multiple_of(LINE as usize)), rows: rows as u32 }
    }
}
