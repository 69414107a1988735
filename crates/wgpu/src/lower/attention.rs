//! Lowers attention: storing keys and values in pages, and attending to them.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use anyhow::{Result, ensure};
use tokmill_program::Attention;
use tokmill_program::quant::RUN;

use super::builder::{Builder, Held, Kind, position_or_push};
use super::cache::Cache;
use super::graph::Layer;
use super::rules::{FusedRope, Heads};
use crate::kernels::abi::{Place, Tile};
use crate::kernels::{ATTENTION, MERGE, ROPE, STORE_KV, args};
use crate::plan::{BLOCK_KEYS, Buffer, Content, Grid, Launch, MOST_QUERIES, Pairing, Tiling};

/// A narrow tile's queries must fit in workgroup memory, and a value must have a thread for every four channels.
const MAX_HEAD_DIM: usize = 576;
const MAX_VALUE_DIM: usize = 4 * BLOCK_KEYS;
/// The quads of a key that a thread requests together. More hides memory's delay, and takes registers.
const KEYS_AHEAD: usize = 8;
/// The threads of the kernels before and after attention.
const THREADS: usize = 64;
/// The blocks that a thread requests together when it merges.
const BLOCKS_AHEAD: usize = 4;

/// Some KV heads of a layer: those that lie in one buffer of its cache.
struct Piece<'c> {
    shape: Attention,
    cache: &'c Cache,
    buffer: Buffer,
    kv_heads: Range<usize>,
}

/// The buffers that all of a layer's pieces use.
struct Workspace {
    tiling: usize,
    /// For each query, the place of the last key that it sees.
    last_keys: Buffer,
    queries: Buffer,
    blocks: Buffer,
    out: Held,
}

