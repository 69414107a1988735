//! Each token's head state. It lies in the token's page of the first cache group, so a cache hit or a move brings it along.

use half::bf16;
use tokmill_program::{Head, PAGE_TOKENS};

use crate::PageId;

pub struct HeadStates {
    width: usize,
    /// The bits of bf16 values, which is what heads are trained on. Zeroed integers take no memory until they are written.
    values: Vec<u16>,
}

impl HeadStates {
    pub fn page_bytes(head: &Head) -> usize {
        PAGE_TOKENS * head.state_width() * size_of::<bf16>()
    }

    pub(crate) fn new(head: &Head, pages: usize) -> Self {
        let width = head.state_width();
        Self { width, values: vec![0; pages * PAGE_TOKENS * width] }
    }

    fn start(&self, (page, place): (PageId, usize)) -> usize {
        (page.0 as usize * PAGE_TOKENS + place) * self.width
    }

    pub(crate) fn write(&mut self, slot: (PageId, usize), state: &[f32]) {
        let start = self.start(slot);
        for (stored, &value) in self.values[start..][..self.width].iter_mut().zip(state) {
            *stored = bf16::from_f32(value).to_bits();
        }
    }

    pub(crate) fn read(&self, slot: (PageId, usize)) -> Vec<f32> {
        self.values[self.start(slot)..][..self.width].iter().map(|&bits| bf16::from_bits(bits).to_f32()).collect()
    }

    pub(crate) fn page(&mut self, page: PageId) -> &mut [u8] {
        let start = self.start((page, 0));
        bytemuck::cast_slice_mut(&mut self.values[start..][..PAGE_TOKENS * self.width])
    }

    /// Gives its memory back.
    pub(crate) fn clear(&mut self) {
        self.values = vec![0; self.values.len()];
    }
}
