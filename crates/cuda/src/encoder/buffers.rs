//! Where an encoder's values lie. Buffers that are never in use at the same time share their memory.

use std::ops::{Range, RangeInclusive};

use tokmill_program::Value;

use crate::abi::{LINE, Planes};
use crate::memory::Ptr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// Bf16, for products.
    Planes,
    /// F32, row after row.
    Plain,
}

pub struct Buffer {
    pub form: Form,
    /// The value whose rows it has. A step's own scratch has as many as that step needs.
    pub rows: Value,
    pub width: usize,
    pub bytes: usize,
    /// The steps that use it, at least.
    pub life: RangeInclusive<usize>,
    pub address: u64,
}

impl Form {
    pub fn bytes(self, rows: usize, width: usize) -> usize {
        match self {
            Self::Planes => rows.next_multiple_of(8) * (2 * width).next_multiple_of(LINE as usize),
            Self::Plain => rows * width * 4,
        }
    }
}

impl Buffer {
    pub fn plain(&self) -> Ptr<f32> {
        Ptr::new(self.address)
    }

    /// Packed for this many rows.
    pub fn planes(&self, rows: usize) -> Planes {
        Planes { data: Ptr::new(self.address), rows: rows.next_multiple_of(8) as u32 }
    }
}

/// Gives each buffer, the largest first, the lowest address that is free for its life. Returns where they end.
pub fn place(buffers: &mut [Buffer], base: u64) -> u64 {
    let mut order: Vec<usize> = (0..buffers.len()).collect();
    order.sort_by_key(|&index| std::cmp::Reverse(buffers[index].bytes));
    let range = |buffer: &Buffer| buffer.address..buffer.address + buffer.bytes.next_multiple_of(1024) as u64;
    for (done, &index) in order.iter().enumerate() {
        let (life, bytes) = (buffers[index].life.clone(), buffers[index].bytes as u64);
        let placed = order[..done].iter().map(|&other| &buffers[other]);
        let mut taken: Vec<Range<u64>> = placed
            .filter(|other| other.life.start() <= life.end() && life.start() <= other.life.end())
            .map(range)
            .collect();
        taken.sort_by_key(|taken| taken.start);
        buffers[index].address =
            taken.iter().fold(base, |at, taken| if at + bytes <= taken.start { at } else { at.max(taken.end) });
    }
    buffers.iter().map(|buffer| range(buffer).end).fold(base, u64::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_share_memory_only_when_their_lives_do_not_meet() {
        let buffer = |(bytes, life)| Buffer { form: Form::Plain, rows: Value(0), width: 1, bytes, life, address: 0 };
        let mut buffers = [(1000, 0..=3), (4096, 0..=1), (2048, 1..=2), (3000, 2..=3), (1, 4..=4)].map(buffer);
        assert_eq!(place(&mut buffers, 1024), 8192);
        assert_eq!(buffers.map(|buffer| buffer.address), [7168, 1024, 5120, 1024, 1024]);
    }
}
