//! How the kernels hold an attention's heads. `kernels/pages.cuh` is the other side of this.

use anyhow::{Result, ensure};
use tokmill_program::{Attention, PAGE_TOKENS};
use tokmill_runtime::Precision;
use tokmill_runtime::head::Keys;

use crate::abi::{CLUSTER_QUERIES, Target, WIDE_TILE};

/// The queries in a tile of attention, in all but the wide and the clustered kernel.
const TILE_QUERIES: usize = 128;
const WIDEST_KEY: usize = 576;
const WIDEST_VALUE: usize = 512;
/// Wider keys leave no room in shared memory for such a tile.
pub const WIDEST_NARROW_KEY: usize = 256;
/// The queries of so many tokens fill whole wide tiles, if a KV head has a multiple of four query heads.
const WIDE_TILE_TOKENS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionKernel {
    Hopper,
    /// Hopper's other one, for wide or latent keys in bf16.
    Wide,
    /// The first one's stand-in for a step of few tokens. See [`HeadLayout::clustered`].
    Clustered,
    Plain,
}

#[derive(Clone, Copy, Debug)]
pub struct HeadLayout {
    /// The channels of a key or a query, and of a value, with their padding.
    pub key_dim: usize,
    pub value_dim: usize,
    pub kv_heads: usize,
    /// Query heads for each KV head.
    pub group: usize,
    pub is_latent: bool,
    /// Some queries see more or fewer keys than the window says.
    pub has_own_windows: bool,
    pub is_fp8: bool,
    pub kernel: AttentionKernel,
}

impl HeadLayout {
    pub fn new(shape: &Attention, keys: Keys, kv: Precision, target: Target) -> Self {
        let is_fp8 = kv == Precision::Fp8;
        let is_wide = shape.head_dim > WIDEST_NARROW_KEY || shape.is_latent;
        let kernel = match (target.hopper, is_wide) {
            (true, false) => AttentionKernel::Hopper,
            (true, true) if !is_fp8 => AttentionKernel::Wide,
            _ => AttentionKernel::Plain,
        };
        let value_dim = shape.value_dim.next_power_of_two().max(if is_wide { 128 } else { 64 });
        // A latent key ends in a channel that is no value; see `rotate.cu`.
        let channels = shape.head_dim.max(if shape.is_latent { shape.value_dim + 1 } else { 0 });
        let padded =
            if channels > WIDEST_NARROW_KEY { channels.next_multiple_of(64) } else { channels.next_power_of_two() };
        Self {
            key_dim: padded.max(if shape.is_latent { value_dim } else { 64 }),
            value_dim,
            kv_heads: shape.kv_heads,
            group: shape.heads / shape.kv_heads,
            is_latent: shape.is_latent,
            has_own_windows: shape.bidirectional_embeddings || shape.has_two_way_window() || keys != Keys::Usual,
            is_fp8,
            kernel,
        }
    }

    /// The same pages and bits with a cluster of blocks to each item, if there is such a kernel for these heads.
    pub fn clustered(self) -> Option<Self> {
        let fits = self.kernel == AttentionKernel::Hopper && !self.is_fp8 && self.key_dim.max(self.value_dim) <= 128;
        fits.then_some(Self { kernel: AttentionKernel::Clustered, ..self })
    }

    /// Refuses what the kernels cannot compute.
    pub fn check(shape: &Attention) -> Result<()> {
        for (what, width, most) in [("keys", shape.head_dim, WIDEST_KEY), ("values", shape.value_dim, WIDEST_VALUE)] {
            ensure!(
                width <= most && width.is_multiple_of(8),
                "the model's {what} have {width} channels a head; the cuda platform takes multiples of 8 up to {most}"
            );
        }
        let group = shape.heads / shape.kv_heads;
        ensure!(group <= TILE_QUERIES, "{group} query heads share a KV head; the cuda platform takes {TILE_QUERIES}");
        Ok(())
    }

    /// Attention computes a value in parts of this many channels. More would not fit its registers: Hopper's kernels
    /// have room for 256 beside wide keys, of which they score fewer at a time.
    pub fn part_dim(&self) -> usize {
        match self.kernel {
            AttentionKernel::Hopper | AttentionKernel::Clustered => self.value_dim.min(self.key_dim.max(128)),
            AttentionKernel::Wide => self.value_dim / 2,
            AttentionKernel::Plain => self.value_dim.min(128),
        }
    }

    pub fn parts(&self) -> usize {
        self.value_dim / self.part_dim()
    }

    /// The wide kernel loads so many channels at a time. More take fewer copies; fewer use its shared memory better.
    pub fn piece_dim(&self) -> usize {
        let divides = |piece: &usize| {
            self.key_dim.is_multiple_of(*piece) && (self.is_latent || self.part_dim().is_multiple_of(*piece))
        };
        [256, 192, 128].into_iter().find(divides).unwrap_or(64)
    }

    /// The blocks that an item takes for each KV head. Each computes all its scores.
    pub fn item_blocks(&self) -> usize {
        if self.kernel == AttentionKernel::Wide { 1 } else { self.parts() }
    }

    /// The most queries in an item.
    pub fn tile_queries(&self) -> usize {
        match self.kernel {
            AttentionKernel::Wide => WIDE_TILE as usize,
            AttentionKernel::Clustered => CLUSTER_QUERIES as usize,
            AttentionKernel::Hopper | AttentionKernel::Plain => TILE_QUERIES,
        }
    }

    /// The most tokens in a tile. Their queries may make several items.
    pub fn tile_tokens(&self) -> u32 {
        let least = if self.kernel == AttentionKernel::Wide { WIDE_TILE_TOKENS } else { 1 };
        (self.tile_queries() / self.group).max(least) as u32
    }

    /// How many items the queries of these tokens make.
    pub fn items(&self, tokens: u32) -> usize {
        (tokens as usize * self.group).div_ceil(self.tile_queries())
    }

    /// What some channels of one token's key or value take in a page.
    pub fn row_bytes(&self, channels: usize) -> usize {
        if self.is_fp8 { channels + size_of::<u32>() } else { 2 * channels }
    }

    /// The same for one part of a value.
    pub fn part_bytes(&self) -> usize {
        if self.is_latent { 0 } else { self.row_bytes(self.part_dim()) }
    }

    /// The bytes that one layer has in a page.
    pub fn page_bytes(&self) -> usize {
        self.kv_heads * PAGE_TOKENS * (self.row_bytes(self.key_dim) + self.parts() * self.part_bytes())
    }

    /// What every kernel that reads or writes KV is compiled with.
    pub fn constants(&self) -> Vec<(&'static str, u32)> {
        vec![
            ("KEY_DIM", self.key_dim as u32),
            ("VALUE_DIM", self.value_dim as u32),
            ("PART_DIM", self.part_dim() as u32),
            ("GROUP", self.group as u32),
            ("KV_FP8", self.is_fp8.into()),
            ("LATENT", self.is_latent.into()),
            ("OWN_WINDOWS", self.has_own_windows.into()),
            ("WIDE", (self.kernel == AttentionKernel::Wide).into()),
        ]
    }
}
