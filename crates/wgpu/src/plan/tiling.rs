//! Cuts a pass's queries into the tiles of attention.wgsl, and decides whether its keys are split between workgroups.

use tokmill_program::{Attention, Value};

use crate::kernels::abi::{Size, Tile};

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

/// Which rows attend to which.
#[derive(Clone, Copy, PartialEq)]
pub struct Pairing {
    /// The origin of the queries, and that of the keys.
    pub queries: Value,
    pub keys: Value,
    pub causal: bool,
}

/// The tokens of one span, or the rows of one item, as queries.
#[derive(Clone, Copy)]
pub struct Queries {
    /// The request's row, or the item.
    pub row: u32,
    pub len: u32,
    /// None of them sees a key from this position on.
    pub keys: u32,
}

/// Layers with equal tilings share their tiles.
#[derive(Clone, Copy, PartialEq)]
pub struct Tiling {
    pub pairing: Pairing,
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
    /// A pass has up to `tokens` tokens, and may be split if none sees more than `split_keys` keys.
    pub fn new(shape: &Attention, pairing: Pairing, tokens: usize, split_keys: usize) -> Self {
        let group = shape.heads / shape.kv_heads;
        let most_blocks = SPLIT_TOKENS.min(tokens) * split_keys.div_ceil(BLOCK_KEYS);
        Self {
            pairing,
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

    pub fn most_tiles(&self, spans: usize, tokens: usize) -> usize {
        spans + tokens * self.group / self.narrow
    }

    /// What a split leaves of a layer for merge.wgsl, at most.
    pub fn split_bytes(&self, shape: &Attention) -> usize {
        self.blocks.max(1) * block_bytes(shape)
    }

    /// The tiles of a pass, and its size with the fields for attention filled in.
    pub fn cut(&self, spans: &[Queries], size: Size) -> (Vec<Tile>, Size) {
        let [group, narrow, wide] = [self.group, self.narrow, self.wide].map(|count| count as u32);
        let count = |queries| spans.iter().map(|span| (span.len * group).div_ceil(queries)).sum::<u32>();
        // A wide tile takes about twice as long, however full it is.
        let queries = if count(narrow) > 2 * count(wide) { wide } else { narrow };
        let mut tiles = Vec::new();
        let mut tokens = 0;
        for span in spans {
            let end = (tokens + span.len) * group;
            let firsts = (tokens * group..end).step_by(queries as usize);
            tokens += span.len;
            tiles.extend(firsts.map(|first| Tile { first, count: queries.min(end - first) }));
        }

        let blocks = spans.iter().map(|span| span.keys.div_ceil(BLOCK_KEYS as u32)).max().unwrap_or(0);
        let is_split = blocks > 1 && tokens as usize <= SPLIT_TOKENS && (tokens * blocks) as usize <= self.blocks;
        let size = Size {
            tokens,
            tiles: tiles.len() as u32,
            tile_queries: queries,
            blocks: if is_split { blocks } else { 0 },
            ..size
        };
        (tiles, size)
    }
}
