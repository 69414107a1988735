//! How the kernels hold an attention's heads. `kernels/pages.cuh` is the other side of this.

use anyhow::{Result, ensure};
use tokmill_program::{Attention, PAGE_TOKENS};
use tokmill_runtime::Precision;

use crate::abi::Target;

/// The queries in a tile of attention.
const TILE_QUERIES: usize = 128;
const WIDEST_KEY: usize = 576;
const WIDEST_VALUE: usize = 512;
/// Wider keys do not fit the shared memory of the Hopper kernel, nor a warp of the sparse ones.
pub const WIDEST_FAST_KEY: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct HeadLayout {
    /// The channels of a key or a query, and of a value, with their padding.
    pub key_dim: usize,
    pub value_dim: usize,
    pub kv_heads: usize,
    /// Query heads for each KV head.
    pub group: usize,
    pub is_fp8: bool,
    /// It is for Hopper's attention kernel, and not for the plain one.
    pub is_hopper: bool,
}

impl HeadLayout {
    pub fn new(shape: &Attention, kv: Precision, target: Target) -> Self {
        let padded = |width: usize| width.next_power_of_two().max(64);
        let is_wide = shape.head_dim > WIDEST_FAST_KEY;
        Self {
            key_dim: if is_wide { shape.head_dim.next_multiple_of(64) } else { padded(shape.head_dim) },
            value_dim: padded(shape.value_dim),
            kv_heads: shape.kv_heads,
            group: shape.heads / shape.kv_heads,
            is_fp8: kv == Precision::Fp8,
            is_hopper: target.hopper && !is_wide,
        }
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

    /// Attention computes a value in parts of this many channels, each with all its scores. More would not fit its registers:
    /// Hopper's kernel has room for 256 beside wide keys, of which it scores fewer at a time.
    pub fn part_dim(&self) -> usize {
        self.value_dim.min(if self.is_hopper { self.key_dim.max(128) } else { 128 })
    }

    pub fn parts(&self) -> usize {
        self.value_dim / self.part_dim()
    }

    /// The most tokens in a tile of queries.
    pub fn tile_tokens(&self) -> u32 {
        (TILE_QUERIES / self.group) as u32
    }

    /// What some channels of one token's key or value take in a page.
    pub fn row_bytes(&self, channels: usize) -> usize {
        if self.is_fp8 { channels + size_of::<u32>() } else { 2 * channels }
    }

    /// The bytes that one layer has in a page.
    pub fn page_bytes(&self) -> usize {
        self.kv_heads * PAGE_TOKENS * (self.row_bytes(self.key_dim) + self.parts() * self.row_bytes(self.part_dim()))
    }

    /// What every kernel that reads or writes KV is compiled with.
    pub fn constants(&self) -> Vec<(&'static str, u32)> {
        vec![
            ("KEY_DIM", self.key_dim as u32),
            ("VALUE_DIM", self.value_dim as u32),
            ("PART_DIM", self.part_dim() as u32),
            ("GROUP", self.group as u32),
            ("KV_FP8", self.is_fp8.into()),
        ]
    }
}
