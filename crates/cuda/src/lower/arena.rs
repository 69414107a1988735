//! Plans a range of device addresses.

use crate::abi::Ptr;

/// Hands out addresses in order. Laying the same things out from address 0 tells how much to allocate.
pub struct Arena {
    next: u64,
}

impl Arena {
    pub const ALIGNMENT: usize = 1024;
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
        self.next = taken.at(count).0.next_multiple_of(Self::ALIGNMENT as u64);
        taken
    }
}
