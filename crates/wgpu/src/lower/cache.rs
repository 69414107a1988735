//! Decides where attention keeps its keys and values: a decoder's in the pool, and an encoder's in pages of scratch.

use std::ops::Range;

use tokmill_program::{Attention, Caches, LayerCache, Op, PAGE_TOKENS};
use tokmill_runtime::Options;

use super::builder::{Builder, Kind};
use super::graph::Layer;
use crate::plan::{Buffer, Capacity, Index, table_stride};

/// The pages of one attention op.
pub struct Cache {
    /// Each buffer has some KV heads of every page.
    pub pieces: Vec<(Buffer, Range<usize>)>,
    /// The keys' places are in this buffer, from `first_place` on.
    pub places: Buffer,
    pub first_place: usize,
    /// The page table of request or item `i` is in this buffer, from `i * table_stride + table_start` on.
    pub tables: Buffer,
    pub table_stride: usize,
    pub table_start: usize,
}

/// What a KV head takes of a page.
fn head_bytes(shape: &Attention) -> usize {
    PAGE_TOKENS * (shape.head_dim + shape.value_dim) * size_of::<u16>()
}

impl Builder<'_> {
    /// Pages are cut between their KV heads, so that a page has the same id in every piece.
    fn cut_heads(&self, shape: &Attention, pages: usize) -> Vec<Range<usize>> {
        let most_heads = (self.limits.piece_bytes / (head_bytes(shape) * pages)).clamp(1, shape.kv_heads);
        (0..shape.kv_heads).step_by(most_heads).map(|first| first..shape.kv_heads.min(first + most_heads)).collect()
    }

    fn pool_pieces(&self, caches: &Caches, part: usize) -> Vec<(Buffer, Range<usize>)> {
        let piece = |kv_heads: Range<usize>| (Buffer::Pool { part, first_head: kv_heads.start }, kv_heads);
        self.cut_heads(&caches.parts[part], self.plan.pages).into_iter().map(piece).collect()
    }

    pub fn reserve_pool(&mut self, caches: &Caches, pages: usize) {
        self.plan.pages = pages;
        self.plan.cache_groups = caches.groups.len();
        self.plan.most_pages = u32::MAX as usize;
        for (part, shape) in caches.parts.iter().enumerate() {
            let head_bytes = head_bytes(shape);
            self.plan.most_pages = self.plan.most_pages.min(self.limits.binding_bytes / head_bytes);
            for (buffer, kv_heads) in self.pool_pieces(caches, part) {
                self.plan.page_bytes += kv_heads.len() * head_bytes;
                self.plan.reserve::<u8>(buffer, pages * kv_heads.len() * head_bytes);
            }
        }
    }

    pub fn cache(&mut self, layer: &Layer) -> Cache {
        match self.kind {
            Kind::Decoder(options, caches) => self.pool_cache(layer, options, caches),
            Kind::Encoder(capacity) => self.scratch_cache(layer, capacity),
        }
    }

    /// A row's pages hold its source, and then its text. Causal attention is over the text.
    fn pool_cache(&mut self, layer: &Layer, options: &Options, caches: &Caches) -> Cache {
        let earlier_ops = &self.program.ops()[..layer.value.0];
        let index = earlier_ops.iter().filter(|op| matches!(op, Op::Attention { .. })).count();
        let LayerCache { group, part } = caches.layers[index];
        let first_page = if layer.shape.causal { self.program.text_start() / PAGE_TOKENS } else { 0 };
        Cache {
            pieces: self.pool_pieces(caches, part),
            places: self.places(self.rows_of(layer.k)),
            first_place: group * options.batching.step_tokens,
            tables: Buffer::Tables,
            table_stride: caches.groups.len() * table_stride(options),
            table_start: group * table_stride(options) + first_page,
        }
    }

    fn scratch_cache(&mut self, layer: &Layer, capacity: &Capacity) -> Cache {
        let keys = self.origin(layer.k);
        let stride = capacity.rows(keys).div_ceil(PAGE_TOKENS);
        // Each item's last page may be nearly empty.
        let pages = stride + capacity.items;
        let mut pieces = Vec::new();
        for kv_heads in self.cut_heads(&layer.shape, pages) {
            pieces.push((self.scratch::<u8>(pages * kv_heads.len() * head_bytes(&layer.shape)), kv_heads));
        }
        Cache {
            pieces,
            places: self.places(self.rows_of(keys)),
            first_place: 0,
            tables: self.index::<u32>(Index::PageTables { keys, stride }, capacity.items * stride),
            table_stride: stride,
            table_start: 0,
        }
    }
}
