//! Address space that costs memory only where it is touched, and views of the f32 values in it.

use anyhow::{Context, Result};
use memmap2::{MmapMut, MmapOptions};

use crate::simd::LANES;

/// Page-aligned zeros. `purpose` completes "cannot reserve 10 bytes for".
pub fn reserve(bytes: usize, purpose: &str) -> Result<MmapMut> {
    let memory = MmapOptions::new().len(bytes).no_reserve_swap().map_anon();
    let memory = memory.with_context(|| format!("cannot reserve {bytes} bytes for {purpose}"))?;
    // Huge pages only save time, so a kernel without them is no error.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}

/// The distance between rows of this width: whole vectors, so that kernels need no tail.
pub fn stride(width: usize) -> usize {
    width.next_multiple_of(LANES)
}

/// One row for each token. The padding after a row holds anything.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub values: &'a [f32],
    pub width: usize,
}

impl<'a> Matrix<'a> {
    pub fn stride(&self) -> usize {
        stride(self.width)
    }

    pub fn rows(&self) -> usize {
        self.values.len() / self.stride()
    }

    pub fn row(&self, row: usize) -> &'a [f32] {
        &self.values[row * self.stride()..][..self.width]
    }
}
