//! Recurrent states, and the kernels that carry them on.

use super::*;

shared! {
    /// The bytes of a recurrent state that are contiguous.
    const STATE_CHUNK = 4096;
    /// The value channels that a block of `gated_delta` has.
    const DELTA_COLUMNS = 64;
    /// Its shared memory for each tile of 16 tokens, beside their queries and keys.
    const DELTA_TILE_BYTES = 5136;
    /// The tokens that a thread convolves in a large step. More read their inputs and weights less often, and take more registers.
    const CONV_TOKENS = 8;
    ---
    /// Where one of a page's chunks lies in page 0, and how far on in each later page.
    struct StateChunk { first: Ptr<u8>, page_stride: u64 }
    struct ClearArgs { chunks: Ptr<StateChunk>, pages: Ptr<u32> }

    /// What the device keeps of a row's recurrent state. The host sets `is_new` and the snapshots for one span.
    struct StateRow {
        is_new: u32,
        /// Of the state in its pages.
        position: u32,
        /// Counts the entries that have left its queues of inputs.
        queue_head: u32,
        snapshots: u32,
        snapshot_positions: [u32; tokmill_runtime::MAX_SNAPSHOTS],
    }

    struct StateSave { position: u32, pages: Ptr<u32> }

    /// A span at its true positions, as the runtime's `Replay` describes it.
    struct StateSpan {
        first_token: u32,
        start: u32,
        end: u32,
        first: u32,
        kept_from: u32,
        queue_head: u32,
        is_new: u32,
        save_count: u32,
        /// Absent if the state starts from zero.
        from: Ptr<u32>,
        pages: Ptr<u32>,
        saves: [StateSave; tokmill_runtime::MAX_SNAPSHOTS + 1],
    }

    struct ResumeArgs {
        stamp: Ptr<u64>,
        step: StepPlan,
        rows: Ptr<StateRow>,
        /// For each row: its working pages, those to restore, and those of each snapshot.
        tables: Ptr<u32>,
        row_stride: u32,
        working_pages: u32,
        snapshot_pages: u32,
        spans: Ptr<StateSpan>,
        span_of: Ptr<u32>,
    }

    struct CausalConvArgs {
        stamp: Ptr<u64>,
        live: Ptr<u32>,
        spans: Ptr<StateSpan>,
        span_of: Ptr<u32>,
        chunks: Ptr<StateChunk>,
        /// In bytes of a row's state.
        offset: u32,
        ring_offset: u32,
        ring_len: u32,
        /// Padded.
        width: u32,
        tokens_each: u32,
        /// `[tap][channel]`.
        weight: Ptr<f32>,
        /// It may be absent.
        bias: Ptr<f32>,
        x: Planes,
        out: Planes,
    }

    struct GatedDeltaArgs {
        stamp: Ptr<u64>,
        span_count: Ptr<u32>,
        spans: Ptr<StateSpan>,
        chunks: Ptr<StateChunk>,
        /// In bytes of a row's state.
        offset: u32,
        queue_offset: u32,
        entry_bytes: u32,
        /// How many a block fetches at a time: at most one for each warp.
        tiles: u32,
        rate: Ptr<f32>,
        decay_bias: Ptr<f32>,
        /// For Mamba alone.
        skip: Ptr<f32>,
        qkv: Planes,
        decay: Planes,
        strength: Planes,
        out: Planes,
    }
}
