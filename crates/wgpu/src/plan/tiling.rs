//! Cuts a step's queries into the tiles of attention.wgsl, and decides whether its keys are split between workgroups.

use tokmill_program::Attention;
use tokmill_runtime::{Batching, Options};

use crate::kernels::abi::{RowSpan, Size, Tile};

/// The keys in a block, and also the threads of a workgroup.
pub const BLOCK_KEYS: usize = 128;
/// The queries in the widest tile.
pub const MOST_QUERIES: usize = 16;
/// Heads with more channels get half as many, so that a tile's queries fit in workgroup memory and its sums in registers.
const WIDE_HEAD: usize = 256;
/// A step with more tokens has enough workgroups without a split. Nor is one split whose blocks would take more bytes.
const SPLIT_TOKENS: usize = 64;
const SPLIT_BYTES: usize = 96 << 20;
/// The size of `Attended` in fold.wgsl.
const ATTENDED_BYTES: usize = 32;

/// Layers with equal tilings share their tiles.
#[derive(Clone, Copy, PartialEq)]
pub struct Tiling {
    /// The queries of a token that share a KV head.
    group: usize,
    /// The queries in a tile of a step that is mostly decodes, and of one that is mostly prompts.
    narrow: usize,
    wide: usize,
    /// The most blocks that a split can leave, over all tokens.
    blocks: usize,
}

/// What one block of keys leaves for one token.
fn block_bytes(shape: &Attention) -> usize {
    shape.heads * shape.value_dim / 4 * ATTENDED_BYTES
}

impl Tiling {
    pub fn new(shape: &Attention, options: &Options) -> Self {
        let group = shape.heads / shape.kv_heads;
        let most_blocks = SPLIT_TOKENS.min(options.batching.step_tokens) * options.context.div_ceil(BLOCK_KEYS);
        Self {
            group,
            narrow: if group <= 4 { 4 } else { 8 },
            wide: if shape.head_dim.max(shape.value_dim) <= WIDE_HEAD { MOST_QUERIES } else { MOST_QUERIES / 2 },
            blocks: most_blocks.min(SPLIT_BYTES / block_bytes(shape)),
        }
    }

    /// The queries that a step's tiles may have.
    pub fn tile_sizes(self) -> Vec<usize> {
        let mut sizes = vec![self.narrow, self.wide];
        sizes.dedup();
        sizes
    }

    pub fn most_tiles(&self, batching: Batching) -> usize {
        batching.rows + batching.step_tokens * self.group / self.narrow
    }

    /// What a split leaves of a layer for merge.wgsl, at most.
    pub fn split_bytes(&self, shape: &Attention) -> usize {
        self.blocks.max(1) * block_bytes(shape)
    }

    /// The tiles of a step, and its size with the fields for attention filled in.
    pub fn cut(&self, spans: &[RowSpan], size: Size) -> (Vec<Tile>, Size) {
        let [group, narrow, wide] = [self.group, self.narrow, self.wide].map(|count| count as u32);
        let count = |queries| spans.iter().map(|span| (span.len * group).div_ceil(queries)).sum::<u32>();
        // A wide tile takes about twice as long, however full it is.
        let queries = if count(narrow) > 2 * count(wide) { wide } else { narrow };
        let mut tiles = Vec::new();
        for span in spans {
            let end = (span.first_token + span.len) * group;
            let firsts = (span.first_token * group..end).step_by(queries as usize);
            tiles.extend(firsts.map(|first| Tile { first, count: queries.min(end - first) }));
        }

        let blocks = spans.iter().map(|span| (span.start + span.len).div_ceil(BLOCK_KEYS as u32)).max().unwrap_or(0);
        let tokens = size.tokens as usize;
        let is_split = blocks > 1 && tokens <= SPLIT_TOKENS && tokens * blocks as usize <= self.blocks;
        let size = Size {
            tiles: tiles.len() as u32,
            tile_queries: queries,
            blocks: if is_split { blocks } else { 0 },
            ..size
        };
        (tiles, size)
    }
}
