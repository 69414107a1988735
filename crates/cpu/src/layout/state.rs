//! A row's recurrent state, as one run of f32 values that is cut over its working pages.
//!
//! First comes the *snapshot*, which has each recurrent op's state. Then each op has a *ring* of the inputs since that
//! snapshot, indexed by position. A page's share of the run fills the memory where it would otherwise hold keys and values.

use tokmill_program::{Op, PAGE_TOKENS, Program};
use tokmill_runtime::{PageId, StatePages};

use crate::host::disjoint::Disjoint;

/// A head's matrix is kept in tiles of this many value channels, as `[tile][key channel][column]`. More keeps more
/// adders busy; fewer keeps a tile in the first-level cache.
pub const COLUMNS: usize = 32;

/// Where one op's values lie in the run.
#[derive(Clone, Copy)]
pub struct OpState {
    pub snapshot_at: usize,
    ring_at: usize,
    ring_tokens: usize,
    /// Of one token's inputs, laid end to end.
    input_width: usize,
}

impl OpState {
    /// Where the ring has a position's inputs.
    pub fn kept_at(&self, position: usize) -> usize {
        self.ring_at + position % self.ring_tokens * self.input_width
    }

    pub fn ring_tokens(&self) -> usize {
        self.ring_tokens
    }
}

#[derive(Default)]
pub struct StateLayout {
    /// For each recurrent op.
    pub ops: Vec<OpState>,
    snapshot_len: usize,
    len: usize,
}

impl StateLayout {
    pub fn new(program: &Program, most_drafts: usize) -> Self {
        let recurrent = || program.ops().iter().filter(|op| op.state_len().is_some());
        let snapshot_len = recurrent().map(stored_len).sum();
        let mut layout = Self { ops: Vec::new(), snapshot_len, len: snapshot_len };
        let mut snapshot_at = 0;
        for op in recurrent() {
            let ring_tokens = PAGE_TOKENS + most_drafts;
            let input_width = op.inputs().iter().map(|&input| program.width(input)).sum();
            layout.ops.push(OpState { snapshot_at, ring_at: layout.len, ring_tokens, input_width });
            snapshot_at += stored_len(op);
            layout.len += ring_tokens * input_width;
        }
        layout
    }

    /// In a pool whose pages have this many bytes for keys and values.
    pub fn pages(&self, page_bytes: usize) -> StatePages {
        let pages = |len: usize| (len * size_of::<f32>()).div_ceil(page_bytes.max(1));
        StatePages { snapshot: pages(self.snapshot_len), working: pages(self.len) }
    }
}

fn stored_len(op: &Op) -> usize {
    match op {
        Op::GatedDelta { rule, .. } | Op::Mamba { rule, .. } => {
            rule.shape.value_heads * rule.shape.key_dim * rule.shape.value_dim.next_multiple_of(COLUMNS)
        }
        _ => op.state_len().unwrap_or(0),
    }
}

/// The pool's memory, for tasks that read and write runs in it.
pub struct StateMemory<'a> {
    /// Each part of the pages, with its values in one page.
    parts: Vec<(Disjoint<'a, f32>, usize)>,
    page_len: usize,
}

impl<'a> StateMemory<'a> {
    /// `parts` are arrays of `pages` equal pieces.
    pub fn new(parts: impl Iterator<Item = &'a mut [u8]>, pages: usize) -> Self {
        let of_part = |bytes: &'a mut [u8]| {
            let values: &mut [f32] = bytemuck::cast_slice_mut(bytes);
            let len = values.len() / pages;
            (Disjoint::new(values), len)
        };
        let parts: Vec<_> = parts.map(of_part).collect();
        Self { page_len: parts.iter().map(|(_, len)| len).sum(), parts }
    }

    /// The array that has the value at `at` of a run, its index there, and how many values follow on in that array.
    fn locate(&self, pages: &[PageId], at: usize) -> (&Disjoint<'a, f32>, usize, usize) {
        let page = pages[at / self.page_len].0 as usize;
        let mut within = at % self.page_len;
        for (part, len) in &self.parts {
            if within < *len {
                return (part, page * len + within, len - within);
            }
            within -= len;
        }
        unreachable!("the parts make up a page")
    }

    /// # Safety
    /// Nothing may be writing these values of the run.
    pub unsafe fn read(&self, pages: &[PageId], mut at: usize, mut to: &mut [f32]) {
        while !to.is_empty() {
            let (part, index, following) = self.locate(pages, at);
            let piece = to.split_off_mut(..following.min(to.len())).expect("it is no longer than the rest");
            // SAFETY: the caller's contract.
            piece.copy_from_slice(unsafe { part.read(index, piece.len()) });
            at += piece.len();
        }
    }

    /// # Safety
    /// Nothing else may be using these values of the run.
    pub unsafe fn write(&self, pages: &[PageId], mut at: usize, mut from: &[f32]) {
        while !from.is_empty() {
            let (part, index, following) = self.locate(pages, at);
            let piece = from.split_off(..following.min(from.len())).expect("it is no longer than the rest");
            // SAFETY: the caller's contract.
            unsafe { part.part(index, piece.len()) }.copy_from_slice(piece);
            at += piece.len();
        }
    }
}
