//! Lowers attention: storing keys and values in the pool, and attending to them.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use anyhow::{Result, ensure};
use tokmill_program::quant::RUN;
use tokmill_program::{Attention, LayerCache, Op, PAGE_TOKENS};

use super::builder::{Builder, Held};
use super::graph::Layer;
use super::rules::{FusedRope, Heads};
use crate::kernels::abi::Tile;
use crate::kernels::{ATTENTION, MERGE, ROPE, STORE_KV, args};
use crate::plan::{BLOCK_KEYS, Buffer, Content, Grid, Launch, MOST_QUERIES, Rows, Tiling, table_stride};

/// A narrow tile's queries must fit in workgroup memory, and a value must have a thread for every four channels.
const MAX_HEAD_DIM: usize = 576;
const MAX_VALUE_DIM: usize = 4 * BLOCK_KEYS;
/// The quads of a key that a thread requests together. More hides memory's delay, and takes registers.
const KEYS_AHEAD: usize = 8;
/// The threads of the kernels before and after attention.
const THREADS: usize = 64;
/// The blocks that a thread requests together when it merges.
const BLOCKS_AHEAD: usize = 4;

/// Some KV heads of a layer: those that lie in one buffer of the pool.
struct PoolPiece {
    shape: Attention,
    /// The layer's cache group.
    group: usize,
    buffer: Buffer,
    kv_heads: Range<usize>,
}

/// The buffers that all of a layer's pieces use.
struct Workspace {
    tiling: usize,
    queries: Buffer,
    blocks: Buffer,
    out: Held,
}

/// What a KV head takes of a page.
fn head_bytes(shape: &Attention) -> usize {
    PAGE_TOKENS * (shape.head_dim + shape.value_dim) * size_of::<u16>()
}

