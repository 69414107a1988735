//! The kernels that take each row by itself.

use super::*;

shared! {
    /// What one row-wise kernel may read and write.
    const CHAIN_OPERANDS = 32;

    // What `arrange` reads.
    const FROM_BF16 = 0;
    const FROM_F16 = 1;
    const FROM_F32 = 2;
    const FROM_FP8 = 3;
    ---
    struct ArrangeArgs {
        from: Ptr<u8>,
        format: u32,
        width: u32,
        first_row: u32,
        to: Planes,
        first_channel: u32,
        /// Channels from one group of 16 rows to the next.
        group_stride: u32,
        /// If present, rows are quantised and their scales go here.
        scales: Ptr<f32>,
    }

    struct EmbedArgs {
        stamp: Ptr<u64>,
        live: Ptr<u32>,
        tokens: Ptr<Token>,
        table: Planes,
        /// Other tokens get zeros.
        range: TokenRange,
        /// The table has a row for each token of the step.
        is_unpacked: u32,
        /// The rows are in `residual` already, and no table is read.
        is_looked_up: u32,
        /// If the table has updates, each token's adapter.
        updates: Updates,
        adapters: Ptr<u32>,
        width: u32,
        factor: f32,
        residual: Residual,
        /// `[norm][token]`, to be cleared.
        squares: Ptr<u64>,
        norms: u32,
        /// For each pair of each rope.
        frequencies: Ptr<f32>,
        rope_scales: Ptr<f32>,
        axes: Ptr<f32>,
        pairs: u32,
        /// For each token, its cosines and then its sines.
        cos_sin: Ptr<f32>,
        given: Given,
        takes_vectors: u32,
        /// If present, a row of `unpadded` to add for each position from `text_start` on.
        positions: Ptr<f32>,
        unpadded: u32,
        text_start: u32,
    }

    struct UnpackRowsArgs {
        stamp: Ptr<u64>,
        live: Ptr<u32>,
        tokens: Ptr<Token>,
        given: Given,
        table: Planes,
        range: TokenRange,
        planes: u32,
        to: Planes,
    }

    struct QuantizeArgs { stamp: Ptr<u64>, live: Ptr<u32>, from: Planes, to: Planes, scales: Ptr<f32>, width: u32 }

    struct SelectArgs { stamp: Ptr<u64>, live: Ptr<u32>, draws: Ptr<Draw>, from: Normed, to: Normed, width: u32 }

    /// A buffer or a weight, for each form that it may have. In an encoder, `starts` has each item's first row, and the end.
    struct Operand { planes: Planes, plain: Ptr<f32>, stride: u32, starts: Ptr<u32> }

    struct RowwiseArgs {
        stamp: Ptr<u64>,
        live: Ptr<u32>,
        /// One of these three at most says what the rows are.
        starts: Ptr<u32>,
        tokens: Ptr<Token>,
        draws: Ptr<Draw>,
        text_start: u32,
        given: Given,
        /// It fetches its weights while it awaits its inputs.
        prefetches: u32,
        operands: [Operand; CHAIN_OPERANDS as usize],
    }
}
