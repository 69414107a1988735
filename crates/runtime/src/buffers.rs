//! Gives buffers their places in one range of memory. Those that are never in use at the same time share theirs.

use std::cmp::Reverse;
use std::ops::{Range, RangeInclusive};

/// What a buffer needs.
#[derive(Clone, Debug)]
pub struct Need {
    pub bytes: usize,
    /// The first step that uses it, and the last.
    pub life: RangeInclusive<usize>,
}

impl Need {
    fn meets(&self, other: &Self) -> bool {
        self.life.start() <= other.life.end() && other.life.start() <= self.life.end()
    }
}

#[derive(Clone, Debug)]
pub struct Placement {
    /// Of each buffer.
    pub offsets: Vec<usize>,
    /// Of the whole range.
    pub bytes: usize,
}

/// Gives each buffer, the largest first, the lowest multiple of `alignment` that is free for its whole life.
pub fn place(needs: &[Need], alignment: usize) -> Placement {
    let mut order: Vec<usize> = (0..needs.len()).collect();
    order.sort_by_key(|&index| Reverse(needs[index].bytes));
    let mut ranges: Vec<Range<usize>> = vec![0..0; needs.len()];
    for (done, &index) in order.iter().enumerate() {
        let rivals = order[..done].iter().filter(|&&other| needs[other].meets(&needs[index]));
        let mut taken: Vec<&Range<usize>> = rivals.map(|&other| &ranges[other]).collect();
        taken.sort_by_key(|range| range.start);
        let bytes = needs[index].bytes.next_multiple_of(alignment);
        let mut offset = 0;
        for range in taken {
            if offset + bytes > range.start {
                offset = offset.max(range.end);
            }
        }
        ranges[index] = offset..offset + bytes;
    }
    let bytes = ranges.iter().map(|range| range.end).max().unwrap_or(0);
    Placement { offsets: ranges.iter().map(|range| range.start).collect(), bytes }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_share_memory_only_when_their_lives_do_not_meet() {
        let needs = [(1000, 0..=3), (4096, 0..=1), (2048, 1..=2), (3000, 2..=3), (1, 4..=4)];
        let placement = place(&needs.map(|(bytes, life)| Need { bytes, life }), 1024);
        assert_eq!(placement.offsets, [6144, 0, 4096, 0, 0]);
        assert_eq!(placement.bytes, 7168);
    }
}
