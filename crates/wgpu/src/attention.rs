//! Lowers attention, and cuts a step's queries into tiles.

use std::f32::consts::LOG2_E;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use tokmill_program::quant::RUN;
use tokmill_program::{Attention, Op, PAGE_TOKENS, Rope, Value};

use crate::abi::{RowSpan, Size, Tile};
use crate::kernels::{ATTENTION, MERGE, ROPE, args};
use crate::launch::{Grid, Launch, Rows};
use crate::lower::{Held, Lowering};
use crate::plan::{Buffer, Content};

/// In a block, and also the threads of a workgroup.
const KEYS: usize = 128;
/// The quads of a key that a thread requests together. More hides memory's delay, and takes registers.
const KEYS_AHEAD: usize = 8;
/// The queries in a tile of a step that is mostly prompts.
const WIDE: usize = 16;
/// A tile's queries must fit in workgroup memory.
const MAX_HEAD_DIM: usize = 256;
/// A step with more tokens has enough workgroups without a split. Nor is one split whose blocks would take more bytes.
const SPLIT_TOKENS: usize = 64;
const SPLIT_BYTES: usize = 96 << 20;
/// The size of `Attended` in fold.wgsl.
const ATTENDED_BYTES: usize = 32;
/// The threads of the kernels before and after attention, and the blocks that one requests together when it merges.
const THREADS: usize = 64;
const BLOCKS_AHEAD: usize = 4;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Tiling {
    /// The queries of a token that share a KV head.
    group: usize,
    /// The most blocks that a split can leave, over all tokens.
    blocks: usize,
}

impl Tiling {
    /// The queries in a tile of a step that is mostly decodes.
    fn narrow(&self) -> usize {
        if self.group <= 4 { 4 } else { 8 }
    }

    /// The tiles of a step of `size`, whose fields for attention it fills in.
    pub fn cut(&self, spans: &[RowSpan], size: &mut Size) -> Vec<Tile> {
        let [group, narrow, wide] = [self.group, self.narrow(), WIDE].map(|count| count as u32);
        let count = |queries| spans.iter().map(|span| (span.len * group).div_ceil(queries)).sum::<u32>();
        // A wide tile takes about twice as long, however full it is.
        let queries = if count(narrow) > 2 * count(wide) { wide } else { narrow };
        let blocks = spans.iter().map(|span| (span.start + span.len).div_ceil(KEYS as u32)).max().unwrap_or(0);
        let tokens = size.tokens as usize;
        let is_split = blocks > 1 && tokens <= SPLIT_TOKENS && tokens * blocks as usize <= self.blocks;
        (size.tiles, size.tile_queries, size.blocks) = (count(queries), queries, if is_split { blocks } else { 0 });
        let tiles = |span: &RowSpan| {
            let (first, end) = (span.first_token * group, (span.first_token + span.len) * group);
            (first..end).step_by(queries as usize).map(move |first| Tile { first, count: queries.min(end - first) })
        };
        spans.iter().flat_map(tiles).collect()
    }

    pub fn most_tiles(&self, spans: usize, tokens: usize) -> usize {
        spans + tokens * self.group / self.narrow()
    }
}

/// The queries or the keys, before they are normalised and rotated.
struct Heads<'p> {
    held: Held,
    norm: Option<(Vec<f32>, f32)>,
    rope: &'p Arc<Rope>,
}

impl<'p> Lowering<'p> {
    /// With the norms and ropes before it.
    pub fn attention(&mut self, value: Value, [q, k, v]: [Value; 3], shape: Attention) -> Result<()> {
        let Attention { heads, kv_heads, head_dim, .. } = shape;
        ensure!(
            head_dim <= MAX_HEAD_DIM && head_dim.is_multiple_of(8) && (heads * head_dim).is_multiple_of(RUN),
            "the wgpu platform has no kernel for {heads} heads of {head_dim} channels: a head may have up to \
             {MAX_HEAD_DIM} and a multiple of 8, and all together a multiple of {RUN}"
        );
        let (q, k, v) = (self.heads(q, head_dim)?, self.heads(k, head_dim)?, self.read(v, Buffer::Wide)?);
        let (batching, block_bytes) = (self.options.batching, heads * head_dim / 4 * ATTENDED_BYTES);
        let most_blocks = SPLIT_TOKENS.min(batching.step_tokens) * self.options.context.div_ceil(KEYS);
        let tiling = Tiling { group: heads / kv_heads, blocks: most_blocks.min(SPLIT_BYTES / block_bytes) };
        let is_usual = self.plan.page_bytes == 0 || self.plan.tiling == tiling;
        ensure!(is_usual && q.rope == k.rope && q.norm.is_some() == k.norm.is_some(), self.misplaced(value));
        self.plan.tiling = tiling;
        self.plan.reserve::<u8>(Buffer::Blocks, tiling.blocks.max(1) * block_bytes);
        self.plan.reserve::<Tile>(Buffer::Tiles, tiling.most_tiles(batching.rows, batching.step_tokens));
        self.write(Buffer::Queries, Rows::Tokens, heads * head_dim);

        // The pool is cut between KV heads, so that a page has the same id in every piece.
        let head_bytes = 2 * PAGE_TOKENS * head_dim * size_of::<u16>();
        let most_heads = (self.piece_bytes / (head_bytes * self.plan.pages)).max(1);
        self.plan.most_pages = self.plan.most_pages.min(self.binding_bytes / head_bytes);
        self.plan.page_bytes += kv_heads * head_bytes;
        for first in (0..kv_heads).step_by(most_heads) {
            let (pool, own) = (Buffer::Pool(self.plan.bytes.len()), first..kv_heads.min(first + most_heads));
            self.plan.reserve::<u8>(pool, self.plan.pages * own.len() * head_bytes);
            self.rotate([&q, &k], v, shape, pool, own.clone());
            self.attend(shape, pool, own);
        }
        self.merge(shape);
        let out = self.write(Buffer::Inner, Rows::Tokens, heads * head_dim);
        self.hold(value, Held { stride: heads * head_dim, ..out });
        Ok(())
    }