impl Builder<'_> {
    /// A part of the pool is cut between its KV heads, so that a page has the same id in every piece.
    fn pool_pieces(&self, part: usize) -> Vec<(Buffer, Range<usize>)> {
        let shape = &self.caches.parts[part];
        let most_heads = (self.limits.piece_bytes / (head_bytes(shape) * self.plan.pages)).max(1);
        let piece =
            |first_head| (Buffer::Pool { part, first_head }, first_head..shape.kv_heads.min(first_head + most_heads));
        (0..shape.kv_heads).step_by(most_heads).map(piece).collect()
    }

    pub fn reserve_pool(&mut self) {
        self.plan.most_pages = u32::MAX as usize;
        for part in 0..self.caches.parts.len() {
            let head_bytes = head_bytes(&self.caches.parts[part]);
            self.plan.most_pages = self.plan.most_pages.min(self.limits.binding_bytes / head_bytes);
            for (buffer, kv_heads) in self.pool_pieces(part) {
                self.plan.page_bytes += kv_heads.len() * head_bytes;
                self.plan.reserve::<u8>(buffer, self.plan.pages * kv_heads.len() * head_bytes);
            }
        }
    }

    /// With `fused`, the kernel that stores keys and values also normalises and rotates queries and keys.
    pub fn attention(&mut self, layer: &Layer, fused: Option<&FusedRope>) -> Result<()> {
        let shape @ Attention { heads, head_dim, value_dim, .. } = layer.shape;
        ensure!(
            head_dim <= MAX_HEAD_DIM && value_dim <= MAX_VALUE_DIM && head_dim % 8 == 0 && value_dim % 8 == 0,
            "the wgpu platform has no kernel for heads with keys of {head_dim} channels and values of {value_dim}: they \
             may have up to {MAX_HEAD_DIM} and {MAX_VALUE_DIM}, and a multiple of 8; use --platform cpu"
        );
        let earlier_ops = &self.program.ops()[..layer.value.0];
        let index = earlier_ops.iter().filter(|op| matches!(op, Op::Attention { .. })).count();
        let LayerCache { group, part } = self.caches.layers[index];

        let workspace = self.workspace(&shape);
        for (buffer, kv_heads) in self.pool_pieces(part) {
            let piece = PoolPiece { shape, group, buffer, kv_heads };
            match fused {
                Some(fused) => self.rope_and_store(fused, self.held[&layer.v], &piece, workspace.queries),
                None => self.store(layer, &piece, workspace.queries),
            }
            self.attend(&piece, &workspace);
        }
        self.merge(&shape, &workspace);

        // The kernels write no padding, and a matmul reads whole runs.
        let width = heads * value_dim;
        let out = if width.is_multiple_of(RUN) { workspace.out } else { self.copy(workspace.out, Rows::Tokens, width) };
        self.held.insert(layer.value, out);
        Ok(())
    }

    fn workspace(&mut self, shape: &Attention) -> Workspace {
        let batching = self.options.batching;
        let tiling = Tiling::new(shape, self.options);
        let index = self.plan.tilings.iter().position(|known| *known == tiling).unwrap_or_else(|| {
            self.plan.tilings.push(tiling);
            self.plan.tilings.len() - 1
        });
        self.plan.reserve::<Tile>(Buffer::Tiles(index), tiling.most_tiles(batching));
        let stride = shape.heads * shape.value_dim;
        Workspace {
            tiling: index,
            queries: self.scratch::<f32>(batching.step_tokens * shape.heads * shape.head_dim),
            blocks: self.scratch::<u8>(tiling.split_bytes(shape)),
            out: Held {
                buffer: self.scratch::<f32>(batching.step_tokens * stride),
                column: 0,
                stride,
                rows: Rows::Tokens,
            },
        }
    }

    fn store(&mut self, layer: &Layer, piece: &PoolPiece, queries: Buffer) {
        let PoolPiece { shape, ref kv_heads, .. } = *piece;
        let [q, k, v] = [layer.q, layer.k, layer.v].map(|value| self.held[&value]);
        let group = shape.heads / shape.kv_heads;
        let quads = kv_heads.len() * ((group + 1) * shape.head_dim + shape.value_dim) / 4;
        self.launches.push(Launch {
            name: "store kv",
            kernel: STORE_KV,
            constants: vec![("THREADS", THREADS), ("QUADS", shape.head_dim / 4), ("VALUE_QUADS", shape.value_dim / 4)],
            args: args![
                group, all_heads: shape.heads, first_head: kv_heads.start, heads: kv_heads.len(),
                scale: shape.scale * LOG2_E, first_place: piece.group * self.options.batching.step_tokens,
                q_stride: q.stride, q: q.column, k_stride: k.stride, k: k.column, v_stride: v.stride, v: v.column,
            ],
            buffers: vec![Buffer::Places, q.buffer, k.buffer, v.buffer, queries, piece.buffer],
            grid: Grid::Rows(Rows::Tokens, quads.div_ceil(THREADS)),
        });
    }

    fn rope_and_store(&mut self, fused: &FusedRope, v: Held, piece: &PoolPiece, queries: Buffer) {
        let PoolPiece { shape, ref kv_heads, .. } = *piece;
        let dim = shape.head_dim;
        let gain = |heads: &Heads| heads.norm.map_or(vec![1.0; dim], |(gain, _)| gain.row(0));
        let eps = |heads: &Heads| heads.norm.map_or(0.0, |(_, eps)| eps);
        let gains = self.plan.constant(Content::Floats([gain(&fused.q), gain(&fused.k)].concat()));
        let cos_sin = self.cos_sin(fused.rope);
        let group = shape.heads / shape.kv_heads;
        let threads = kv_heads.len() * (group + 2) * dim / 8;
        self.launches.push(Launch {
            name: "rope",
            kernel: ROPE,
            constants: vec![
                ("THREADS", THREADS),
                ("DIM", dim),
                ("QUADS", dim / 4),
                ("PAIR_QUADS", fused.rope.frequencies.len() / 4),
            ],
            args: args![
                group, all_heads: shape.heads, first_head: kv_heads.start, heads: kv_heads.len(),
                scale: shape.scale * LOG2_E, first_place: piece.group * self.options.batching.step_tokens,
                stride: v.stride, q: self.held[&fused.q.linear].column, k: self.held[&fused.k.linear].column, v: v.column,
                has_norms: fused.q.norm.is_some(), q_eps: eps(&fused.q), k_eps: eps(&fused.k),
            ],
            buffers: vec![Buffer::Places, v.buffer, gains, cos_sin, queries, piece.buffer],
            grid: Grid::Rows(Rows::Tokens, threads.div_ceil(THREADS)),
        });
    }

    /// A launch for each size of tile, of which a step uses one.
    fn attend(&mut self, piece: &PoolPiece, workspace: &Workspace) {
        let PoolPiece { shape, ref kv_heads, .. } = *piece;
        let Workspace { tiling, queries: query_buffer, blocks, out } = *workspace;
        let keys_ahead = if (shape.head_dim / 4).is_multiple_of(KEYS_AHEAD) { KEYS_AHEAD } else { 2 };
        let teams = BLOCK_KEYS / (shape.value_dim / 4);
        let table_len = table_stride(self.options);
        for queries in self.plan.tilings[tiling].tile_sizes() {
            self.launches.push(Launch {
                name: "attention",
                kernel: ATTENTION,
                constants: vec![
                    ("DIM", shape.head_dim),
                    ("VALUE_DIM", shape.value_dim),
                    ("KEYS", BLOCK_KEYS),
                    ("PARTS", BLOCK_KEYS / MOST_QUERIES),
                    ("PART_KEYS", MOST_QUERIES),
                    ("QUERIES", queries),
                    ("EACH", queries.div_ceil(teams)),
                    ("KEYS_AHEAD", keys_ahead),
                ],
                args: args![
                    group: shape.heads / shape.kv_heads, all_heads: shape.heads, first_head: kv_heads.start,
                    heads: kv_heads.len(), window: shape.window.unwrap_or(usize::MAX),
                    table_stride: self.plan.cache_groups * table_len, table_start: piece.group * table_len,
                ],
                buffers: vec![
                    Buffer::Tiles(tiling),
                    Buffer::Places,
                    Buffer::Tables,
                    query_buffer,
                    piece.buffer,
                    out.buffer,
                    blocks,
                ],
                grid: Grid::Tiles { tiling, queries, kv_heads: kv_heads.len() },
            });
        }
    }

    fn merge(&mut self, shape: &Attention, workspace: &Workspace) {
        let quads = shape.heads * shape.value_dim / 4;
        self.launches.push(Launch {
            name: "merge",
            kernel: MERGE,
            constants: vec![
                ("THREADS", THREADS),
                ("DIM", shape.value_dim),
                ("KEYS", BLOCK_KEYS),
                ("AHEAD", BLOCKS_AHEAD),
            ],
            args: args![all_heads: shape.heads, window: shape.window.unwrap_or(usize::MAX)],
            buffers: vec![Buffer::Places, workspace.blocks, workspace.out.buffer],
            grid: Grid::Split { tiling: workspace.tiling, each: quads.div_ceil(THREADS) },
        });
    }
}
