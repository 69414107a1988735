//! The fields of sparse policies, `[page][kv head][policy]` in bf16, and the choice of pages from them.

use std::borrow::Cow;

use half::bf16;
use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::sparse::{Sparsity, Store, Task};
use tokmill_runtime::{PageId, Rows, Span};

use crate::kv::Layer;
use crate::memory::Matrix;
use crate::pool::Disjoint;
use crate::workers::Workers;

/// Where each policy's fields start among those of a head, and then where they end.
fn starts(sparsity: &Sparsity) -> Vec<usize> {
    let policies = &sparsity.policies;
    (0..=policies.len()).map(|count| policies[..count].iter().map(|policy| policy.field_values()).sum()).collect()
}

/// What the layer at `index` adds to a page.
pub fn page_bytes(sparsity: &Sparsity, index: usize, layer: &Layer) -> usize {
    let values = starts(sparsity)[sparsity.policies.len()] * layer.shape.kv_heads;
    if sparsity.applies_to(index, &layer.shape) { values * size_of::<bf16>() } else { 0 }
}

/// One sparse layer, with the step's KV already stored.
pub struct Summaries<'a> {
    sparsity: &'a Sparsity,
    layer: &'a Layer,
    pages: &'a [u8],
    fields: &'a mut [bf16],
    starts: Vec<usize>,
}

impl<'a> Summaries<'a> {
    pub fn new(sparsity: &'a Sparsity, layer: &'a Layer, pages: &'a [u8], fields: &'a mut [u8]) -> Self {
        Self { sparsity, layer, pages, fields: bytemuck::cast_slice_mut(fields), starts: starts(sparsity) }
    }

    /// Summarises the pages that the step has filled.
    pub fn fill(&mut self, workers: &mut Workers, rows: &Rows, spans: &[Span]) {
        let filled = |span: &Span| &rows[span.row].tables[0][span.start / PAGE_TOKENS..span.end() / PAGE_TOKENS];
        let filled: Vec<PageId> = spans.iter().flat_map(filled).copied().collect();
        let Self { sparsity, layer, pages, ref starts, .. } = *self;
        let (kernels, heads, all) = (workers.kernels, layer.shape.kv_heads, Disjoint::new(self.fields));
        let len = starts[sparsity.policies.len()];
        workers.pool.run(filled.len() * heads, &|task| {
            let (page, head) = (filled[task / heads], task % heads);
            // SAFETY: one span alone fills a page, and this task alone has this head of it.
            let fields = unsafe { all.part((page.0 as usize * heads + head) * len, len) };
            kernels.vectorize(
                #[inline(always)]
                || {
                    let (keys, values) = (layer.keys(pages, page, head), layer.values(pages, page, head));
                    for (policy, &start) in sparsity.policies.iter().zip(starts) {
                        policy.summarize(&keys, &values, &mut fields[start..]);
                    }
                },
            );
        });
    }

    pub fn select(&self, workers: &mut Workers, rows: &Rows, q: Matrix, tasks: &mut [Task]) {
        let kernels = workers.kernels;
        workers.pool.chunks(tasks, 1, |_, task| {
            kernels.vectorize(
                #[inline(always)]
                || task[0].run(self.sparsity, &self.layer.shape, rows, self, |token| q.row(token)),
            );
        });
    }
}

impl Store for Summaries<'_> {
    fn keys(&self, page: PageId, kv_head: usize) -> Vec<f32> {
        self.layer.keys(self.pages, page, kv_head)
    }

    fn fields(&self, page: PageId, kv_head: usize, policy: usize) -> Cow<'_, [bf16]> {
        let head = (page.0 as usize * self.layer.shape.kv_heads + kv_head) * self.starts[self.starts.len() - 1];
        self.fields[head + self.starts[policy]..head + self.starts[policy + 1]].into()
    }
}
