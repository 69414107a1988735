//! The launches of a decoder's attention over pages, and those that divide its work.

use std::mem::offset_of;

use tokmill_program::Attention;

use super::clusters::Clusters;
use super::decoder::{Decoder, Size, StepBatch};
use super::pass::{Pass, window};
use super::scratch::Worklist;
use super::sparse::Summarize;
use crate::abi::*;
use crate::lower::steps::{Attend, Rotate, Step};
use crate::lower::{AttentionKernel, Operands, Phase, SlabFormat};

impl Decoder {
    /// The most tokens in a tile of any layer that sees all keys, if there is one. Those can share a prefix's pages.
    pub fn sharing_tile_tokens(&self) -> Option<u32> {
        let shapes = self.scratch.worklists.iter().map(|worklist| worklist.shape);
        let sharing = shapes.filter(|shape| shape.window.is_none() && self.source_len == 0);
        sharing.map(|shape| self.plan.head_layout(&shape).tile_tokens()).min()
    }

    /// See [`Size::clustered_items`]. Each span is its tokens, and the most keys that they see.
    pub fn clustered_items(&self, spans: &[[u32; 2]]) -> usize {
        let layouts = self.scratch.worklists.iter().map(|worklist| self.plan.head_layout(&worklist.shape));
        if self.attends_beside_bf16() { Clusters::items(layouts, spans, self.plan.target) } else { 0 }
    }

    /// Whether the matmul after the first attention has weights in bf16. Clusters have gained only beside those.
    fn attends_beside_bf16(&self) -> bool {
        let mut later = self.plan.steps_of(Phase::Tokens).skip_while(|step| !matches!(step, Step::Attend(_)));
        let operands = later.find_map(|step| if let Step::Matmul(it) = step { Some(it.matrix.operands) } else { None });
        matches!(operands, None | Some(Operands::Bf16 | Operands::Packed(SlabFormat::Lossless)))
    }

    pub(super) fn clusters(&self, shape: &Attention, size: Size) -> Option<Clusters> {
        Clusters::new(self.plan.head_layout(shape), size.clustered_items, size.tokens)
    }

    /// The positions at the start of a row that an attention leaves out.
    fn skipped(&self, shape: &Attention) -> u32 {
        if shape.causal { self.text_start as u32 } else { 0 }
    }

    /// It pays only while attention leaves most multiprocessors idle, and reads a row's pages in order.
    pub(super) fn kv_prefetch(&self, step: &Rotate, size: Size) -> KvPrefetch {
        let (target, tables) = (self.plan.target, self.scratch.step.rows);
        let is_few = 2 * size.tokens * step.shape.kv_heads <= target.multiprocessors as usize;
        let is_wide = self.plan.head_layout(&step.shape).kernel == AttentionKernel::Wide;
        if !(is_wide && is_few && !size.selects && self.source_len == 0) {
            return KvPrefetch::default();
        }
        KvPrefetch {
            blocks: PREFETCH_BLOCKS,
            window: window(&step.shape),
            page_tables: tables.group(step.cache.group),
            table_stride: tables.table_stride,
            page_bytes: self.plan.head_layout(&step.shape).page_bytes() as u32,
            data: self.kv[step.cache.part].data,
        }
    }

    /// Whether a pass merges the spans of layers of this shape. A tile within a short window is never cut.
    fn merges(&self, shape: &Attention, size: Size) -> bool {
        let reach = self.plan.head_layout(shape).tile_tokens() + BLOCK_KEYS;
        let never_cut = if self.clusters(shape, size).is_some() { SPAN_KEYS } else { NEVER_CUT_KEYS };
        size.merges && window(shape) + reach > never_cut
    }
}

impl<'a> Pass<'a, StepBatch<'a>> {
    /// Works out the items of attention and of recurrent layers from the spans.
    pub(super) fn divide_work(&mut self) {
        let StepBatch { decoder, size, .. } = self.batch;
        let Decoder { plan, scratch, sparse, .. } = decoder;
        if let Some(sparse) = sparse.as_ref().filter(|_| size.selects) {
            self.push(sparse.budget(scratch, self.stamp()));
        }
        if let Some(states) = &decoder.states {
            self.push(states.resume(size.tokens, self.stamp()));
        }
        for worklist in scratch.worklists.iter().filter(|worklist| size.selects || !worklist.sparse) {
            let shape = &worklist.shape;
            let clusters = decoder.clusters(shape, size);
            let layout = clusters.map_or(plan.head_layout(shape), |clusters| clusters.layout);
            let args = CutArgs {
                stamp: self.stamp(),
                step: scratch.step,
                lists: worklist.lists,
                sparse: worklist.sparse.into(),
                window: window(shape),
                skipped: decoder.skipped(shape),
                source: if shape.causal { 0 } else { decoder.source_len as u32 },
                given: if shape.bidirectional_embeddings { scratch.given.tokens } else { Ptr::default() },
                keys: plan.keys as u32,
                tile_tokens: layout.tile_tokens(),
                group: layout.group as u32,
                tile_queries: layout.tile_queries() as u32,
                kv_heads: shape.kv_heads as u32,
                multiprocessors: plan.target.multiprocessors.div_ceil(layout.item_blocks() as u32),
                may_cut: decoder.merges(shape, size).into(),
                slots: scratch.slots as u32,
                is_clustered: clusters.is_some().into(),
            };
            self.push(Launch::new(Variant::of("items.cu"), "cut", 1, 1024, args));
        }
    }

    pub(super) fn attend(&mut self, step: &Attend) {
        let StepBatch { decoder, size, .. } = self.batch;
        let Decoder { plan, scratch, .. } = decoder;
        let shape = &step.shape;
        let sparse = decoder.sparse.as_ref().and_then(|sparse| Some((sparse, sparse.index_of(step.layer)?)));
        if let Some((sparse, index)) = sparse.filter(|_| size.summarize == Summarize::InEachLayer) {
            self.push(sparse.summarize(Some(index), size.tokens, scratch, self.stamp()));
        }
        let selecting = sparse.filter(|_| size.selects);
        if let Some((sparse, index)) = selecting {
            self.launches.extend(sparse.select(index, size.tokens, plan, scratch, self.stamp()));
        }

        let is_its_own = |worklist: &&Worklist| worklist.shape == *shape && worklist.sparse == selecting.is_some();
        let lists = scratch.worklists.iter().find(is_its_own).expect("every shape has a worklist").lists;
        let tables = scratch.step.rows;
        for list in 0..=usize::from(size.resumes && shape.window.is_none()) {
            let args = AttentionArgs {
                item_count: lists.counts.word(offset_of!(ItemCounts, items)).at(list),
                items: lists.items[list],
                members: lists.members,
                page_tables: tables.group(step.cache.group).at((decoder.skipped(shape) / PAGE_TOKENS) as usize),
                table_stride: tables.table_stride,
                kv: decoder.kv[step.cache.part],
                heads: self.heads(step, scratch.partials),
                ..AttentionArgs::default()
            };
            self.attention(step, args, decoder.clusters(shape, size));
        }
        if decoder.merges(shape, size) {
            let layout = plan.head_layout(shape);
            let args = MergeArgs { stamp: self.stamp(), lists, heads: self.heads(step, scratch.partials) };
            let threads = size.tokens * shape.heads * layout.value_dim / 4;
            let blocks = threads.div_ceil(256).min(2 * plan.target.multiprocessors as usize);
            self.push(Launch::new(Variant::with("merge.cu", layout.constants()), "merge", blocks, 256, args));
        }
    }
}
