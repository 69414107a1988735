//! When attention gives each item a cluster of thread blocks, as `attention_cluster.cu` does. It changes no bit.

use crate::abi::{BARRIER_BYTES, CLUSTER_BLOCKS, SPAN_KEYS, Target};
use crate::lower::HeadLayout;

/// What the kernel declares for itself, beside its scores.
const OWN_SHARED_BYTES: u32 = 2 << 10;

/// A step with more has enough work for all multiprocessors.
pub const MOST_CLUSTERED_TOKENS: usize = 16;

/// One layer's clusters in one pass.
#[derive(Clone, Copy)]
pub struct Clusters {
    pub layout: HeadLayout,
    pub count: usize,
    /// The shared memory for an item's scores.
    pub score_bytes: u32,
}

/// With two of their blocks on a multiprocessor, the usual kernel is faster.
pub fn most_clusters(target: Target) -> usize {
    (target.multiprocessors / CLUSTER_BLOCKS) as usize
}

impl Clusters {
    /// A bucket for the items that any of these layers has, or 0 if their clusters would not all run at once. Each span
    /// is its tokens, and the most keys that they see.
    pub fn items(layers: impl Iterator<Item = HeadLayout>, spans: &[[u32; 2]], target: Target) -> usize {
        let (mut items, mut kv_heads) = (0, 0);
        for layout in layers.filter_map(HeadLayout::clustered) {
            let tile = layout.tile_tokens();
            let of_span = |&[tokens, keys]: &[u32; 2]| (tokens.div_ceil(tile) * keys.div_ceil(SPAN_KEYS)) as usize;
            items = items.max(layout.items(tile) * spans.iter().map(of_span).sum::<usize>());
            kv_heads = kv_heads.max(layout.kv_heads);
        }
        let bucket = items.next_power_of_two();
        let tokens: u32 = spans.iter().map(|[tokens, _]| tokens).sum();
        if items > 0 && tokens as usize <= MOST_CLUSTERED_TOKENS && bucket * kv_heads <= most_clusters(target) {
            bucket
        } else {
            0
        }
    }

    /// For a pass with that bucket, and with up to so many tokens.
    pub fn new(layout: HeadLayout, items: usize, tokens: usize) -> Option<Self> {
        let layout = layout.clustered().filter(|_| items > 0)?;
        let queries = layout.tile_queries().min(tokens * layout.group);
        let score_bytes = (queries * size_of::<f32>()) as u32 * SPAN_KEYS;
        Some(Self { layout, count: items * layout.kv_heads, score_bytes })
    }

    /// What a matmul leaves of a multiprocessor's shared memory so that one of their blocks fits beside it.
    pub fn spared_bytes(&self) -> u32 {
        self.score_bytes + OWN_SHARED_BYTES + BARRIER_BYTES
    }
}
