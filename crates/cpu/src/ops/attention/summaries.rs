//! The fields of sparse policies, `[page][kv head][policy]` in bf16, and the choice of pages from them.

use std::borrow::Cow;

use half::bf16;
use tokmill_program::{Attention, PAGE_TOKENS};
use tokmill_runtime::sparse::{Sparsity, Store, Task};
use tokmill_runtime::{PageId, Rows, Span};

use crate::host::disjoint::Disjoint;
use crate::layout::kv::KvLayout;
use crate::layout::matrix::Matrix;
use crate::ops::workers::Workers;

/// Where each policy's fields start among those of a head, and then where they end.
fn starts(sparsity: &Sparsity) -> Vec<usize> {
    let policies = &sparsity.policies;
    (0..=policies.len()).map(|count| policies[..count].iter().map(|policy| policy.field_values()).sum()).collect()
}

/// What a sparse layer adds to a page.
pub fn page_bytes(sparsity: &Sparsity, kv_heads: usize) -> usize {
    starts(sparsity)[sparsity.policies.len()] * kv_heads * size_of::<bf16>()
}

/// One sparse layer, with the step's KV already stored.
pub struct Summaries<'a> {
    sparsity: &'a Sparsity,
    layout: &'a KvLayout,
    pages: &'a [u8],
    fields: &'a mut [bf16],
    starts: Vec<usize>,
}

impl<'a> Summaries<'a> {
    pub fn new(sparsity: &'a Sparsity, layout: &'a KvLayout, pages: &'a [u8], fields: &'a mut [u8]) -> Self {
        Self { sparsity, layout, pages, fields: bytemuck::cast_slice_mut(fields), starts: starts(sparsity) }
    }

    /// Summarises the pages that the step has filled in the layer's cache group.
    pub fn fill(&mut self, workers: &mut Workers, group: usize, rows: &Rows, spans: &[Span]) {
        let filled = |span: &Span| &rows[span.row].tables[group][span.start / PAGE_TOKENS..span.end() / PAGE_TOKENS];
        let filled: Vec<PageId> = spans.iter().flat_map(filled).copied().collect();
        let Self { sparsity, layout, pages, ref starts, .. } = *self;
        let kernels = workers.kernels;
        let heads = layout.kv_heads;
        let all = Disjoint::new(self.fields);
        let len = starts[sparsity.policies.len()];
        workers.threads.run(filled.len() * heads, &|task| {
            let page = filled[task / heads];
            let head = task % heads;
            // SAFETY: one span alone fills a page, and this task alone has this head of it.
            let fields = unsafe { all.part((page.0 as usize * heads + head) * len, len) };
            kernels.vectorize(
                #[inline(always)]
                || {
                    let keys = layout.keys(pages, page, head);
                    let values = layout.values(pages, page, head);
                    for (policy, &start) in sparsity.policies.iter().zip(starts) {
                        policy.summarize(&keys, &values, &mut fields[start..]);
                    }
                },
            );
        });
    }

    pub fn select(&self, workers: &mut Workers, shape: &Attention, rows: &Rows, q: Matrix, tasks: &mut [Task]) {
        let kernels = workers.kernels;
        workers.threads.chunks(tasks, 1, |_, task| {
            kernels.vectorize(
                #[inline(always)]
                || task[0].run(self.sparsity, shape, rows, self, |token| q.row(token)),
            );
        });
    }
}

impl Store for Summaries<'_> {
    fn keys(&self, page: PageId, kv_head: usize) -> Vec<f32> {
        self.layout.keys(self.pages, page, kv_head)
    }

    fn fields(&self, page: PageId, kv_head: usize, policy: usize) -> Cow<'_, [bf16]> {
        let head = (page.0 as usize * self.layout.kv_heads + kv_head) * self.starts[self.starts.len() - 1];
        self.fields[head + self.starts[policy]..head + self.starts[policy + 1]].into()
    }
}
