//! How a decoder's layers share the KV pool.
//!
//! All pages of the pool have one size, so that any page can serve any layer. Layers of one kind are therefore dealt
//! into *groups* of equal size, and a row has a page table for each group. Gemma 3 12B has 8 full layers and 40 that
//! slide: that makes one full group and five window groups, and a page holds 16 tokens of 8 layers.

use crate::op::Attention;

/// Tokens in one KV page.
pub const PAGE_TOKENS: usize = 16;

/// More groups leave less of a page unused, but each adds a page to allocate and hash for every 16 tokens.
const MOST_GROUPS: usize = 12;

/// What a group must keep of a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheKind {
    /// Every page.
    Full,
    /// The pages of the newest tokens. A query sees this many, itself included.
    Window(usize),
}

impl CacheKind {
    /// The first place in a page table that the query at a position reads, or any later one.
    pub fn first_page(self, position: usize) -> usize {
        match self {
            Self::Full => 0,
            Self::Window(window) => (position + 1).saturating_sub(window) / PAGE_TOKENS,
        }
    }
}

/// Where a layer keeps its keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerCache {
    /// The page table that it uses.
    pub group: usize,
    /// Its part of each page of that table: an index into [`Caches::parts`].
    pub part: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Caches {
    /// At least one. Full groups come first.
    pub groups: Vec<CacheKind>,
    /// For each attention op. Those that share their keys and values have one place.
    pub layers: Vec<LayerCache>,
    /// What a page consists of. Each part has the heads and widths of the layers that use it, one from each group at most.
    pub parts: Vec<Attention>,
}

impl Caches {
    /// All layers in one full group.
    pub fn single(layers: &[Attention]) -> Self {
        Self::dealt(layers, &vec![CacheKind::Full; layers.len()], layers.len().max(1))
    }

    /// Layers whose window is shorter than `context` go in window groups.
    pub fn grouped(layers: &[Attention], context: usize) -> Self {
        let kind = |layer: &Attention| match layer.window {
            Some(window) if window < context => CacheKind::Window(window),
            _ => CacheKind::Full,
        };
        let kinds: Vec<CacheKind> = layers.iter().map(kind).collect();
        // A group takes whole pages however few layers it has, and a full group keeps them the longest. Its bookkeeping
        // counts as one more layer, so that fewer groups win where they waste little.
        let weight = |kind: &CacheKind| if *kind == CacheKind::Full { 3 } else { 1 };
        let cost = |caches: &Self| caches.groups.iter().map(weight).sum::<usize>() * (caches.parts.len() + 1);
        let candidates = (1..=layers.len()).rev().map(|size| Self::dealt(layers, &kinds, size));
        let best = candidates.filter(|caches| caches.groups.len() <= MOST_GROUPS).min_by_key(cost);
        best.unwrap_or_else(|| Self::single(layers))
    }

    /// Fills groups of up to `size` layers, one kind after another.
    fn dealt(layers: &[Attention], kinds: &[CacheKind], size: usize) -> Self {
        let mut order: Vec<usize> = (0..layers.len()).collect();
        order.sort_by_key(|&layer| match kinds[layer] {
            CacheKind::Full => 0,
            CacheKind::Window(window) => window,
        });
        let unplaced = LayerCache { group: 0, part: 0 };
        let mut caches = Self { groups: Vec::new(), layers: vec![unplaced; layers.len()], parts: Vec::new() };
        for members in order.chunk_by(|&a, &b| kinds[a] == kinds[b]).flat_map(|same| same.chunks(size)) {
            let group = caches.groups.len();
            caches.groups.push(kinds[members[0]]);
            let mut taken = Vec::new();
            for &layer in members {
                let part = caches.part_for(&layers[layer], &taken);
                taken.push(part);
                caches.layers[layer] = LayerCache { group, part };
            }
        }
        if layers.is_empty() {
            caches.groups.push(CacheKind::Full);
        }
        caches
    }

    /// Layers share a part only if they lay it out alike, so that one never takes another's stale keys for values.
    fn part_for(&mut self, layer: &Attention, taken: &[usize]) -> usize {
        let layout = |shape: &Attention| (shape.kv_heads, shape.head_dim, shape.value_dim, shape.is_latent);
        let fits = |part: &usize| !taken.contains(part) && layout(&self.parts[*part]) == layout(layer);
        (0..self.parts.len()).find(fits).unwrap_or_else(|| {
            self.parts.push(*layer);
            self.parts.len() - 1
        })
    }
}

#[cfg(test)]
mod tests {
    use super::CacheKind::{Full, Window};
    use super::*;

    /// Every `period`-th layer is full, and the others have a window of 1,024.
    fn layers(count: usize, period: usize) -> Vec<Attention> {
        let window = |layer: usize| (!layer.is_multiple_of(period)).then_some(1024);
        (1..=count).map(|layer| Attention { window: window(layer), ..Attention::new(4, 2, 64) }).collect()
    }

    #[test]
    fn layers_of_one_kind_make_one_group() {
        assert_eq!(Caches::grouped(&layers(36, 1), 4096), Caches::single(&layers(36, 1)));
        assert_eq!(Caches::grouped(&layers(32, 99), 4096).groups, [Window(1024)]);
    }

    #[test]
    fn a_window_that_the_context_never_passes_is_full() {
        assert_eq!(Caches::grouped(&layers(26, 6), 1024).groups, [Full]);
    }

    #[test]
    fn mixed_layers_are_dealt_into_groups_that_waste_little() {
        for (count, period) in [(18, 6), (26, 6), (34, 6), (48, 6), (62, 6), (24, 2), (2, 2)] {
            let layers = layers(count, period);
            let caches = Caches::grouped(&layers, 32768);
            assert_eq!(caches.groups[0], Full);
            assert!(caches.groups.len() * caches.parts.len() * 100 <= count * 116, "{count}: {caches:?}");
            for (layer, cache) in caches.layers.iter().enumerate() {
                assert_eq!(caches.groups[cache.group], layers[layer].window.map_or(Full, Window));
                assert!(!caches.layers[..layer].contains(cache), "two layers have one place");
            }
        }
    }

    #[test]
    fn layers_of_different_widths_share_no_part() {
        let narrow = Attention { window: Some(8), ..Attention::new(2, 2, 64) };
        let caches = Caches::grouped(&[narrow, Attention::new(1, 1, 128)], 100);
        assert_ne!(caches.layers[0].part, caches.layers[1].part);
    }

    #[test]
    fn a_window_leaves_a_page_once_no_query_sees_its_last_token() {
        assert_eq!([0, 46, 47, 63].map(|position| Window(32).first_page(position)), [0, 0, 1, 2]);
        assert_eq!(Full.first_page(9999), 0);
    }
}
