//! Writes a pass's keys and values into their pages.

use tokmill_runtime::PageId;

use crate::host::disjoint::Disjoint;
use crate::layout::kv::KvLayout;
use crate::layout::matrix::Matrix;
use crate::ops::workers::Workers;

/// `slots` has each row's page, and its place there. A task has one head, so no two tasks share a byte.
pub fn store(
    workers: &mut Workers,
    layout: &KvLayout,
    pages: &mut [u8],
    slots: &[(PageId, usize)],
    k: Matrix,
    v: Matrix,
) {
    let kernels = workers.kernels;
    let pages = Disjoint::new(pages);
    workers.threads.run(layout.kv_heads, &|head| {
        kernels.vectorize(
            #[inline(always)]
            || {
                for (row, &(page, place)) in slots.iter().enumerate() {
                    // SAFETY: this task alone has this head.
                    let part = unsafe { pages.part(layout.head_at(page, head), layout.head_bytes()) };
                    let key = &k.row(row)[head * layout.key_dim..][..layout.key_dim];
                    let value = &v.row(row)[head * layout.value_dim..][..layout.value_dim];
                    layout.store(part, place, key, value);
                }
            },
        );
    });
}
