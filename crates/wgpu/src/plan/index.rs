//! What the host tells an encoder's kernels about a pass: which item a row belongs to, and which rows an op reads.

use std::ops::Range;

use bytemuck::cast;
use tokmill_program::{Extent, PAGE_TOKENS, Value, Window};

use crate::kernels::abi::{Joined, NONE, Place};

/// An array that follows from the extent of a pass. Ops that need equal ones share a buffer.
#[derive(Clone, Copy, PartialEq)]
pub enum Index {
    /// Each item's first row, and then the end of the last.
    Starts(Value),
    /// Each row's [`Place`]. Its page is where attention keeps it as a key: each item takes the next pages.
    Places(Value),
    /// Each item's table of those pages, which has `stride` places.
    PageTables { keys: Value, stride: usize },
    /// A [`Joined`] for each row of a join.
    Join { a: Value, b: Value },
    /// For each place of a window, the rows that it covers. Padding is `NONE`.
    Covered { x: Value, window: Window },
}

impl Index {
    pub fn words(self, extent: &Extent) -> Vec<u32> {
        let mut words = Vec::new();
        match self {
            Self::Starts(x) => words.extend(extent.starts(x).into_iter().map(|start| start as u32)),
            Self::Places(x) => {
                for (item, (rows, pages)) in (0..).zip(rows(extent, x).into_iter().zip(pages(extent, x))) {
                    for position in 0..rows.len() as u32 {
                        let page = pages.start + position / PAGE_TOKENS as u32;
                        words.extend(cast::<_, [u32; 4]>(Place { row: item, position, page, token: 0 }));
                    }
                }
            }
            Self::PageTables { keys, stride } => {
                for (item, pages) in pages(extent, keys).into_iter().enumerate() {
                    words.resize(item * stride, 0);
                    words.extend(pages);
                }
            }
            Self::Join { a, b } => {
                for (of_a, of_b) in rows(extent, a).into_iter().zip(rows(extent, b)) {
                    let first = of_a.map(|a| Joined { a, b: 0, is_b: 0 });
                    let second = of_b.map(|b| Joined { a: 0, b, is_b: 1 });
                    words.extend(first.chain(second).flat_map(cast::<_, [u32; 3]>));
                }
            }
            Self::Covered { x, window } => {
                for (item, rows) in rows(extent, x).into_iter().enumerate() {
                    let grid = extent.grid(item, x);
                    let covered = (0..window.over(grid).rows()).flat_map(|place| window.covers(grid, place));
                    words.extend(covered.map(|row| row.map_or(NONE, |row| rows.start + row as u32)));
                }
            }
        }
        words
    }
}

/// Each item's rows of a value.
fn rows(extent: &Extent, value: Value) -> Vec<Range<u32>> {
    extent.starts(value).windows(2).map(|starts| starts[0] as u32..starts[1] as u32).collect()
}

/// Each item's pages for them.
fn pages(extent: &Extent, value: Value) -> Vec<Range<u32>> {
    let mut end = 0;
    let next_pages = |rows: Range<u32>| {
        let start = end;
        end += rows.len().div_ceil(PAGE_TOKENS) as u32;
        start..end
    };
    rows(extent, value).into_iter().map(next_pages).collect()
}
