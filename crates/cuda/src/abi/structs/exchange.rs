//! The kernels around the collectives of a model that is spread over ranks.

use super::*;

shared! {
    /// The most that `join` moves at a time.
    const WIDEST_UNIT = 16;
    ---
    struct JoinArgs {
        stamp: Ptr<u64>,
        /// Planes, in which a row has each rank's piece in turn. With a `to_stride`, both are plain instead, and `from` has
        /// all rows of each rank in turn.
        from: Planes,
        to: Planes,
        /// These four are in bytes. A piece is padded.
        to_stride: u32,
        piece_bytes: u32,
        row_bytes: u32,
        unit_bytes: u32,
        /// For each unit of a row, its index among those of the pieces, or -1 for padding.
        sources: Ptr<f32>,
    }

    struct ClearRowsArgs { stamp: Ptr<u64>, rows: Planes, row_bytes: u32 }
}
