//! Attends to keys and values that are already in their pages.
//!
//! Queries that share a KV head are taken in *groups*, so keys and values are read once for the group, in prefill and
//! in decode alike. Keys are cut into blocks at fixed positions. Each block gives each query a *partial* result that
//! starts from zero, and a query's partials are folded from left to right. A block that a query cannot see changes
//! nothing, so its bits do not depend on its group, nor on whether one thread or many computed its blocks.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;

use tokmill_program::{Attention, PAGE_TOKENS};
use tokmill_runtime::head::Keys;
use tokmill_runtime::sparse::position_among;
use tokmill_runtime::{PageId, RowState};

use crate::host::disjoint::Disjoint;
use crate::kernels::float_matmul::{FloatMatmul, TILE_ROWS};
use crate::kernels::paths::Kernels;
use crate::layout::kv::KvLayout;
use crate::layout::matrix::{LANES, Matrix, stride};
use crate::ops::math::{exp, reduce};
use crate::ops::workers::Workers;

/// Pages in a block. More folds less often; fewer spreads one request over more threads.
const BLOCK_PAGES: usize = 16;
const BLOCK: usize = BLOCK_PAGES * PAGE_TOKENS;

/// The most queries in a group. More reads KV less often; fewer wastes less work above the causal diagonal.
const GROUP: usize = 8 * TILE_ROWS;

/// The values of scratch for partials when blocks are spread over threads. A step that needs more is not spread.
pub const SPREAD_VALUES: usize = 4 << 20;

thread_local! {
    /// A group's scores for one block.
    static SCORES: RefCell<Vec<f32>> = RefCell::new(vec![0.0; GROUP * BLOCK]);
    /// The values of a block of latent attention.
    static VALUES: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
    /// A group's partials for one block, and its folded ones.
    static PARTIALS: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// The next tokens of a pass, which read the same pages.
pub struct Queries<'a> {
    pub pages: &'a [PageId],
    pub positions: Range<usize>,
    /// How many they see, unless they are causal.
    pub keys: usize,
    /// Their row, if the tokens of its embeddings see each other both ways.
    pub bidirectional: Option<&'a RowState>,
}

/// Queries of one KV head, from one sparse token or a run of dense ones. They are numbered by token, then by head.
struct Group<'a> {
    pages: &'a [PageId],
    kv_head: usize,
    queries: Range<usize>,
    /// The row of the step, and the position, of its first token. A sparse token's position is among its kept pages.
    first_row: usize,
    first_position: usize,
    /// Where its span ends.
    end: usize,
    keys: usize,
    bidirectional: Option<&'a RowState>,
}

/// One attention op in one step, with its KV already stored.
pub struct Attend<'a> {
    pub shape: &'a Attention,
    /// For each head. It joins the sum of weights once, after the last block.
    pub sinks: Option<&'a [f32]>,
    pub visible: Keys,
    pub layout: &'a KvLayout,
    pub pages: &'a [u8],
    /// The pages that a token of the step and a KV head keep, if they are sparse.
    pub selections: &'a HashMap<(usize, usize), Vec<PageId>>,
    pub q: Matrix<'a>,
    pub out: Disjoint<'a, f32>,
    pub kernels: Kernels,
}

impl<'a> Attend<'a> {
    pub fn run(&self, workers: &mut Workers, spans: Vec<Queries<'a>>, scratch: &mut [f32]) {
        let groups = self.groups(spans);
        let widest = groups.iter().map(|group| group.queries.len()).max().unwrap_or(1) * self.partial_len();
        let blocks: usize = groups.iter().map(|group| self.blocks(group).len()).sum();
        if groups.len() >= 4 * workers.threads.threads() || blocks == groups.len() || blocks * widest > scratch.len() {
            return workers.threads.run(groups.len(), &|index| {
                let group = &groups[index];
                PARTIALS.with_borrow_mut(|partials| {
                    partials.resize(partials.len().max(2 * widest), 0.0);
                    let (folded, next) = partials.split_at_mut(widest);
                    let blocks = self.blocks(group);
                    self.block(group, blocks.start, folded);
                    for block in blocks.skip(1) {
                        self.block(group, block, next);
                        self.fold(group, folded, next);
                    }
                    // SAFETY: this task alone has this group.
                    unsafe { self.finish(group, folded) };
                });
            });
        }
        // Too few groups to keep the threads busy, as when one long request decodes: each block is a task.
        let tasks: Vec<_> =
            groups.iter().flat_map(|group| self.blocks(group).map(move |block| (group, block))).collect();
        let scratch = &mut scratch[..blocks * widest];
        workers.threads.chunks(scratch, widest, |task, partials| self.block(tasks[task].0, tasks[task].1, partials));
        let mut partials = scratch.chunks_mut(widest);
        for group in &groups {
            let mut own = partials.by_ref().take(self.blocks(group).len());
            let folded = own.next().expect("a query sees itself");
            for next in own {
                self.fold(group, folded, next);
            }
            // SAFETY: the tasks have ended.
            unsafe { self.finish(group, folded) };
        }
    }