impl Builder<'_> {
    /// With `fused`, the kernel that stores keys and values also normalises and rotates queries and keys.
    pub fn attention(&mut self, layer: &Layer, fused: Option<&FusedRope>) -> Result<()> {
        let shape @ Attention { heads, head_dim, value_dim, .. } = layer.shape;
        ensure!(
            head_dim <= MAX_HEAD_DIM && value_dim <= MAX_VALUE_DIM && head_dim % 8 == 0 && value_dim % 8 == 0,
            "the wgpu platform has no kernel for heads with keys of {head_dim} channels and values of {value_dim}: they \
             may have up to {MAX_HEAD_DIM} and {MAX_VALUE_DIM}, and a multiple of 8; use --platform cpu"
        );
        let cache = self.cache(layer);
        let workspace = self.workspace(layer);
        let has_own_keys = self.origin(layer.q) == self.origin(layer.k);
        if !has_own_keys {
            self.pack(layer.q, shape.scale * LOG2_E, workspace.queries);
        }
        for (buffer, kv_heads) in cache.pieces.iter().cloned() {
            let piece = Piece { shape, cache: &cache, buffer, kv_heads };
            match fused {
                Some(fused) => self.rope_and_store(fused, self.held[&layer.v], &piece, workspace.queries),
                None => self.store(layer, &piece, workspace.queries, has_own_keys),
            }
            self.attend(&piece, &workspace);
        }
        self.merge(&shape, &workspace);

        // The kernels write no padding, and a matmul reads whole runs.
        let width = heads * value_dim;
        let out = workspace.out;
        let out = if width.is_multiple_of(RUN) { out } else { self.copy(out, out.rows, width) };
        self.held.insert(layer.value, out);
        Ok(())
    }

    fn workspace(&mut self, layer: &Layer) -> Workspace {
        let shape = &layer.shape;
        let rows = self.rows_of(layer.q);
        let tokens = self.capacity(rows);
        let pairing = Pairing { queries: self.origin(layer.q), keys: self.origin(layer.k), causal: shape.causal };
        // An encoder with many keys has many queries too, and so enough workgroups.
        let split_keys = if let Kind::Decoder(options, _) = self.kind { options.context } else { 0 };
        let tiling = Tiling::new(shape, pairing, tokens, split_keys);
        let index = position_or_push(&mut self.plan.tilings, tiling);
        self.plan.reserve::<Tile>(Buffer::Tiles(index), tiling.most_tiles(self.largest(rows).spans as usize, tokens));
        let last_keys = if shape.causal {
            self.places(rows)
        } else {
            self.plan.reserve::<Place>(Buffer::LastKeys(index), tokens);
            Buffer::LastKeys(index)
        };
        let stride = shape.heads * shape.value_dim;
        Workspace {
            tiling: index,
            last_keys,
            queries: self.scratch::<f32>(tokens * shape.heads * shape.head_dim),
            blocks: self.scratch::<u8>(tiling.split_bytes(shape)),
            out: Held { buffer: self.scratch::<f32>(tokens * stride), column: 0, stride, rows },
        }
    }

    /// The launch has the rows of the keys, so it can prepare the queries only if those have the same.
    fn store(&mut self, layer: &Layer, piece: &Piece, queries: Buffer, with_queries: bool) {
        let Piece { shape, cache, ref kv_heads, .. } = *piece;
        let [q, k, v] = [layer.q, layer.k, layer.v].map(|value| self.held[&value]);
        let group = if with_queries { shape.heads / shape.kv_heads } else { 0 };
        let quads = kv_heads.len() * ((group + 1) * shape.head_dim + shape.value_dim) / 4;
        self.launches.push(Launch {
            name: "store kv",
            kernel: STORE_KV,
            constants: vec![("THREADS", THREADS), ("QUADS", shape.head_dim / 4), ("VALUE_QUADS", shape.value_dim / 4)],
            args: args![
                group, all_heads: shape.heads, first_head: kv_heads.start, heads: kv_heads.len(),
                scale: shape.scale * LOG2_E, first_place: cache.first_place,
                q_stride: q.stride, q: q.column, k_stride: k.stride, k: k.column, v_stride: v.stride, v: v.column,
            ],
            buffers: vec![cache.places, q.buffer, k.buffer, v.buffer, queries, piece.buffer],
            grid: Grid::Rows(k.rows, quads.div_ceil(THREADS)),
        });
    }

    fn rope_and_store(&mut self, fused: &FusedRope, v: Held, piece: &Piece, queries: Buffer) {
        let Piece { shape, cache, ref kv_heads, .. } = *piece;
        let dim = shape.head_dim;
        let gain = |heads: &Heads| heads.norm.map_or(vec![1.0; dim], |(gain, _)| gain.row(0));
        let eps = |heads: &Heads| heads.norm.map_or(0.0, |(_, eps)| eps);
        let gains = self.plan.constant(Content::Floats([gain(&fused.q), gain(&fused.k)].concat()));
        let cos_sin = self.cos_sin(fused.rope, v.rows);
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
                scale: shape.scale * LOG2_E, first_place: cache.first_place,
                stride: v.stride, q: self.held[&fused.q.linear].column, k: self.held[&fused.k.linear].column, v: v.column,
                has_norms: fused.q.norm.is_some(), q_eps: eps(&fused.q), k_eps: eps(&fused.k),
            ],
            buffers: vec![cache.places, v.buffer, gains, cos_sin, queries, piece.buffer],
            grid: Grid::Rows(v.rows, threads.div_ceil(THREADS)),
        });
    }

    /// A launch for each size of tile, of which a step uses one.
    fn attend(&mut self, piece: &Piece, workspace: &Workspace) {
        let Piece { shape, cache, ref kv_heads, .. } = *piece;
        let Workspace { tiling, last_keys, queries: query_buffer, blocks, out } = *workspace;
        let keys_ahead = if (shape.head_dim / 4).is_multiple_of(KEYS_AHEAD) { KEYS_AHEAD } else { 2 };
        let teams = BLOCK_KEYS / (shape.value_dim / 4);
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
                    table_stride: cache.table_stride, table_start: cache.table_start,
                ],
                buffers: vec![
                    Buffer::Tiles(tiling),
                    last_keys,
                    cache.tables,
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
            buffers: vec![workspace.last_keys, workspace.blocks, workspace.out.buffer],
            grid: Grid::Split { tiling: workspace.tiling, each: quads.div_ceil(THREADS) },
        });
    }
}
