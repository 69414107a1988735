//! The low-rank updates of LoRA adapters. `adapters.cuh` has their layout.

use super::*;

shared! {
    /// The ranks in a chunk of an update, which is what the tensor cores sum at a time.
    const CHUNK_RANKS = 16;
    ---
    /// One matrix's updates in all adapter slots. Without adapters, `first` is null.
    struct Updates {
        first: Ptr<u8>,
        slot_bytes: u64,
        header_bytes: u32,
        /// The most that a slot has room for.
        chunks: u32,
        /// One for each expert, and in each, one part for each tensor of the checkpoint.
        copies: u32,
        parts: u32,
        /// Both padded.
        inputs: u32,
        channels: u32,
        /// If there are several parts: that of each 16 channels.
        part_of_group: Ptr<f32>,
    }

    /// What `shrink` makes for a matmul.
    struct Shrunk {
        /// `scale * A x` as bf16: `[chunk][part][row][rank]`.
        values: Ptr<u16>,
        rows: u32,
        /// For each row, its slot in the upper half and that slot's chunks in the lower, or 0 if it has no update.
        uses: Ptr<u32>,
    }
}