    fn heads_per_kv(&self) -> usize {
        self.shape.heads / self.shape.kv_heads
    }

    /// A partial is the weighted sum of values, then a vector that starts with the top score and the sum of weights.
    fn partial_len(&self) -> usize {
        stride(self.shape.value_dim) + LANES
    }

    fn groups(&self, spans: Vec<Queries<'a>>) -> Vec<Group<'a>> {
        let mut groups = Vec::new();
        let mut first_row = 0;
        let is_dense = |token: &(usize, usize)| !self.selections.contains_key(&(token.0, 0));
        for span in spans {
            let end = span.positions.end;
            let tokens: Vec<_> = (first_row..).zip(span.positions).collect();
            for run in tokens.chunk_by(|a, b| is_dense(a) && is_dense(b)) {
                let (first_row, position) = run[0];
                let queries = run.len() * self.heads_per_kv();
                for kv_head in 0..self.shape.kv_heads {
                    let (pages, first_position, bidirectional) = match self.selections.get(&(first_row, kv_head)) {
                        Some(kept) => (&kept[..], position_among(kept.len(), position), None),
                        None => (span.pages, position, span.bidirectional),
                    };
                    for start in (0..queries).step_by(GROUP) {
                        let queries = start..queries.min(start + GROUP);
                        groups.push(Group {
                            pages,
                            kv_head,
                            queries,
                            first_row,
                            first_position,
                            end,
                            keys: span.keys,
                            bidirectional,
                        });
                    }
                }
            }
            first_row += tokens.len();
        }
        groups
    }

    /// Where a query starts in `q`, or its result in `out`, given the channels of a head there.
    fn offset(&self, group: &Group, query: usize, channels: usize) -> usize {
        let token = query / self.heads_per_kv();
        let head = query % self.heads_per_kv();
        let head = group.kv_head * self.heads_per_kv() + head;
        (group.first_row + token) * stride(self.shape.heads * channels) + head * channels
    }

    /// The positions that a query sees.
    fn seen(&self, group: &Group, query: usize) -> Range<usize> {
        let position = group.first_position + query / self.heads_per_kv();
        let seen = self.visible.of(self.shape.sees(position, group.keys), group.end);
        seen.start..group.bidirectional.map_or(seen.end, |row| row.bidirectional_end(position))
    }

    /// The pages, as places in the row's table, that any of a group's queries see.
    fn seen_pages(&self, group: &Group) -> Range<usize> {
        let first = self.seen(group, group.queries.start);
        let last = self.seen(group, group.queries.end - 1);
        first.start / PAGE_TOKENS..last.end.div_ceil(PAGE_TOKENS)
    }

    fn blocks(&self, group: &Group) -> Range<usize> {
        let pages = self.seen_pages(group);
        pages.start / BLOCK_PAGES..pages.end.div_ceil(BLOCK_PAGES)
    }

    /// Computes a group's partials for one block.
    fn block(&self, group: &Group, block: usize, partials: &mut [f32]) {
        let layout = self.layout;
        let Attention { head_dim, value_dim, scale, .. } = *self.shape;
        let seen = self.seen_pages(group);
        let seen = seen.start.max(block * BLOCK_PAGES)..seen.end.min((block + 1) * BLOCK_PAGES);
        let first_key = seen.start * PAGE_TOKENS;
        let keys = seen.len() * PAGE_TOKENS;
        let parts: Vec<_> = group.pages[seen].iter().map(|&page| layout.head_at(page, group.kv_head)).collect();
        let value_scales: Vec<_> =
            parts.iter().map(|&at| KvLayout::value_scales(&self.pages[at..at + layout.head_bytes()])).collect();
        let queries: Vec<_> = group.queries.clone().map(|query| self.offset(group, query, head_dim)).collect();
        let score_rows: Vec<_> = (0..queries.len()).map(|query| query * BLOCK).collect();
        let value_panels: Vec<_> = (0..value_dim.div_ceil(LANES)).map(|panel| layout.values_at(panel)).collect();
        let partials = &mut partials[..queries.len() * self.partial_len()];
        assert!(queries.iter().all(|start| start + head_dim <= self.q.values.len()));

        SCORES.with_borrow_mut(|scores| {
            let by_keys = FloatMatmul {
                x: self.q.values.as_ptr(),
                rows: &queries,
                weights: self.pages.as_ptr(),
                element: layout.element,
                panels: &parts,
                pieces: &[layout.keys_at()],
                depth: head_dim,
                scaled: true,
                out: scores.as_mut_ptr(),
                out_stride: BLOCK,
                accumulate: false,
            };
            // SAFETY: the queries and the parts were checked above, and `scores` holds a whole group and block.
            unsafe { self.kernels.float_matmul(&by_keys) };
            self.kernels.vectorize(
                #[inline(always)]
                || {
                    let rows = scores.chunks_mut(BLOCK).zip(partials.chunks_mut(self.partial_len()));
                    for (query, (scores, partial)) in group.queries.clone().zip(rows) {
                        let Range { start, end } = self.seen(group, query);
                        let [start, end] = [start, end].map(|at| at.saturating_sub(first_key).min(keys));
                        let scales = value_scales.as_flattened();
                        let top_and_sum = weigh(&mut scores[..keys], start..end, scale, scales);
                        partial[stride(value_dim)..][..2].copy_from_slice(&top_and_sum);
                    }
                },
            );
            let by_values = FloatMatmul {
                x: scores.as_ptr(),
                rows: &score_rows,
                panels: &value_panels,
                pieces: &parts,
                depth: PAGE_TOKENS,
                scaled: false,
                out: partials.as_mut_ptr(),
                out_stride: self.partial_len(),
                ..by_keys
            };
            // SAFETY: as above, and `partials` holds a row for each query.
            unsafe { self.add_values(by_values) };
        });
    }

    /// # Safety
    /// See [`FloatMatmul`]. Its pieces are a head's parts of pages.
    unsafe fn add_values(&self, matmul: FloatMatmul) {
        let layout = self.layout;
        if !layout.is_latent {
            // SAFETY: the caller's contract.
            return unsafe { self.kernels.float_matmul(&matmul) };
        }
        VALUES.with_borrow_mut(|values| {
            values.clear();
            let mut pieces = Vec::new();
            self.kernels.vectorize(
                #[inline(always)]
                || {
                    for &at in matmul.pieces {
                        pieces.push(values.len());
                        layout.append_latent_values(&self.pages[at..], values);
                    }
                },
            );
            let panels: Vec<_> = matmul.panels.iter().map(|at| at - layout.values_at(0)).collect();
            let matmul = FloatMatmul { weights: values.as_ptr(), panels: &panels, pieces: &pieces, ..matmul };
            // SAFETY: the caller's contract, and `values` has each piece's panels.
            unsafe { self.kernels.float_matmul(&matmul) };
        });
    }

    fn fold(&self, group: &Group, folded: &mut [f32], next: &[f32]) {
        let len = self.partial_len();
        let top_at = stride(self.shape.value_dim);
        self.kernels.vectorize(
            #[inline(always)]
            || {
                for (folded, next) in folded.chunks_mut(len).zip(next.chunks(len)).take(group.queries.len()) {
                    let top = folded[top_at].max(next[top_at]);
                    let old = exp(folded[top_at] - top);
                    let new = exp(next[top_at] - top);
                    for (folded, next) in folded[..top_at].iter_mut().zip(next) {
                        *folded = *folded * old + next * new;
                    }
                    folded[top_at] = top;
                    folded[top_at + 1] = folded[top_at + 1] * old + next[top_at + 1] * new;
                }
            },
        );
    }

    /// # Safety
    /// Nothing else may be using the group's part of `out`.
    unsafe fn finish(&self, group: &Group, folded: &[f32]) {
        let dim = self.shape.value_dim;
        for (query, folded) in group.queries.clone().zip(folded.chunks(self.partial_len())) {
            // SAFETY: the caller's contract.
            let out = unsafe { self.out.part(self.offset(group, query, dim), dim) };
            let [top, sum] = [folded[stride(dim)], folded[stride(dim) + 1]];
            let head = group.kv_head * self.heads_per_kv() + query % self.heads_per_kv();
            let shrink = self.sinks.map_or(sum.recip(), |sinks| {
                let [of_keys, of_sink] = [top, sinks[head]].map(|score| exp(score - top.max(sinks[head])));
                of_keys / (sum * of_keys + of_sink)
            });
            for (out, sum) in out.iter_mut().zip(folded) {
                *out = sum * shrink;
            }
        }
    }
}

/// Turns a query's dot products with the keys into its weights for value codes, which are zero outside `seen`. Returns
/// the top score, and the sum of the weights before the value scales.
#[inline(always)]
fn weigh(scores: &mut [f32], seen: Range<usize>, scale: f32, value_scales: &[f32]) -> [f32; 2] {
    for score in scores.iter_mut() {
        *score *= scale;
    }
    scores[..seen.start].fill(f32::NEG_INFINITY);
    scores[seen.end..].fill(f32::NEG_INFINITY);
    let top = reduce(scores, f32::MIN, |score| score, |top, score| if score > top { score } else { top });
    for score in scores.iter_mut() {
        *score = exp(*score - top);
    }
    let sum = reduce(scores, 0.0, |weight| weight, |a, b| a + b);
    for (weight, value_scale) in scores[seen.clone()].iter_mut().zip(&value_scales[seen]) {
        *weight *= value_scale;
    }
    [top, sum]
}