    fn heads(&self, value: Value, dim: usize) -> Result<Heads<'p>> {
        let Op::Rope { x, rope } = &self.program[value] else { return Err(self.misplaced(value)) };
        ensure!(2 * rope.frequencies.len() == dim, self.misplaced(value));
        let (x, norm) = match &self.program[*x] {
            Op::Norm { x, gain, eps } if gain.cols == dim => (*x, Some((gain.row(0), *eps))),
            _ => (*x, None),
        };
        Ok(Heads { held: self.read(x, Buffer::Wide)?, norm, rope })
    }

    fn rotate(&mut self, [q, k]: [&Heads; 2], v: Held, shape: Attention, pool: Buffer, own: Range<usize>) {
        let (dim, group) = (shape.head_dim, self.plan.tiling.group);
        let [(q_gain, q_eps), (k_gain, k_eps)] = [q, k].map(|it| it.norm.clone().unwrap_or((vec![1.0; dim], 0.0)));
        let gains = self.plan.constant(Content::Floats([q_gain, k_gain].concat()));
        // A GPU's sine is too rough for large angles, so the host makes a table.
        let turns = self.ropes.iter().find(|known| known.0 == *q.rope).map(|known| known.1).unwrap_or_else(|| {
            let turns = self.plan.constant(Content::Turns(q.rope.clone(), self.options.context));
            self.ropes.push((q.rope.clone(), turns));
            turns
        });
        let groups = (own.len() * (group + 2) * dim / 8).div_ceil(THREADS);
        self.plan.forward.push(Launch {
            name: "rope",
            kernel: ROPE,
            constants: vec![("THREADS", THREADS), ("DIM", dim), ("QUADS", dim / 4)],
            args: args![
                group, all_heads: shape.heads, first_head: own.start, heads: own.len(), scale: shape.scale * LOG2_E,
                stride: v.stride, q: q.held.column, k: k.held.column, v: v.column,
                has_norms: q.norm.is_some(), q_eps, k_eps,
            ],
            buffers: vec![Buffer::Places, Buffer::Wide, gains, turns, Buffer::Queries, pool],
            grid: Grid::Rows(Rows::Tokens, groups),
        });
    }

    fn attend(&mut self, shape: Attention, pool: Buffer, own: Range<usize>) {
        let (tiling, quads, heads) = (self.plan.tiling, shape.head_dim / 4, own.len());
        for queries in [tiling.narrow(), WIDE] {
            self.plan.forward.push(Launch {
                name: "attention",
                kernel: ATTENTION,
                constants: vec![
                    ("DIM", shape.head_dim),
                    ("KEYS", KEYS),
                    ("PARTS", KEYS / WIDE),
                    ("PART_KEYS", WIDE),
                    ("QUERIES", queries),
                    ("EACH", queries.div_ceil(KEYS / quads)),
                    ("KEYS_AHEAD", if quads.is_multiple_of(KEYS_AHEAD) { KEYS_AHEAD } else { 2 }),
                ],
                args: args![
                    group: tiling.group, all_heads: shape.heads, first_head: own.start, heads,
                    window: shape.window.unwrap_or(usize::MAX), table_stride: crate::rows::table_stride(self.options),
                ],
                buffers: vec![
                    Buffer::Tiles,
                    Buffer::Places,
                    Buffer::Tables,
                    Buffer::Queries,
                    pool,
                    Buffer::Inner,
                    Buffer::Blocks,
                ],
                grid: Grid::Tiles { queries, kv_heads: heads },
            });
        }
    }

    fn merge(&mut self, shape: Attention) {
        let groups = (shape.heads * shape.head_dim / 4).div_ceil(THREADS);
        self.plan.forward.push(Launch {
            name: "merge",
            kernel: MERGE,
            constants: vec![("THREADS", THREADS), ("DIM", shape.head_dim), ("KEYS", KEYS), ("AHEAD", BLOCKS_AHEAD)],
            args: args![all_heads: shape.heads, window: shape.window.unwrap_or(usize::MAX)],
            buffers: vec![Buffer::Places, Buffer::Blocks, Buffer::Inner],
            grid: Grid::Split(groups),
        });
    }
}
