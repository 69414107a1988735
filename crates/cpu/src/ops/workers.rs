//! The threads and the kernel path that ops run on.

use std::sync::Arc;

use tokmill_runtime::Peers;

use crate::host::threads::ThreadPool;
use crate::kernels::paths::Kernels;
use crate::layout::matrix::stride;
use crate::layout::rounded::RoundedRows;

/// Values in a task of a row-by-row op. More spends less on handing out tasks; fewer spreads small steps wider.
pub const TASK_VALUES: usize = 8192;

pub struct Workers {
    pub threads: ThreadPool,
    pub kernels: Kernels,
    pub rounded: RoundedRows,
    /// The other ranks, if the program is a shard.
    pub peers: Option<Arc<dyn Peers>>,
}

impl Workers {
    /// Calls `fill` with the index and the values of each row. See [`Kernels::vectorize`] for how to write it.
    pub fn fill_rows(&mut self, out: &mut [f32], width: usize, fill: impl Fn(usize, &mut [f32]) + Sync) {
        let kernels = self.kernels;
        let stride = stride(width);
        let task_rows = TASK_VALUES.div_ceil(stride);
        self.threads.chunks(out, task_rows * stride, |task, rows| {
            kernels.vectorize(
                #[inline(always)]
                || {
                    for (index, row) in rows.chunks_mut(stride).enumerate() {
                        fill(task * task_rows + index, &mut row[..width]);
                    }
                },
            );
        });
    }
}
