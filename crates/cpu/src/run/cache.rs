//! A program's keys and values, and all else that its pages hold.
//!
//! Each part of a page is an array of its own, indexed by page. A decoder's layers share parts as its [`Caches`] say. An
//! encoder needs a layer's keys for that one op, so all its layers of one layout share a part.

use anyhow::Result;
use memmap2::MmapMut;
use tokmill_program::{Attention, Caches, Extent, LayerCache, Op, PAGE_TOKENS, Program};
use tokmill_runtime::sparse::Sparsity;
use tokmill_runtime::{Options, PageId, PlainSlots, Precision, Routes, Routing, StatePages};

use crate::host::memory::reserve;
use crate::layout::kv::KvLayout;
use crate::layout::state::{StateLayout, StateMemory};
use crate::ops::attention::summaries;

/// A recurrent program without attention has pages for its states alone. They are as large as for one head this wide.
const STAND_IN_HEAD_DIM: usize = 512;

/// What a page consists of.
#[derive(Default)]
pub struct PageLayout {
    /// For each attention op.
    pub layers: Vec<LayerCache>,
    pub parts: Vec<PartLayout>,
    pub sparsity: Sparsity,
    pub states: StateLayout,
    routing: Option<Routing>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct PartLayout {
    pub kv: KvLayout,
    /// Of the sparse policies' fields, if a sparse layer uses this part.
    field_bytes: usize,
}

impl PageLayout {
    pub fn of_decoder(program: &Program, options: &Options) -> Self {
        let Caches { layers, mut parts, .. } = options.caches(program);
        if program.reads_target_cache() {
            parts.clear();
        }
        if parts.is_empty() && program.is_recurrent() {
            parts.push(Attention::new(1, 1, STAND_IN_HEAD_DIM));
        }
        let dense = |shape| PartLayout { kv: KvLayout::new(shape, options.kv), field_bytes: 0 };
        let mut parts: Vec<PartLayout> = parts.iter().map(dense).collect();
        for layer in options.sparsity.layers(program) {
            let part = &mut parts[layers[layer].part];
            part.field_bytes = summaries::page_bytes(&options.sparsity, part.kv.kv_heads);
        }
        let states = StateLayout::new(program, options.most_drafts);
        Self { layers, parts, sparsity: options.sparsity.clone(), states, routing: options.routing(program) }
    }

    /// With the pages that its largest batch needs.
    pub fn of_encoder(program: &Program, largest: &Extent) -> (Self, usize) {
        let mut layout = Self::default();
        let mut pages = 0;
        for op in program.ops() {
            let Op::Attention { shape, .. } = op else { continue };
            let wanted = PartLayout { kv: KvLayout::new(shape, Precision::Auto), field_bytes: 0 };
            let part = layout.parts.iter().position(|part| *part == wanted).unwrap_or(layout.parts.len());
            if part == layout.parts.len() {
                layout.parts.push(wanted);
            }
            layout.layers.push(LayerCache { group: 0, part });
            pages = pages.max(largest.rows(op.inputs()[1]) / PAGE_TOKENS + largest.items());
        }
        (layout, pages)
    }

    pub fn state_pages(&self) -> StatePages {
        self.states.pages(self.parts.iter().map(|part| part.kv.page_bytes()).sum())
    }

    pub fn bytes(&self) -> usize {
        let experts = self.routing.map_or(0, |routing| PAGE_TOKENS * routing.width() * size_of::<u16>());
        experts + self.parts.iter().map(|part| part.kv.page_bytes() + part.field_bytes).sum::<usize>()
    }
}

pub struct Cache {
    pub layout: PageLayout,
    pub parts: Vec<Part>,
    /// The record of routed experts.
    pub routes: Option<Routes>,
    pages: usize,
}

/// One part of every page.
pub struct Part {
    pub kv: MmapMut,
    pub fields: MmapMut,
}

impl Cache {
    pub fn new(layout: PageLayout, pages: usize) -> Result<Self> {
        let routes = layout.routing.map(|routing| Routes::new(routing, pages));
        let mut cache = Self { layout, parts: Vec::new(), routes, pages };
        cache.clear()?;
        Ok(cache)
    }

    /// Swaps the pages for memory that has not been touched.
    pub fn clear(&mut self) -> Result<()> {
        let untouched = |part: &PartLayout| {
            Ok(Part {
                kv: reserve(self.pages.saturating_mul(part.kv.page_bytes()), "the KV pool")?,
                fields: reserve(self.pages.saturating_mul(part.field_bytes), "page summaries")?,
            })
        };
        self.parts = self.layout.parts.iter().map(untouched).collect::<Result<_>>()?;
        Ok(())
    }

    pub fn state_memory(&mut self) -> StateMemory<'_> {
        StateMemory::new(self.parts.iter_mut().map(|part| &mut part.kv[..]), self.pages)
    }

    /// Visits all that a page holds, always in the same order.
    pub fn visit_page(&mut self, page: PageId, mut visit: impl FnMut(&mut [u8])) {
        for part in &mut self.parts {
            visit(PlainSlots::part(&mut part.kv, page, self.pages));
            visit(PlainSlots::part(&mut part.fields, page, self.pages));
        }
        if let Some(routes) = &mut self.routes {
            visit(PlainSlots::part(routes.bytes(), page, self.pages));
        }
    }
}
